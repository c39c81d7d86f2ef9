"""Selects which submission of each team is rerun on another data version.

The selection uses only scores that participants can already see. Otherwise the choice of submission
would reveal scores that are still hidden.
"""

from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, and_, case
from sqlalchemy.orm import Mapped
from sqlmodel import Session, col, func, select

from housecall_core.schemas.teams import TeamStatus
from housecall_core.states import RerunPolicy
from housecall_server.challenges import data_versions
from housecall_server.models.challenges import Challenge, DataVersion
from housecall_server.models.runs import Run, Score, Submission
from housecall_server.models.teams import Team
from housecall_server.runs.lifecycle import RerunRequest
from housecall_server.scores import BEST_SCORE_ORDER
from housecall_server.visibility import build_visibly_scored_filter


def build_data_version_filter(
    *conditions: ColumnElement[bool] | Mapped[bool] | bool,
) -> ColumnElement[bool]:
    """Match the runs whose data version satisfies `conditions`."""
    return col(Run.version_id).in_(select(DataVersion.id).where(*conditions).correlate(None))


def list_unopened_phase_names(challenge: Challenge, now: datetime) -> list[str]:
    """Return the names of the non-final phases that open after `now`."""
    phases = challenge.spec.phases
    return [phase.name for phase in phases if not phase.final and not phase.has_opened(now)]


def build_previously_scored_filter(
    challenge: Challenge, target_version: DataVersion, now: datetime
) -> ColumnElement[bool]:
    """Match the visibly scored runs on the challenge's other non-final versions, at any site.

    If `target_version` follows a final, that final's runs match too, once the final is unsealed.

    Scores in a phase that opens after `now` are excluded. Otherwise a clock that is briefly behind
    would rerun that phase's submissions on the closed leaderboard of the previous phase.
    """
    phase_name = col(DataVersion.phase)
    is_eligible = ~col(DataVersion.final)
    if data_versions.is_released_after_final_phase(challenge, target_version):
        is_eligible |= and_(
            col(DataVersion.site_id) == target_version.site_id,
            col(DataVersion.id) < target_version.id,
            ~col(DataVersion.sealed),
            ~col(DataVersion.withdrawn),
        )
    return build_visibly_scored_filter(now) & build_data_version_filter(
        DataVersion.challenge_id == target_version.challenge_id,
        DataVersion.id != target_version.id,
        ~col(DataVersion.for_dry_runs),
        is_eligible,
        phase_name.is_(None) | phase_name.not_in(list_unopened_phase_names(challenge, now)),
    )


def select_best_submissions(
    session: Session,
    challenge: Challenge,
    target_version: DataVersion,
    run_filter: ColumnElement[bool],
    now: datetime,
    *,
    across_versions: bool = False,
) -> dict[int, RerunRequest]:
    """Return each approved team's best submission, keyed by team ID.

    Only the latest version on which the team has a score counts, unless `across_versions` is set.
    Scores at other sites count only if the team has no score at the site of `target_version`.
    """
    versions = data_versions.list_data_versions(session, challenge)
    site_names = challenge.spec.site_names

    def get_preference_key(version: DataVersion) -> tuple[Any, ...]:
        site_key = (version.site_id != target_version.site_id, site_names.index(version.site.name))
        return (version.withdrawn, site_key, 0 if across_versions else -versions.index(version))

    preference_keys = sorted({get_preference_key(version) for version in versions})
    ranks_by_version_id = {
        version.id: preference_keys.index(get_preference_key(version)) for version in versions
    }
    rank_in_team = func.row_number().over(
        partition_by=col(Submission.team_id),
        order_by=(
            case(ranks_by_version_id, value=col(Run.version_id)),
            *BEST_SCORE_ORDER,
        ),
    )
    ranked_runs = (
        select(Submission.team_id, Run.submission_id, Run.gpu, rank_in_team.label("rank_in_team"))
        .select_from(Run)
        .join(Score)
        .join(Submission)
        .join(Team)
        .where(run_filter, Team.standing == TeamStatus.APPROVED)
        .subquery()
    )
    session.flush()
    rows = session.connection().execute(
        select(ranked_runs.c.team_id, ranked_runs.c.submission_id, ranked_runs.c.gpu)
        .where(ranked_runs.c.rank_in_team == 1)
        .order_by(ranked_runs.c.submission_id)
    )
    model_run_ids = _find_last_training_runs(session, challenge, target_version, now)
    return {
        team_id: RerunRequest(submission_id, gpu, model_run_ids.get(submission_id))
        for team_id, submission_id, gpu in rows.all()
    }


def _find_last_training_runs(
    session: Session, challenge: Challenge, target_version: DataVersion, now: datetime
) -> dict[int, int | None]:
    """Return, by submission ID, the run whose model a frozen rerun on `target_version` loads.

    That is the run that last trained the submission at the same site. The value is None if that
    run's model was purged. The result is empty unless the reruns on `target_version` are frozen.
    """
    if target_version.rerun is not RerunPolicy.FROZEN:
        return {}
    versions = data_versions.list_data_versions(session, challenge)
    query = (
        select(Run.submission_id, Run.id, Run.version_id)
        .join(DataVersion)
        .where(
            build_previously_scored_filter(challenge, target_version, now),
            col(Run.model_run_id).is_(None) | col(Run.retrain_reason).is_not(None),
            DataVersion.site_id == target_version.site_id,
            # A model from a later version may have been trained on the target's evaluation
            # patients.
            DataVersion.id < target_version.id,
            ~col(DataVersion.withdrawn),
        )
        .order_by(col(Run.id))
    )
    indexes_by_version_id = {version.id: index for index, version in enumerate(versions)}
    purged_version_ids = {version.id for version in versions if version.purged}
    training_runs = sorted(session.exec(query), key=lambda run: indexes_by_version_id[run[2]])
    return {
        submission_id: None if version_id in purged_version_ids else run_id
        for submission_id, run_id, version_id in training_runs
    }


def build_cancelled_rerun_filter() -> ColumnElement[bool]:
    return col(Run.rerun) & col(Run.cancelled)


def build_unstarted_rerun_filter(version: DataVersion) -> ColumnElement[bool]:
    return (col(Run.version_id) == version.id) & col(Run.rerun) & (col(Run.attempt) == 0)
