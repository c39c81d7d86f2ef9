"""Retains and removes images in the Docker engine."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from docker import APIClient
from docker.errors import APIError, NotFound

from housecall_core.identifiers import get_digest_hex
from housecall_worker.runners.docker.image_loading import get_image_tag

# This repository has one tag for each pair of a data version and a retained image. Removing an
# image's last tag deletes the image.
TRAINED_REPOSITORY = "housecall-trained"


@dataclass(frozen=True)
class DockerImageStore:
    """The ImageStore of the Docker runner."""

    api: APIClient

    def has_image(self, image_id: str) -> bool:
        try:
            self.api.inspect_image(image_id)
        except NotFound:  # Any other error is a platform fault, and must not cause retraining.
            return False
        return True

    def retain_image(self, image_id: str, *, version_digest: str) -> None:
        """Tag the image, so that it is not pruned until its data version is purged."""
        tag = _get_tag_prefix(version_digest) + get_digest_hex(image_id)[:24]
        self.api.tag(image_id, TRAINED_REPOSITORY, tag)

    def release_runtimes(self, version_digests: Collection[str]) -> None:
        if not version_digests:
            return
        prefixes = tuple(
            f"{TRAINED_REPOSITORY}:{_get_tag_prefix(digest)}" for digest in version_digests
        )
        for image in self.api.images(TRAINED_REPOSITORY):
            for tag in image["RepoTags"] or ():
                if tag.startswith(prefixes):
                    # APIError means that the tag is already removed, or that the image is in use.
                    # A later call retries the removal.
                    with suppress(APIError):
                        self.api.remove_image(tag)

    def remove_image(self, digest: str) -> bool:
        try:
            self.api.remove_image(get_image_tag(digest))
        except APIError as error:
            # NotFound means that the image is already absent. Any other APIError means that a
            # container is using the image.
            return isinstance(error, NotFound)
        return True


def _get_tag_prefix(version_digest: str) -> str:
    return f"{get_digest_hex(version_digest)[:24]}-"
