import pytest

from housecall_data.workspace import open_workspace


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    with open_workspace(tmp_path_factory.mktemp("work")) as workspace:
        yield workspace
