"""The use cases of leaderboards. They take no principal, because every result is public."""

from housecall_core.ranking import classify_bayes_factor, compute_bayes_factor
from housecall_core.schemas.challenges import ChallengePublic
from housecall_core.schemas.leaderboards import (
    Leaderboard,
    LeaderboardPosition,
    PairwiseComparisons,
    RankedSubmissionPublic,
)
from housecall_server.challenges import repository as challenge_repository
from housecall_server.errors import ConflictError, NotFoundError
from housecall_server.infrastructure.cache import TickAlignedCache
from housecall_server.infrastructure.unit_of_work import UnitOfWork
from housecall_server.leaderboards import ensembles, ranking
from housecall_server.models.runs import Submission

MAX_COMPARED_SUBMISSION_COUNT = 20


def get_leaderboard(
    unit_of_work: UnitOfWork,
    cache: TickAlignedCache,
    challenge_name: str,
    site_name: str | None = None,
    version_name: str | None = None,
) -> Leaderboard:
    """Return the leaderboard of one data version.

    `site_name` defaults to the challenge's first site. `version_name` defaults to the site's final
    version once it is unsealed, and until then to the current version.
    """
    ranked = _get_ranked_leaderboard(unit_of_work, cache, challenge_name, site_name, version_name)
    return ranked.leaderboard


def get_comparisons(
    unit_of_work: UnitOfWork,
    cache: TickAlignedCache,
    challenge_name: str,
    site_name: str | None,
    version_name: str | None,
    *,
    first_rank: int,
) -> PairwiseComparisons:
    """Return the Bayes factor band of each pair in a range of ranks starting at `first_rank`.

    Raise ConflictError unless the leaderboard is closed. A submission can encode patient data in
    its comparisons, and an open leaderboard would publish new comparisons, and so more such data,
    after each run.
    """
    ranked = _get_ranked_leaderboard(unit_of_work, cache, challenge_name, site_name, version_name)
    if not ranked.leaderboard.closed:
        raise ConflictError(
            "Pairwise comparisons are shown once a leaderboard takes no more runs. Try again when "
            "its last phase has closed or its data version has been replaced, and its runs have "
            "ended."
        )
    window = slice(first_rank - 1, first_rank - 1 + MAX_COMPARED_SUBMISSION_COUNT)
    resamples = ranked.auroc_resamples[window]
    return PairwiseComparisons(
        **ranked.leaderboard.model_dump(include={"challenge", "site", "version"}),
        total=len(ranked.leaderboard.entries),
        entries=ranked.leaderboard.entries[window],
        bands=[
            [classify_bayes_factor(compute_bayes_factor(row, column)) for column in resamples]
            for row in resamples
        ],
    )


def get_ranked_submission(
    unit_of_work: UnitOfWork, cache: TickAlignedCache, challenge_name: str, submission_id: int
) -> RankedSubmissionPublic:
    """Return a submission that is on a leaderboard, with its team's rank on every leaderboard."""
    with unit_of_work.begin_read() as transaction:
        session = transaction.session
        challenge = challenge_repository.serialize_challenge(
            session, challenge_repository.get_challenge(session, challenge_name), transaction.now
        )
        submission = session.get(Submission, submission_id)
    positions = []
    if submission:
        positions = _list_team_positions(unit_of_work, cache, challenge, submission.team.slug)
    is_ranked = any(position.entry.submission == submission_id for position in positions)
    if submission is None or not is_ranked:
        raise NotFoundError(f"No leaderboard of {challenge_name} has submission {submission_id}.")
    return RankedSubmissionPublic(
        submission=submission_id,
        name=submission.team.name,
        baseline=submission.team.baseline,
        team_description=submission.team.description,
        description=submission.description,
        bundled_model=submission.bundled_model,
        gpu=submission.gpu,
        submitted_at=submission.submitted_at,
        placements=positions,
    )


def _list_team_positions(
    unit_of_work: UnitOfWork, cache: TickAlignedCache, challenge: ChallengePublic, team_slug: str
) -> list[LeaderboardPosition]:
    positions = []
    for site in challenge.sites:
        for version in site.versions:
            leaderboard = get_leaderboard(
                unit_of_work, cache, challenge.name, site.name, version.name
            )
            rows = leaderboard.entries
            positions += [
                LeaderboardPosition(site=site.name, version=version, entry=row, of=len(rows))
                for row in rows
                if row.slug == team_slug
            ]
    return positions


def _get_ranked_leaderboard(
    unit_of_work: UnitOfWork,
    cache: TickAlignedCache,
    challenge_name: str,
    site_name: str | None,
    version_name: str | None,
) -> ranking.RankedLeaderboard:
    def compute_leaderboard() -> ranking.RankedLeaderboard:
        with unit_of_work.begin_read() as transaction:
            session, now = transaction.session, transaction.now
            challenge = challenge_repository.get_challenge(session, challenge_name)
            ranked = ranking.compute_ranked_leaderboard(
                session,
                challenge,
                version_name=version_name,
                site_name=site_name,
                now=now,
                cache=cache,
            )
            if ranked.data_version:
                ranked.leaderboard.ensemble = ensembles.find_leaderboard_ensemble(
                    session, ranked.data_version, now
                )
            return ranked

    cache_key = ("leaderboard", challenge_name, site_name, version_name)
    return cache.rankings.get_or_create(cache_key, compute_leaderboard)
