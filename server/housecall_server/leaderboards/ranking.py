"""Computes the leaderboard of one data version."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import select as select_columns
from sqlalchemy.orm import aliased
from sqlmodel import Session, col, func, select

from housecall_core import ranking
from housecall_core.schemas.leaderboards import Leaderboard, LeaderboardEntry
from housecall_core.states import RetrainReason
from housecall_server.challenges import data_versions
from housecall_server.challenges import repository as challenge_repository
from housecall_server.errors import NotFoundError
from housecall_server.infrastructure.cache import TickAlignedCache
from housecall_server.leaderboards import closure
from housecall_server.models.challenges import Challenge, DataVersion
from housecall_server.models.runs import Run, Score, Submission
from housecall_server.models.teams import Team
from housecall_server.scores import BEST_SCORE_ORDER, decode_resamples, round_scores
from housecall_server.visibility import build_visibly_scored_filter

_MAX_CACHED_ENTRY_COUNT = 4096


@dataclass(frozen=True)
class RankedLeaderboard:
    """A leaderboard, with the unpublished data that pairwise comparisons need."""

    leaderboard: Leaderboard
    auroc_resamples: list[NDArray[np.int32]]  # in rank order, and never published
    data_version: DataVersion | None


class _TeamBestScore(NamedTuple):
    name: str
    slug: str
    baseline: bool
    submission: int
    frozen: bool
    trained_on: str
    retrain_reason: RetrainReason | None
    auroc: int
    auprc: int
    auroc_resamples: bytes
    auprc_low: int
    auprc_high: int


def get_leaderboard(
    session: Session,
    challenge: Challenge,
    *,
    version_name: str | None,
    site_name: str | None = None,
    now: datetime,
    cache: TickAlignedCache | None = None,
) -> Leaderboard:
    """Return only the public part of `compute_ranked_leaderboard`."""
    return compute_ranked_leaderboard(
        session, challenge, version_name=version_name, site_name=site_name, now=now, cache=cache
    ).leaderboard


def compute_ranked_leaderboard(
    session: Session,
    challenge: Challenge,
    *,
    version_name: str | None,
    site_name: str | None,
    now: datetime,
    cache: TickAlignedCache | None = None,
) -> RankedLeaderboard:
    """Rank each team's best visible score on one data version.

    `version_name` defaults to the final version once it is unsealed, and until then to the current
    version. Pass `cache` to reuse confidence intervals between calls.
    """
    site = challenge_repository.get_challenge_site(session, challenge, site_name)
    visible_versions = data_versions.list_leaderboard_versions(session, challenge, site.id, now)
    if version_name is None:
        candidate_versions = [version for version in visible_versions if not version.withdrawn]
    elif not (
        candidate_versions := [
            version for version in visible_versions if version.name == version_name
        ]
    ):
        raise NotFoundError(f"{challenge.name} has no leaderboard for data version {version_name}.")
    if not candidate_versions:
        empty_leaderboard = Leaderboard(
            challenge=challenge.name, site=site.name, version=None, entries=[]
        )
        return RankedLeaderboard(empty_leaderboard, [], None)
    version = next(
        (version for version in candidate_versions if version.final), candidate_versions[-1]
    )
    best_scores = _list_team_best_scores(session, version, now)
    ranking_inputs = [
        ranking.RankingInput(
            score.auroc, score.auprc, decode_resamples(score.auroc_resamples), score.submission
        )
        for score in best_scores
    ]
    ranking_results = ranking.compute_ranking(ranking_inputs)
    build_entry_fields = _build_leaderboard_entry_fields
    if cache:
        # A new score changes one entry, so the other entries' intervals need no recomputation.
        build_entry_fields = cache.memoize(
            build_entry_fields, max_entry_count=_MAX_CACHED_ENTRY_COUNT
        )
    entries = [
        LeaderboardEntry(
            **build_entry_fields(best_scores[result.input_index]),
            rank=result.rank,
            tie_group=result.tie_group,
            bayes_factor=ranking.classify_bayes_factor(result.bayes_factor),
        )
        for result in ranking_results
    ]
    leaderboard = Leaderboard(
        challenge=challenge.name,
        site=site.name,
        version=version.name,
        final=version.final,
        withdrawn=version.withdrawn,
        closed=closure.is_leaderboard_closed(session, challenge, version, now),
        entries=entries,
    )
    return RankedLeaderboard(
        leaderboard,
        [ranking_inputs[result.input_index].auroc_resamples for result in ranking_results],
        version,
    )


def _build_leaderboard_entry_fields(score: _TeamBestScore) -> dict[str, Any]:
    """Return the LeaderboardEntry fields that do not depend on other teams' scores."""
    return score._asdict() | dict(round_scores(Score.model_construct(**score._asdict())))


def _list_team_best_scores(
    session: Session, version: DataVersion, now: datetime
) -> list[_TeamBestScore]:
    rank_in_team = func.row_number().over(
        partition_by=col(Submission.team_id),
        order_by=BEST_SCORE_ORDER,
    )
    scored_runs = (
        select(Run.id, rank_in_team.label("rank_in_team"))
        .join(Score)
        .join(Submission)
        .where(Run.version_id == version.id, build_visibly_scored_filter(now))
        .subquery()
    )
    is_frozen = col(Run.model_run_id).is_not(None) & col(Run.retrain_reason).is_(None)
    training_run = aliased(Run)
    query = (
        select_columns(
            col(Team.name),
            col(Team.slug),
            col(Team.baseline),
            col(Run.submission_id),
            is_frozen,
            func.coalesce(DataVersion.name, version.name),
            col(Run.retrain_reason),
            col(Score.auroc),
            col(Score.auprc),
            col(Score.auroc_resamples),
            col(Score.auprc_low),
            col(Score.auprc_high),
        )
        .select_from(Score)
        .join(Run)
        .join(Submission)
        .join(Team)
        .join(scored_runs, scored_runs.c.id == Run.id)
        .outerjoin(training_run, is_frozen & (col(training_run.id) == Run.model_run_id))
        .outerjoin(DataVersion, col(DataVersion.id) == training_run.version_id)
        .where(scored_runs.c.rank_in_team == 1)
    )
    return [_TeamBestScore._make(row) for row in session.connection().execute(query)]
