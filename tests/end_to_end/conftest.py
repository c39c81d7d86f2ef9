import pytest


@pytest.fixture(scope="module", autouse=True)
def _remove_loaded_images(engine):
    existing_image_ids = {image.id for image in engine.images.list()}
    yield
    for name in ("housecall-entry", "housecall-build"):
        for image in engine.images.list(name):
            if image.id not in existing_image_ids:
                image.remove(force=True)
