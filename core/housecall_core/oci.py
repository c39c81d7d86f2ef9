"""The fields of an OCI image's manifest and configuration that Housecall reads."""

from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from housecall_core.errors import InputError
from housecall_core.identifiers import Digest
from housecall_core.units import BYTES_PER_MB
from housecall_core.validation import format_validation_errors

MANIFEST_MEDIA_TYPE = "application/vnd.oci.image.manifest.v1+json"
INDEX_MEDIA_TYPE = "application/vnd.oci.image.index.v1+json"
CONFIG_MEDIA_TYPE = "application/vnd.oci.image.config.v1+json"
LAYER_MEDIA_TYPE = "application/vnd.oci.image.layer.v1.tar"
MANIFEST_MEDIA_TYPES = (MANIFEST_MEDIA_TYPE, "application/vnd.docker.distribution.manifest.v2+json")
INDEX_MEDIA_TYPES = (INDEX_MEDIA_TYPE, "application/vnd.docker.distribution.manifest.list.v2+json")

# The number of bytes in an unfinished upload. OCI's Range header is "0-0" for both 0 and 1 bytes.
UPLOAD_OFFSET_HEADER = "Upload-Offset"

MAX_DOCUMENT_BYTES = 4 * BYTES_PER_MB
# The limit of Docker's overlay storage driver.
MAX_LAYER_COUNT = 127


class ImagePlatform(BaseModel):
    os: str = Field(max_length=32)
    architecture: str = Field(max_length=32)

    def __str__(self) -> str:
        return f"{self.os}/{self.architecture}"


class ContentDescriptor(BaseModel):
    media_type: str = Field(default="", alias="mediaType")
    digest: Digest
    size: int = Field(ge=0, lt=2**63)
    platform: ImagePlatform | None = None


class ImageManifest(BaseModel):
    config: ContentDescriptor
    layers: list[ContentDescriptor] = Field(max_length=MAX_LAYER_COUNT)

    @property
    def blobs(self) -> list[ContentDescriptor]:
        return [self.config, *self.layers]


class ImageIndex(BaseModel):
    manifests: list[ContentDescriptor] = Field(max_length=64)


class RootFs(BaseModel):
    diff_ids: list[Digest] = Field(max_length=MAX_LAYER_COUNT)


class ImageConfig(ImagePlatform):
    rootfs: RootFs
    config: dict[str, Any] | None = None


def parse_oci_document[Document: (ImageManifest, ImageIndex, ImageConfig)](
    document_type: type[Document], content: bytes
) -> Document:
    """Parse `content` as `document_type`. Raise InputError if it is too large or invalid."""
    document_name = "configuration" if document_type is ImageConfig else "manifest"
    if len(content) > MAX_DOCUMENT_BYTES:
        raise InputError(
            f"The image's {document_name} is over {MAX_DOCUMENT_BYTES // BYTES_PER_MB} MB."
        )
    try:
        return document_type.model_validate_json(content)
    except ValidationError as error:
        error_text = format_validation_errors(error.errors())
        raise InputError(f"The image's {document_name} is not valid: {error_text}") from None


def detect_layer_compression(magic_bytes: bytes) -> Literal["gzip", "zstd"] | None:
    """Detect the compression from a layer's first four bytes, as container engines do."""
    if magic_bytes.startswith(b"\x1f\x8b"):
        return "gzip"
    return "zstd" if magic_bytes.startswith(b"\x28\xb5\x2f\xfd") else None


def build_platform_mismatch_error(*, actual_platform: str, expected_platform: str) -> InputError:
    return InputError(
        f"The image is built for {actual_platform}, but the site runs {expected_platform}. "
        f"Rebuild it with --platform {expected_platform}"
    )
