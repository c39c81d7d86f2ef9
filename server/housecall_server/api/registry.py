"""The OCI distribution routes that an image push needs, and the routes for a team's storage."""

from typing import Annotated

from fastapi import APIRouter, Body, Depends, Path, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from housecall_core import oci
from housecall_core.identifiers import DIGEST_PATTERN, Digest
from housecall_core.schemas.teams import StorageUsagePublic
from housecall_core.units import BYTES_PER_MB
from housecall_server.api.authentication import RegistryPrincipalDep, TeamPrincipalDep
from housecall_server.api.uploads import append_request_body, read_request_body
from housecall_server.http.dependencies import AppContextDep, DigestPathParam, UnitOfWorkDep
from housecall_server.http.responses import build_blob_response
from housecall_server.registry import service as registry_service
from housecall_server.registry.images import TAG_PATTERN
from housecall_server.registry.service import RepositoryAccess
from housecall_server.submissions.authorization import authorize_repository

oci_router = APIRouter(prefix="/v2", include_in_schema=False)
storage_router = APIRouter(prefix="/api", tags=["participants"])

_PATH_COMPONENT_PATTERN = r"[a-z0-9]+((\.|_|__|-+)[a-z0-9]+)*"

RepositoryPathParam = Annotated[
    str, Path(pattern=rf"^{_PATH_COMPONENT_PATTERN}(/{_PATH_COMPONENT_PATTERN})*$", max_length=255)
]
UploadIdPathParam = Annotated[str, Path(pattern=r"^[0-9a-f]{32}$")]
DiffIdQueryParam = Annotated[str | None, Query(pattern=DIGEST_PATTERN)]
ReferencePathParam = Annotated[str, Path(pattern=f"{DIGEST_PATTERN}|{TAG_PATTERN}")]


def _get_repository_access(
    repository: RepositoryPathParam, principal: RegistryPrincipalDep, unit_of_work: UnitOfWorkDep
) -> RepositoryAccess:
    return authorize_repository(unit_of_work, principal, repository)


RepositoryAccessDep = Annotated[RepositoryAccess, Depends(_get_repository_access)]


def _build_upload_response(
    status_code: int, access: RepositoryAccess, upload_id: str, size_bytes: int
) -> Response:
    headers = {
        "Location": f"/v2/{access.repository_name}/blobs/uploads/{upload_id}",
        "Range": f"0-{max(size_bytes - 1, 0)}",
        "Docker-Upload-UUID": upload_id,
        oci.UPLOAD_OFFSET_HEADER: str(size_bytes),
    }
    return Response(status_code=status_code, headers=headers)


def _build_created_response(access: RepositoryAccess, collection: str, digest: str) -> Response:
    headers = {
        "Location": f"/v2/{access.repository_name}/{collection}/{digest}",
        "Docker-Content-Digest": digest,
    }
    return Response(status_code=201, headers=headers)


@oci_router.get("/")
def check_credentials(_principal: RegistryPrincipalDep) -> dict[str, str]:
    return {}


@oci_router.post("/{repository:path}/blobs/uploads/")
def begin_upload(
    access: RepositoryAccessDep, context: AppContextDep, diff_id: DiffIdQueryParam = None
) -> Response:
    """Begin an upload, even if the client asks to mount a blob from another repository.

    A mount needs only the blob's digest, which does not prove that the team has the blob's content.

    `diff_id` is not part of the OCI protocol. With this parameter, the request resumes the team's
    unfinished upload of that layer, if there is one.
    """
    upload_id = registry_service.begin_upload(
        context.unit_of_work, access, context.blob_store, context.settings, diff_id=diff_id
    )
    size_bytes = registry_service.get_upload_size(access, context.blob_store, upload_id)
    return _build_upload_response(202, access, upload_id, size_bytes)


@oci_router.get("/{repository:path}/blobs/uploads/{upload_id}")
def read_upload(
    upload_id: UploadIdPathParam, access: RepositoryAccessDep, context: AppContextDep
) -> Response:
    size_bytes = registry_service.get_upload_size(access, context.blob_store, upload_id)
    return _build_upload_response(204, access, upload_id, size_bytes)


@oci_router.delete("/{repository:path}/blobs/uploads/{upload_id}", status_code=204)
def cancel_upload(
    upload_id: UploadIdPathParam, access: RepositoryAccessDep, context: AppContextDep
) -> None:
    registry_service.cancel_upload(access, context.blob_store, upload_id)


@oci_router.patch("/{repository:path}/blobs/uploads/{upload_id}")
async def continue_upload(
    upload_id: UploadIdPathParam,
    request: Request,
    access: RepositoryAccessDep,
    context: AppContextDep,
) -> Response:
    with registry_service.open_upload(access, context.blob_store, upload_id) as upload:
        await append_request_body(request, upload, team_id=access.team_id)
    return _build_upload_response(202, access, upload_id, upload.size_bytes)


