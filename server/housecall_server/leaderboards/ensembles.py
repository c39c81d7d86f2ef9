"""The ensemble that is displayed with a leaderboard."""

from datetime import datetime

from sqlmodel import Session, col, func, select

from housecall_core.ranking import classify_bayes_factor
from housecall_core.schemas.leaderboards import LeaderboardEnsemble
from housecall_server.models.challenges import DataVersion
from housecall_server.models.reports import Ensemble
from housecall_server.models.runs import Run, Score
from housecall_server.scores import BEST_SCORE_ORDER, compute_auroc_bayes_factor, round_scores
from housecall_server.visibility import build_visibly_scored_filter


def find_leaderboard_ensemble(
    session: Session, version: DataVersion, now: datetime
) -> LeaderboardEnsemble | None:
    """Return the version's ensemble, compared with the best single score.

    Return None if there is no ensemble, or if a run in `Ensemble.runs` is no longer eligible for
    the leaderboard, for example because that run's team was disqualified.
    """
    ensemble = session.get(Ensemble, version.id)
    if ensemble is None:
        return None
    leaderboard_filters = (Run.version_id == version.id, build_visibly_scored_filter(now))
    candidate_count_query = select(func.count()).where(
        *leaderboard_filters, col(Run.name).in_(ensemble.runs)
    )
    if session.exec(candidate_count_query).one() < len(ensemble.runs):
        return None

    best_score = session.exec(
        select(Score).join(Run).where(*leaderboard_filters).order_by(*BEST_SCORE_ORDER).limit(1)
    ).one()
    ensemble_score = Score(run_id=0, **ensemble.model_dump(include=set(Score.model_fields)))
    bayes_factor = compute_auroc_bayes_factor(ensemble_score, best_score)
    return LeaderboardEnsemble(
        **dict(round_scores(ensemble_score)),
        method=ensemble.method,
        teams=ensemble.teams,
        bayes_factor=classify_bayes_factor(bayes_factor),
    )
