import pytest

from tests.support.release_harness import ReleaseHarness


@pytest.fixture
def harness(tmp_path):
    return ReleaseHarness(tmp_path)