@oci_router.put("/{repository:path}/blobs/uploads/{upload_id}")
async def finish_upload(
    upload_id: UploadIdPathParam,
    digest: Annotated[str, Query(pattern=DIGEST_PATTERN)],
    request: Request,
    access: RepositoryAccessDep,
    context: AppContextDep,
    diff_id: DiffIdQueryParam = None,
) -> Response:
    """Append the last chunk, and store the blob.

    `diff_id` is the digest of the uncompressed layer. This parameter is not part of the OCI
    protocol. It lets a retried `housecall submit` skip the layers that are already uploaded.
    """
    with registry_service.open_upload(access, context.blob_store, upload_id) as upload:
        await append_request_body(request, upload, team_id=access.team_id)
        await run_in_threadpool(
            registry_service.finish_upload,
            context.unit_of_work,
            access,
            context.blob_store,
            context.settings,
            upload,
            digest=digest,
            diff_id=diff_id,
        )
    return _build_created_response(access, "blobs", digest)


@oci_router.api_route("/{repository:path}/blobs/{digest}", methods=["GET", "HEAD"])
def read_blob(
    digest: DigestPathParam, access: RepositoryAccessDep, context: AppContextDep
) -> Response:
    registry_service.authorize_blob_download(context.unit_of_work, access, digest)
    return build_blob_response(context.blob_store, digest)


@oci_router.api_route("/{repository:path}/manifests/{reference}", methods=["GET", "HEAD"])
def read_manifest(
    reference: ReferencePathParam, access: RepositoryAccessDep, context: AppContextDep
) -> Response:
    manifest = registry_service.get_manifest(context.unit_of_work, access, reference)
    return build_blob_response(context.blob_store, manifest.digest, manifest.media_type)


@oci_router.put("/{repository:path}/manifests/{reference}")
async def put_manifest(
    reference: ReferencePathParam,
    request: Request,
    access: RepositoryAccessDep,
    context: AppContextDep,
) -> Response:
    content = await read_request_body(
        request,
        max_bytes=oci.MAX_DOCUMENT_BYTES,
        error_message=f"The manifest is over {oci.MAX_DOCUMENT_BYTES // BYTES_PER_MB} MB.",
    )
    digest = await run_in_threadpool(
        registry_service.store_manifest,
        context.unit_of_work,
        access,
        context.blob_store,
        context.settings,
        reference=reference,
        content=bytes(content),
        content_type=request.headers.get("content-type", ""),
    )
    return _build_created_response(access, "manifests", digest)


@oci_router.get("/{repository:path}/tags/list")
def list_tags(
    access: RepositoryAccessDep,
    context: AppContextDep,
    response: Response,
    page_size: Annotated[int | None, Query(alias="n", ge=0)] = None,
    last_tag: Annotated[str, Query(alias="last")] = "",
) -> dict[str, object]:
    """Return the repository's tags after `last_tag`, with a link to the next page if it exists."""
    tags = [
        tag for tag in registry_service.list_tags(context.unit_of_work, access) if tag > last_tag
    ]
    if page_size and page_size < len(tags):
        path = f"/v2/{access.repository_name}/tags/list?n={page_size}&last={tags[page_size - 1]}"
        response.headers["Link"] = f'<{path}>; rel="next"'
    return {"name": access.repository_name, "tags": tags[:page_size]}


@storage_router.post("/layers/search")
def find_layers(
    diff_ids: Annotated[list[Digest], Body(max_length=oci.MAX_LAYER_COUNT)],
    principal: TeamPrincipalDep,
    context: AppContextDep,
) -> dict[str, oci.ContentDescriptor]:
    """Return the team's layers whose uncompressed content has one of the given digests."""
    return registry_service.find_layers(
        context.unit_of_work, principal, context.blob_store, diff_ids
    )


@storage_router.get("/me/storage")
def read_storage(principal: TeamPrincipalDep, context: AppContextDep) -> StorageUsagePublic:
    return registry_service.get_storage_usage(
        context.unit_of_work, principal, context.blob_store, context.settings
    )


@storage_router.post("/me/storage/prune")
def prune_storage(principal: TeamPrincipalDep, context: AppContextDep) -> StorageUsagePublic:
    """Delete every image, tagged or not, except those of submissions that may have to run again.

    Such a submission is unfinished, has a score on hidden data, or had a platform fault.
    """
    return registry_service.prune_storage(
        context.unit_of_work, principal, context.blob_store, context.settings
    )
