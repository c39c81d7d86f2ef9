"""The dependencies that authenticate an API token.

Each service function checks authorization itself. The dependencies that require a role make the
same check earlier, so that 403 takes precedence over 422: FastAPI validates a request's parameters
after it runs the dependencies, but before the route calls the service.
"""

import base64
from typing import Annotated, Any

from fastapi import Depends, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from housecall_core.schemas.accounts import Role
from housecall_server.accounts import auth_service
from housecall_server.accounts.authorization import (
    SUBMITTER_ROLES,
    WORKER_ROLES,
    require_role,
    require_server_organizer,
)
from housecall_server.accounts.principal import Principal
from housecall_server.challenges.authorization import require_challenge_organizer
from housecall_server.errors import ForbiddenError, UnauthorizedError
from housecall_server.http.app_context import get_app_context
from housecall_server.http.dependencies import ChallengeNamePathParam, UnitOfWorkDep

_BearerCredentialsDep = Annotated[
    HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))
]


def _parse_basic_auth_password(request: Request) -> str | None:
    scheme, _, encoded_credentials = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return None
    try:
        return base64.b64decode(encoded_credentials).decode().rpartition(":")[2]
    except ValueError:
        return None


async def _load_principal(request: Request, secret: str) -> Principal:
    unit_of_work = get_app_context(request).unit_of_work
    return await run_in_threadpool(auth_service.authenticate_token, unit_of_work, secret)


async def reauthenticate_request(request: Request) -> None:
    """Raise an HttpError if the token was revoked, or its rights changed, during the request.

    Call this after each wait whose duration the client controls: a streamed body or a long poll.
    """
    if await _load_principal(request, request.state.token_secret) != request.state.principal:
        raise ForbiddenError("The token's rights changed during the request.")


def _build_principal_dependency(
    *allowed_roles: Role, accepts_basic_auth: bool = False, allow_waiting_member: bool = False
) -> Any:
    async def authenticate_request(request: Request, bearer: _BearerCredentialsDep) -> Principal:
        secret = bearer.credentials if bearer else None
        if secret is None and accepts_basic_auth:
            secret = _parse_basic_auth_password(request)
        if not secret:
            raise UnauthorizedError("Send your API token. With Docker, it is the password.")
        principal = await _load_principal(request, secret)
        require_role(principal, *allowed_roles, allow_waiting_member=allow_waiting_member)
        request.state.token_secret, request.state.principal = secret, principal
        request.state.actor = principal.audit_label
        return principal

    return Depends(authenticate_request)


AnyPrincipalDep = Annotated[
    Principal, _build_principal_dependency(*Role, allow_waiting_member=True)
]
TeamPrincipalDep = Annotated[Principal, _build_principal_dependency(Role.TEAM)]
SubmitterPrincipalDep = Annotated[Principal, _build_principal_dependency(*SUBMITTER_ROLES)]
SitePrincipalDep = Annotated[Principal, _build_principal_dependency(Role.SITE)]
WorkerPrincipalDep = Annotated[Principal, _build_principal_dependency(*WORKER_ROLES)]
OrganizerPrincipalDep = Annotated[Principal, _build_principal_dependency(Role.ORGANIZER)]
# Browsers resend Basic credentials automatically, which would allow cross-site request forgery. So
# only the registry accepts Basic credentials. A waiting member's `docker login` succeeds.
# `authorize_repository` rejects the member's push instead, and Docker shows that error message.
RegistryPrincipalDep = Annotated[
    Principal,
    _build_principal_dependency(Role.TEAM, accepts_basic_auth=True, allow_waiting_member=True),
]


def _get_challenge_organizer(
    challenge_name: ChallengeNamePathParam,
    principal: OrganizerPrincipalDep,
    unit_of_work: UnitOfWorkDep,
) -> Principal:
    require_challenge_organizer(unit_of_work, principal, challenge_name)
    return principal


async def _get_server_organizer(principal: OrganizerPrincipalDep) -> Principal:
    require_server_organizer(principal)
    return principal


ChallengeOrganizerDep = Annotated[Principal, Depends(_get_challenge_organizer)]
ServerOrganizerDep = Annotated[Principal, Depends(_get_server_organizer)]
