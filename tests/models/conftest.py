import pytest


@pytest.fixture(autouse=True)
def model_directory(tmp_path_factory, monkeypatch):
    """Point MODEL_DIR to a temporary directory, as the sandbox does."""
    directory = tmp_path_factory.mktemp("model")
    monkeypatch.setenv("MODEL_DIR", str(directory))
    return directory
