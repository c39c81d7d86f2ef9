"""The service functions for the reports and ensembles that a site has approved."""

from housecall_core.schemas.reports import (
    ApprovedEnsemble,
    ApprovedReport,
    ReportManifest,
    ReportManifestRequest,
    ReportPublic,
)
from housecall_server.accounts.authorization import SUBMITTER_ROLES, require_role, require_site_id
from housecall_server.accounts.principal import Principal
from housecall_server.challenges import repository as challenge_repository
from housecall_server.infrastructure.cache import TickAlignedCache
from housecall_server.infrastructure.unit_of_work import UnitOfWork
from housecall_server.reports import manifest
from housecall_server.reports import repository as report_repository


def get_report_manifest(
    unit_of_work: UnitOfWork,
    principal: Principal,
    cache: TickAlignedCache,
    request: ReportManifestRequest,
) -> ReportManifest:
    """Return the runs that the site must analyse for a report."""
    site_id = require_site_id(principal)
    with unit_of_work.begin_read() as transaction:
        session = transaction.session
        challenge = challenge_repository.get_challenge_for_site(session, site_id, request.challenge)
        return manifest.build_report_manifest(
            session, challenge, site_id, request.version, transaction.now, cache=cache
        )


def store_report(
    unit_of_work: UnitOfWork, principal: Principal, cache: TickAlignedCache, report: ApprovedReport
) -> None:
    site_id = require_site_id(principal)
    with unit_of_work.begin_write() as transaction:
        report_repository.store_site_report(
            transaction.session, site_id, report, transaction.now, cache=cache
        )


def store_ensemble(
    unit_of_work: UnitOfWork,
    principal: Principal,
    cache: TickAlignedCache,
    ensemble: ApprovedEnsemble,
) -> None:
    site_id = require_site_id(principal)
    with unit_of_work.begin_write() as transaction:
        report_repository.store_ensemble(
            transaction.session, site_id, ensemble, transaction.now, cache=cache
        )


def list_reports(
    unit_of_work: UnitOfWork, principal: Principal, cache: TickAlignedCache, challenge_name: str
) -> list[ReportPublic]:
    """Return the challenge's reports that the principal may read."""
    require_role(principal, *SUBMITTER_ROLES)
    with unit_of_work.begin_read() as transaction:
        challenge = challenge_repository.get_challenge(transaction.session, challenge_name)
        return report_repository.list_visible_reports(
            transaction.session, challenge, principal, transaction.now, cache=cache
        )


def get_report_html(
    unit_of_work: UnitOfWork,
    principal: Principal,
    cache: TickAlignedCache,
    challenge_name: str,
    *,
    version_name: str,
    site_name: str | None,
) -> bytes:
    """Return a report's HTML. It is untrusted, because a site wrote it."""
    require_role(principal, *SUBMITTER_ROLES)
    with unit_of_work.begin_read() as transaction:
        return report_repository.get_report_html(
            transaction.session,
            challenge_repository.get_challenge(transaction.session, challenge_name),
            principal,
            version_name=version_name,
            site_name=site_name,
            now=transaction.now,
            cache=cache,
        )
