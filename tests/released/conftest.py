import pytest

from tests.released.installation import Installation, extract_archive


@pytest.fixture
def installation(tmp_path):
    """A private copy of the installation that 0.3.0 wrote."""
    return Installation(extract_archive(tmp_path))
