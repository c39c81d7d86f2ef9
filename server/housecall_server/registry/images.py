"""Records the blobs that each team has pushed, and resolves image references.

A diff ID is the digest of a layer's uncompressed content.
"""

import json
import re
from datetime import datetime

from sqlmodel import Session, col, select

from housecall_core import oci
from housecall_core.errors import InputError
from housecall_core.identifiers import DIGEST_PATTERN
from housecall_core.units import BYTES_PER_MB
from housecall_server.errors import ConflictError, ContentTooLargeError, HttpError, NotFoundError
from housecall_server.models.registry import Blob, BlobUpload, Tag
from housecall_server.models.runs import Submission
from housecall_server.models.teams import Team
from housecall_server.registry.blob_digester import BlobDigester
from housecall_server.registry.blob_store import BlobStore

TAG_PATTERN = r"^[A-Za-z0-9_][A-Za-z0-9._-]{0,127}$"


def get_team_blob(session: Session, team_id: int, digest: str) -> Blob:
    blob = session.get(Blob, (team_id, digest))
    if blob is None:
        raise NotFoundError(f"Your team has not pushed {digest}.", registry_code="BLOB_UNKNOWN")
    return blob


def record_blob_upload(
    session: Session, team_id: int, digester: BlobDigester, now: datetime
) -> Blob:
    digest, unpacked_bytes = digester.digest, digester.unpacked_size_bytes
    blob = session.get(Blob, (team_id, digest))
    blob = blob or Blob(team_id=team_id, digest=digest, size=digester.size_bytes)
    session.add(blob)
    session.merge(
        BlobUpload(team_id=team_id, digest=digest, unpacked_size=unpacked_bytes, sent_at=now)
    )
    return blob


def list_layers_by_diff_id(
    session: Session, team_id: int | None, diff_ids: list[str]
) -> list[Blob]:
    query = select(Blob).where(Blob.team_id == team_id, col(Blob.diff_id).in_(diff_ids))
    return list(session.exec(query.order_by(col(Blob.digest))))


def build_layer_descriptor(store: BlobStore, blob: Blob) -> oci.ContentDescriptor:
    with store.get_blob_path(blob.digest).open("rb") as file:
        compression = oci.detect_layer_compression(file.read(4))
    suffix = f"+{compression}" if compression else ""
    return oci.ContentDescriptor(
        mediaType=oci.LAYER_MEDIA_TYPE + suffix, digest=blob.digest, size=blob.size
    )


def parse_manifest_media_type(content: bytes, content_type_header: str) -> str:
    try:
        media_type = json.loads(content).get("mediaType") or content_type_header.partition(";")[0]
    except ValueError, AttributeError, RecursionError:
        raise InputError("The manifest is not a JSON object.") from None
    if media_type not in (*oci.MANIFEST_MEDIA_TYPES, *oci.INDEX_MEDIA_TYPES):
        raise InputError("Only OCI and Docker v2 manifests and indexes are accepted.")
    return str(media_type)


def validate_manifest(
    session: Session,
    store: BlobStore,
    team_id: int,
    content: bytes,
    media_type: str,
    *,
    max_unpacked_bytes: int,
) -> dict[str, str]:
    """Check that the team has pushed the manifest's blobs, and that the image is within limits.

    Return the diff ID of each layer, keyed by the layer's digest.
    """
    if media_type in oci.INDEX_MEDIA_TYPES:
        # The manifests in an index are not checked, since Docker may push an index without pushing
        # every manifest that the index lists.
        oci.parse_oci_document(oci.ImageIndex, content)
        return {}
    manifest = oci.parse_oci_document(oci.ImageManifest, content)
    unpacked_bytes = 0
    for descriptor in manifest.blobs:
        blob = session.get(Blob, (team_id, descriptor.digest))
        if blob is None or blob.size != descriptor.size:
            raise HttpError(
                f"The manifest names {descriptor.digest} of {descriptor.size} bytes, "
                "which your team has not pushed.",
                registry_code="MANIFEST_BLOB_UNKNOWN",
            )
        upload = session.get(BlobUpload, (team_id, descriptor.digest))
        unpacked_bytes += upload.unpacked_size if upload else blob.size
    if sum(descriptor.size for descriptor in manifest.blobs) > store.max_bytes:
        raise ContentTooLargeError(
            f"The image is over the limit of {store.max_bytes // BYTES_PER_MB} MB."
        )
    if unpacked_bytes > max_unpacked_bytes:
        raise ContentTooLargeError(
            f"The image unpacks to over the limit of {max_unpacked_bytes // BYTES_PER_MB} MB."
        )
    try:
        config = oci.parse_oci_document(
            oci.ImageConfig, store.read_document(manifest.config.digest)
        )
    except InputError:
        # The manifest may describe an attestation (build metadata) instead of an image. Such a
        # manifest may be pushed, and is rejected only if it is submitted.
        return {}
    digests = [layer.digest for layer in manifest.layers]
    return dict(zip(digests, config.rootfs.diff_ids, strict=False))


