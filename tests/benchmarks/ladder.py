"""How much a team gains on the leaderboard by probing it, with the Ladder and without.

The team has a model with an AUROC of about 0.70 and, for each further submission, a new feature
that is pure noise. So every gain on the leaderboard is chance, and vanishes on new patients.
Scores come from the worker's bootstrap, and decisions from the server's Ladder rule.
"""

import statistics

import numpy as np
from scipy.stats import rankdata

from housecall_core.ranking import to_millionths
from housecall_server.models.runs import Score
from housecall_server.runs.ladder import is_significant_improvement
from housecall_stats.bootstrap.evaluation import draw_bootstrap_plan, evaluate_predictions

PATIENT_COUNT, CASE_COUNT, HOLDOUT_PATIENT_COUNT = 2000, 200, 20_000
SUBMISSION_COUNT = 100  # the default quota
TRIAL_COUNT = 40
SEPARATION = 0.74  # of cases from non-cases, in standard deviations
NOISE_WEIGHT = 0.1  # of a feature of noise


class Cohort:
    """The leaderboard's patients, followed by held-out ones."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.labels = (
            np.arange(PATIENT_COUNT + HOLDOUT_PATIENT_COUNT) % (PATIENT_COUNT // CASE_COUNT) == 0
        )
        self.plan = draw_bootstrap_plan(self.labels[:PATIENT_COUNT], seed)
        self.model = SEPARATION * self.labels + self.draw_noise()

    def draw_noise(self):
        return self.rng.standard_normal(len(self.labels))

    def compute_score(self, predictions):
        result = evaluate_predictions(self.plan, predictions[:PATIENT_COUNT])
        resamples = to_millionths(result.auroc_resamples).astype("<i4").tobytes()
        return Score(auroc=round(result.auroc * 1e6), auroc_resamples=resamples)

    def compute_holdout_auroc(self, predictions):
        ranks, labels = rankdata(predictions[PATIENT_COUNT:]), self.labels[PATIENT_COUNT:]
        return (ranks[labels].mean() - (labels.sum() + 1) / 2) / (~labels).sum()


class SimulatedLeaderboard:
    def __init__(self, cohort, *, ladder):
        self.cohort, self.ladder = cohort, ladder
        self.best_predictions, self.best = cohort.model, cohort.compute_score(cohort.model)
        self.initial_auroc = round(self.best.auroc / 1e6, 3)

    def submit_predictions(self, predictions):
        """Return the AUROC that the team sees, or None if the Ladder withholds it."""
        score = self.cohort.compute_score(predictions)
        if self.ladder and not is_significant_improvement(score, self.best):
            return None
        if score.auroc > self.best.auroc:
            self.best_predictions, self.best = predictions, score
        return round(score.auroc / 1e6, 3)


def keep_improvements(cohort, leaderboard):
    model, best = cohort.model, leaderboard.initial_auroc
    for _ in range(SUBMISSION_COUNT - 1):
        trial = model + NOISE_WEIGHT * cohort.draw_noise()
        if (visible_score := leaderboard.submit_predictions(trial)) and visible_score > best:
            model, best = trial, visible_score


def measure_then_combine(cohort, leaderboard):
    """Submit each feature alone, and weight it by its AUROC."""
    total = np.zeros_like(cohort.model)
    for _ in range(SUBMISSION_COUNT - 2):
        feature = cohort.draw_noise()
        if visible_score := leaderboard.submit_predictions(feature):
            total += (visible_score - 0.5) * feature
    # This turns an AUROC's lead over 0.5 into a separation, which is a feature's best weight.
    leaderboard.submit_predictions(SEPARATION * cohort.model + 2 * np.sqrt(np.pi) * total)


def keep_or_reverse(cohort, leaderboard):
    """Resubmit a feature whose score the Ladder withheld, with the opposite sign."""
    model, best, step = cohort.model, leaderboard.initial_auroc, None
    for _ in range(SUBMISSION_COUNT - 1):
        reversing = step is not None
        step = -step if reversing else NOISE_WEIGHT * cohort.draw_noise()
        if (visible_score := leaderboard.submit_predictions(model + step)) and visible_score > best:
            model, best, step = model + step, visible_score, None
        elif reversing:
            step = None


def simulate_gains(strategy, seed, *, ladder):
    leaderboard = SimulatedLeaderboard(cohort := Cohort(seed), ladder=ladder)
    start = leaderboard.best.auroc
    strategy(cohort, leaderboard)
    holdout_gain = cohort.compute_holdout_auroc(
        leaderboard.best_predictions
    ) - cohort.compute_holdout_auroc(cohort.model)
    return (leaderboard.best.auroc - start) / 1e6, holdout_gain


def simulate_real_gain(seed, separation):
    leaderboard = SimulatedLeaderboard(cohort := Cohort(seed), ladder=True)
    feature = separation * cohort.labels + cohort.draw_noise()
    better = SEPARATION * cohort.model + separation * feature
    gain = cohort.compute_holdout_auroc(better) - cohort.compute_holdout_auroc(cohort.model)
    return gain, leaderboard.submit_predictions(better) is not None


def main():
    print(f"Mean gain in AUROC over {TRIAL_COUNT} seeds, and its standard error")
    print(f"{'':22}{'Ladder':8}{'on the leaderboard':20}on new patients")
    for strategy in (keep_improvements, keep_or_reverse, measure_then_combine):
        for ladder in (False, True):
            result = np.array(
                [simulate_gains(strategy, seed, ladder=ladder) for seed in range(TRIAL_COUNT)]
            )
            errors = result.std(axis=0, ddof=1) / np.sqrt(TRIAL_COUNT)
            cells = [
                f"{m:+.4f} ({e:.4f})" for m, e in zip(result.mean(axis=0), errors, strict=True)
            ]
            name = strategy.__name__.replace("_", " ")
            print(f"{name:22}{'on' if ladder else 'off':8}{cells[0]:20}{cells[1]}", flush=True)
    for separation in (0.17, 0.25, 0.36):
        trials = [simulate_real_gain(seed, separation) for seed in range(5 * TRIAL_COUNT)]
        gain, visible_score = map(statistics.fmean, zip(*trials, strict=True))
        print(f"A real gain of {gain:.3f} passes the Ladder {visible_score:.0%} of the time.")


if __name__ == "__main__":
    main()
