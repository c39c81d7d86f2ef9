"""The report manifest, which tells a site which runs to analyse.

Its scores are those that the leaderboards publish. It adds the identifiers of the ranked runs and
of their models, and the number of failed runs for each failure reason.

A data version is reportable if its leaderboard is public and the version is not withdrawn.
"""

import hashlib
from datetime import datetime

from sqlmodel import Session, col, func, select

from housecall_core.schemas.leaderboards import Leaderboard
from housecall_core.schemas.reports import ApprovedArtifact, ReportManifest, ReportManifestRun
from housecall_core.states import FailureReason, RunState
from housecall_server.challenges import data_versions
from housecall_server.challenges import repository as challenge_repository
from housecall_server.errors import ConflictError
from housecall_server.infrastructure.cache import TickAlignedCache
from housecall_server.leaderboards import ranking
from housecall_server.models.challenges import Challenge, DataVersion
from housecall_server.models.runs import Run, Score
from housecall_server.scores import BEST_SCORE_ORDER
from housecall_server.visibility import build_visible_state_column, build_visibly_scored_filter


def list_reportable_versions(
    session: Session, challenge: Challenge, site_id: int, now: datetime
) -> list[DataVersion]:
    return [
        version
        for version in data_versions.list_leaderboard_versions(session, challenge, site_id, now)
        if not version.withdrawn
    ]


def get_version_leaderboard(
    session: Session,
    challenge: Challenge,
    version: DataVersion,
    now: datetime,
    *,
    cache: TickAlignedCache | None = None,
) -> Leaderboard:
    return ranking.get_leaderboard(
        session,
        challenge,
        version_name=version.name,
        site_name=version.site.name,
        now=now,
        cache=cache,
    )


def list_leaderboard_runs(
    session: Session, leaderboard: Leaderboard, version: DataVersion, now: datetime
) -> list[Run]:
    """Return, for each leaderboard entry, its submission's best run on `version`."""
    runs = session.exec(
        select(Run)
        .join(Score)
        .where(Run.version_id == version.id, build_visibly_scored_filter(now))
        .where(col(Run.submission_id).in_([entry.submission for entry in leaderboard.entries]))
        .order_by(*BEST_SCORE_ORDER)
    )
    best_runs_by_submission_id: dict[int, Run] = {}
    for run in runs:
        best_runs_by_submission_id.setdefault(run.submission_id, run)
    return [best_runs_by_submission_id[entry.submission] for entry in leaderboard.entries]


def _describe_runs(
    session: Session, leaderboard: Leaderboard, version: DataVersion, now: datetime
) -> list[ReportManifestRun]:
    return [
        ReportManifestRun(
            run=run.name,
            attempt=run.attempt,
            model=run.submission.image or f"the bundled model {run.submission.bundled_model}",
        )
        for run in list_leaderboard_runs(session, leaderboard, version, now)
    ]


def is_challenge_closed(session: Session, challenge: Challenge, now: datetime) -> bool:
    """Return whether the challenge has phases, the last has closed, and no final is sealed."""
    phases = challenge.spec.phases
    is_sealed = any(
        version.sealed for version in data_versions.list_final_versions(session, challenge)
    )
    return bool(phases) and phases[-1].has_closed(now) and not is_sealed


def compute_leaderboard_digest(leaderboard: Leaderboard) -> str:
    # `SiteReport.state` stores the hash of `repr(rows)`. Any change to the format of `rows` would
    # therefore make every stored report outdated.
    rows = [
        (entry.name, entry.submission, entry.tie_group, entry.auroc, entry.auprc)
        for entry in leaderboard.entries
    ]
    return f"sha256:{hashlib.sha256(repr(rows).encode()).hexdigest()}"


def _list_versions_up_to(
    session: Session, challenge: Challenge, site_id: int, name: str | None, now: datetime
) -> list[DataVersion]:
    """Return the reportable versions in order, up to and including `name` if it is given."""
    versions = list_reportable_versions(session, challenge, site_id, now)
    if name is not None:
        version = data_versions.get_data_version(session, challenge, site_id, name)
        if version not in versions:
            reason = "was withdrawn" if version.withdrawn else "has no public leaderboard"
            hint = " A final is sealed until an organizer unseals it." if version.sealed else ""
            raise ConflictError(
                f"The data version {name} {reason}, so it cannot be analysed.{hint}"
            )
        return versions[: versions.index(version) + 1]
    if not versions:
        raise ConflictError(
            f"This site has no data version of {challenge.name} with a leaderboard."
        )
    return versions


def build_report_manifest(
    session: Session,
    challenge: Challenge,
    site_id: int,
    version_name: str | None,
    now: datetime,
    *,
    cache: TickAlignedCache | None = None,
) -> ReportManifest:
    """Return the manifest for `version_name`, by default the site's latest reportable version."""
    versions = _list_versions_up_to(session, challenge, site_id, version_name, now)
    *earlier_leaderboards, leaderboard = (
        get_version_leaderboard(session, challenge, version, now, cache=cache)
        for version in versions
    )
    failure_counts = session.exec(
        select(Run.reason, func.count())
        .where(col(Run.version_id).in_([version.id for version in versions]))
        .where(build_visible_state_column(now) == RunState.FAILED.value)
        .group_by(col(Run.reason))
    )
    return ReportManifest(
        rules=challenge.spec,
        version=versions[-1].name,
        digest=versions[-1].digest,
        board=leaderboard,
        runs=_describe_runs(session, leaderboard, versions[-1], now),
        earlier=earlier_leaderboards,
        earlier_runs=[
            _describe_runs(session, earlier_leaderboard, version, now)
            for earlier_leaderboard, version in zip(
                earlier_leaderboards, versions[:-1], strict=True
            )
        ],
        challenge_closed=is_challenge_closed(session, challenge, now),
        failures={
            reason or FailureReason.PLATFORM_FAULT: count for reason, count in failure_counts
        },
        state=compute_leaderboard_digest(leaderboard),
    )


def require_leaderboard_unchanged(
    session: Session,
    site_id: int,
    approved: ApprovedArtifact,
    now: datetime,
    *,
    cache: TickAlignedCache | None = None,
) -> tuple[DataVersion, Leaderboard]:
    """Return the data version and leaderboard that the report or ensemble `approved` is based on.

    Raise ConflictError if the leaderboard has changed since `approved` was generated.
    """
    challenge = challenge_repository.get_challenge_for_site(session, site_id, approved.challenge)
    version = _list_versions_up_to(session, challenge, site_id, approved.version, now)[-1]
    leaderboard = get_version_leaderboard(session, challenge, version, now, cache=cache)
    if compute_leaderboard_digest(leaderboard) != approved.state or not leaderboard.entries:
        raise ConflictError(
            f"The leaderboard of {version.name} has changed since this report or ensemble was "
            "generated. Generate it again."
        )
    return version, leaderboard