def get_manifest_blob(session: Session, team_id: int, repository: str, reference: str) -> Blob:
    """Return the manifest that `reference`, a tag or a digest, identifies."""
    digest: str | None = reference
    if not re.fullmatch(DIGEST_PATTERN, reference):
        tag = session.get(Tag, (team_id, repository, reference))
        digest = tag.digest if tag else None
    blob = session.get(Blob, (team_id, digest)) if digest else None
    if blob is None or blob.manifest_type is None:
        name = reference if digest == reference else f"{repository}:{reference}"
        raise NotFoundError(
            f"Your team has pushed no image {name}.", registry_code="MANIFEST_UNKNOWN"
        )
    return blob


def resolve_image_digest(
    session: Session, store: BlobStore, team: Team, image_reference: str
) -> str:
    """Return the digest of the single-platform image that the team's site would run."""
    expected_platform = team.challenge.site.platform
    blob = get_manifest_blob(session, team.id, *_parse_image_reference(image_reference, team.slug))
    if blob.manifest_type in oci.INDEX_MEDIA_TYPES:
        children = oci.parse_oci_document(
            oci.ImageIndex, store.read_document(blob.digest)
        ).manifests
        digests_by_platform = {str(child.platform): child.digest for child in reversed(children)}
        if expected_platform not in digests_by_platform:
            actual_platforms = sorted(set(digests_by_platform) - {"unknown/unknown", "None"})
            raise oci.build_platform_mismatch_error(
                actual_platform=", ".join(actual_platforms) or "no platform",
                expected_platform=expected_platform,
            )
        blob = get_manifest_blob(session, team.id, "", digests_by_platform[expected_platform])
    if blob.manifest_type not in oci.MANIFEST_MEDIA_TYPES:
        raise InputError("An index that lists other indexes cannot be submitted.")
    manifest = oci.parse_oci_document(oci.ImageManifest, store.read_document(blob.digest))
    config = oci.parse_oci_document(oci.ImageConfig, store.read_document(manifest.config.digest))
    if str(config) != expected_platform:
        raise oci.build_platform_mismatch_error(
            actual_platform=str(config), expected_platform=expected_platform
        )
    return blob.digest


def _parse_image_reference(image_reference: str, team_slug: str) -> tuple[str, str]:
    """Split `[host/]team/name[:tag][@digest]`, or a bare digest, into repository and reference."""
    repository, _, digest = image_reference.rpartition("@")
    if re.fullmatch(DIGEST_PATTERN, digest):
        return repository, digest
    match = re.fullmatch(r"([!-~]*/)?([a-z0-9._-]+)(?::([\w.-]+))?", image_reference, re.ASCII)
    if match is None:
        raise InputError(f"Name the image as {team_slug}/NAME:TAG, or by its digest.")
    path = (match[1] or "") + match[2]
    if path.partition("/")[0] != team_slug:
        path = path.partition("/")[2] or path
    return path, match[3] or "latest"


def read_image_blob_digests(store: BlobStore, image_digest: str) -> set[str]:
    manifest = oci.parse_oci_document(oci.ImageManifest, store.read_document(image_digest))
    return {image_digest, *(descriptor.digest for descriptor in manifest.blobs)}


def parse_referenced_digests(content: bytes, media_type: str) -> set[str]:
    if media_type in oci.INDEX_MEDIA_TYPES:
        return {child.digest for child in oci.parse_oci_document(oci.ImageIndex, content).manifests}
    return {
        descriptor.digest for descriptor in oci.parse_oci_document(oci.ImageManifest, content).blobs
    }


def require_image_stored(session: Session, submission: Submission) -> None:
    if submission.image and not session.get(Blob, (submission.team_id, submission.image)):
        raise ConflictError(
            f"The image of submission {submission.id} is gone, since its team has pruned its "
            "storage. The team can submit it again."
        )
