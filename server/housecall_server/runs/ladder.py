"""The Ladder, which shows a new score only if it clearly beats the team's best score.

Scores are compared within one data version. The Ladder keeps a team that tunes against the
leaderboard from accumulating small gains due to chance.
"""

from datetime import datetime

from sqlmodel import Session, col, select

from housecall_core.states import RunKind
from housecall_server.challenges import data_versions
from housecall_server.models.runs import Run, Score, Submission
from housecall_server.scores import BEST_SCORE_ORDER, compute_auroc_bayes_factor

MIN_IMPROVEMENT_BAYES_FACTOR = 3


def is_significant_improvement(new_score: Score, best_score: Score) -> bool:
    bayes_factor = compute_auroc_bayes_factor(new_score, best_score)
    return new_score.auroc > best_score.auroc and bayes_factor >= MIN_IMPROVEMENT_BAYES_FACTOR


def should_withhold_score(session: Session, run: Run, score: Score, now: datetime) -> bool:
    """Return whether the Ladder withholds `score`.

    The decision is made once, when the score arrives, so repeated requests reveal nothing new.
    """
    if run.kind is RunKind.DRY or run.version.final:
        return False
    challenge = run.submission.team.challenge
    phase_name = (
        data_versions.get_current_phase_name(challenge, now) if run.rerun else run.submission.phase
    )
    if not any(phase.ladder for phase in challenge.spec.phases if phase.name == phase_name):
        return False
    # The query needs no visibility filter. A team's held runs execute one at a time, so each
    # earlier run has either visibly ended or been cancelled.
    best_score = session.exec(
        select(Score)
        .join(Run)
        .join(Submission)
        .where(Submission.team_id == run.submission.team_id, Run.version_id == run.version_id)
        .where(~col(Run.withheld), ~col(Run.cancelled))
        .order_by(*BEST_SCORE_ORDER)
        .limit(1)
    ).first()
    return best_score is not None and not is_significant_improvement(score, best_score)
