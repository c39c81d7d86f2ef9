"""The use cases of challenges, their organizers and their sites."""

from housecall_core.challenge_spec import ChallengeSpec
from housecall_core.schemas.accounts import OneTimeLinkPublic, Role, UserPublic
from housecall_core.schemas.challenges import ChallengePublic, SiteCreate, SiteWithToken
from housecall_server.accounts import one_time_links, organizers, tokens
from housecall_server.accounts.authorization import require_server_organizer
from housecall_server.accounts.principal import Principal
from housecall_server.challenges import repository as challenge_repository
from housecall_server.challenges.authorization import get_challenge_as_organizer
from housecall_server.errors import ConflictError
from housecall_server.infrastructure.unit_of_work import UnitOfWork
from housecall_server.models.accounts import OneTimeTokenPurpose


def list_challenges(unit_of_work: UnitOfWork) -> list[ChallengePublic]:
    """Return every challenge, oldest first."""
    with unit_of_work.begin_read() as transaction:
        session = transaction.session
        return [
            challenge_repository.serialize_challenge(session, challenge, transaction.now)
            for challenge in challenge_repository.list_all_challenges(session)
        ]


def get_challenge(unit_of_work: UnitOfWork, challenge_name: str) -> ChallengePublic:
    with unit_of_work.begin_read() as transaction:
        session = transaction.session
        challenge = challenge_repository.get_challenge(session, challenge_name)
        return challenge_repository.serialize_challenge(session, challenge, transaction.now)


def create_challenge(
    unit_of_work: UnitOfWork, principal: Principal, spec: ChallengeSpec
) -> ChallengePublic:
    require_server_organizer(principal)
    with unit_of_work.begin_write() as transaction:
        session = transaction.session
        challenge = challenge_repository.insert_challenge(session, spec)
        return challenge_repository.serialize_challenge(session, challenge, transaction.now)


def update_challenge(
    unit_of_work: UnitOfWork, principal: Principal, challenge_name: str, spec: ChallengeSpec
) -> ChallengePublic:
    with unit_of_work.begin_write() as transaction:
        session, now = transaction.session, transaction.now
        get_challenge_as_organizer(session, principal, challenge_name)
        challenge = challenge_repository.update_challenge_rules(session, challenge_name, spec, now)
        return challenge_repository.serialize_challenge(session, challenge, now)


def list_organizers(
    unit_of_work: UnitOfWork, principal: Principal, challenge_name: str
) -> list[UserPublic]:
    """Return the challenge's own organizers, without those of the whole server."""
    with unit_of_work.begin_read() as transaction:
        challenge = get_challenge_as_organizer(transaction.session, principal, challenge_name)
        return organizers.list_organizer_users(transaction.session, challenge.id)


def invite_organizer(
    unit_of_work: UnitOfWork, principal: Principal, challenge_name: str
) -> OneTimeLinkPublic:
    with unit_of_work.begin_write() as transaction:
        challenge = get_challenge_as_organizer(transaction.session, principal, challenge_name)
        return one_time_links.create_one_time_link(
            transaction.session,
            OneTimeTokenPurpose.ORGANIZE,
            transaction.now,
            challenge_id=challenge.id,
            account_id=principal.account_id,
        )


def remove_organizer(
    unit_of_work: UnitOfWork, principal: Principal, challenge_name: str, account_id: int
) -> None:
    with unit_of_work.begin_write() as transaction:
        challenge = get_challenge_as_organizer(transaction.session, principal, challenge_name)
        organizers.revoke_organizer_role(transaction.session, account_id, challenge.id)


def create_site(
    unit_of_work: UnitOfWork, principal: Principal, request: SiteCreate, *, replace_token: bool
) -> SiteWithToken:
    """Create the site if it is new, and issue the site's token or its dry-run token.

    If the site has a token of the requested kind, raise ConflictError, or revoke that token if
    `replace_token` is set. A token of the other kind stays valid.
    """
    require_server_organizer(principal)
    role, token_kind = (
        (Role.DRY_RUN_HOST, "dry-run token") if request.dry_runs_only else (Role.SITE, "token")
    )
    with unit_of_work.begin_write() as transaction:
        session = transaction.session
        site = challenge_repository.get_or_create_site(session, request.name)
        if tokens.has_token(session, role, site_id=site.id) and not replace_token:
            raise ConflictError(
                f"The site {site.name} has a {token_kind}. To revoke it, add --replace."
            )
        tokens.revoke_tokens(session, role, site_id=site.id)
        token = tokens.issue_token(session, role, site_id=site.id)
        return SiteWithToken(name=site.name, token=token)
