"""Stores the reports and ensembles that sites send, and decides who may read the reports."""

import hashlib
from datetime import datetime

from sqlmodel import Session, select

from housecall_core.schemas.reports import ApprovedEnsemble, ApprovedReport, ReportPublic
from housecall_core.schemas.teams import TeamStatus
from housecall_server.accounts.principal import Principal
from housecall_server.challenges import data_versions
from housecall_server.errors import NotFoundError
from housecall_server.infrastructure.cache import TickAlignedCache
from housecall_server.models.challenges import Challenge, DataVersion
from housecall_server.models.reports import Ensemble, SiteReport
from housecall_server.models.teams import Team
from housecall_server.reports import manifest
from housecall_server.scores import build_score_columns


def store_site_report(
    session: Session,
    site_id: int,
    report: ApprovedReport,
    now: datetime,
    *,
    cache: TickAlignedCache | None = None,
) -> None:
    """Store `report`, replacing any earlier report on its data version."""
    version, _ = manifest.require_leaderboard_unchanged(session, site_id, report, now, cache=cache)
    html = report.html.encode()
    digest = f"sha256:{hashlib.sha256(html).hexdigest()}"
    session.merge(
        SiteReport(
            version_id=version.id, state=report.state, digest=digest, approved_at=now, html=html
        )
    )


def store_ensemble(
    session: Session,
    site_id: int,
    ensemble: ApprovedEnsemble,
    now: datetime,
    *,
    cache: TickAlignedCache | None = None,
) -> None:
    """Store `ensemble`, replacing any earlier ensemble on its data version."""
    version, leaderboard = manifest.require_leaderboard_unchanged(
        session, site_id, ensemble, now, cache=cache
    )
    runs = manifest.list_leaderboard_runs(session, leaderboard, version, now)
    session.merge(
        Ensemble(
            version_id=version.id,
            method=ensemble.method,
            teams=ensemble.teams,
            runs=[run.name for run in runs],
            approved_at=now,
            **build_score_columns(ensemble.scores),
        )
    )


def _is_challenge_closed_for_team(
    session: Session, challenge: Challenge, principal: Principal, now: datetime
) -> bool:
    team = session.get(Team, principal.team_id) if principal.team_id else None
    if (
        team is None
        or team.challenge_id != challenge.id
        or team.standing is not TeamStatus.APPROVED
    ):
        return False
    return manifest.is_challenge_closed(session, challenge, now)


def _list_readable_reports(
    session: Session,
    challenge: Challenge,
    principal: Principal,
    now: datetime,
    *,
    cache: TickAlignedCache | None = None,
) -> list[tuple[DataVersion, ReportPublic]]:
    is_organizer = principal.is_organizer_of(challenge.id)
    if not (is_organizer or _is_challenge_closed_for_team(session, challenge, principal, now)):
        return []
    rows = session.exec(
        select(SiteReport.version_id, SiteReport.state, SiteReport.digest, SiteReport.approved_at)
        .join(DataVersion)
        .where(DataVersion.challenge_id == challenge.id)
    )
    metadata_by_version_id = {version_id: metadata for version_id, *metadata in rows}
    reports = []
    for version in data_versions.list_data_versions(session, challenge):
        if version.id not in metadata_by_version_id:
            continue
        state, digest, approved_at = metadata_by_version_id[version.id]
        reportable_versions = manifest.list_reportable_versions(
            session, challenge, version.site_id, now
        )
        # A submission can encode patient data in its own metrics, so each report can leak some of
        # that data. To limit the leak, a team may read only one report for each site: the report on
        # the last of `reportable_versions`.
        if not is_organizer and version not in reportable_versions[-1:]:
            continue
        is_outdated = (
            version not in reportable_versions
            or state
            != manifest.compute_leaderboard_digest(
                manifest.get_version_leaderboard(session, challenge, version, now, cache=cache)
            )
        )
        if is_organizer or not is_outdated:
            site_name = version.site.name
            public_report = ReportPublic(
                site=site_name,
                version=version.name,
                digest=digest,
                approved_at=approved_at,
                outdated=is_outdated,
                url=f"/api/challenges/{challenge.name}/reports/{version.name}?site={site_name}",
            )
            reports.append((version, public_report))
    return reports


def list_visible_reports(
    session: Session,
    challenge: Challenge,
    principal: Principal,
    now: datetime,
    *,
    cache: TickAlignedCache | None = None,
) -> list[ReportPublic]:
    """Return the reports that `principal` may read.

    Organizers may read every report. After the challenge closes, an approved team may read the
    report on each site's last leaderboard, unless that leaderboard has changed since the report was
    approved.
    """
    return [
        public_report
        for _, public_report in _list_readable_reports(
            session, challenge, principal, now, cache=cache
        )
    ]


def get_report_html(
    session: Session,
    challenge: Challenge,
    principal: Principal,
    *,
    version_name: str,
    site_name: str | None = None,
    now: datetime,
    cache: TickAlignedCache | None = None,
) -> bytes:
    """Return a report's untrusted HTML, or raise NotFoundError if `principal` may not read it."""
    site_and_version = (site_name or challenge.site.name, version_name)
    for version, public_report in _list_readable_reports(
        session, challenge, principal, now, cache=cache
    ):
        if (public_report.site, public_report.version) == site_and_version:
            return session.get_one(SiteReport, version.id).html
    raise NotFoundError(
        f"There is no report on {version_name} for you to read. A site must approve one, and "
        "participants see only the report on the last leaderboard, after the challenge has closed."
    )
