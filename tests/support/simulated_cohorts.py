"""Simulated cohorts with known true metrics, for tests and for `tests.benchmarks.coverage`."""

from collections import Counter
from statistics import NormalDist

import numpy as np
from scipy.integrate import quad
from scipy.special import expit, ndtr

from housecall_core.gold_standard import GoldStandard
from housecall_core.ranking import (
    BAYES_FACTOR_TIE_THRESHOLD,
    compute_bayes_factor,
    compute_percentile_interval,
)
from housecall_stats.analysis import ensemble, subgroups, threshold_metrics
from housecall_stats.analysis.study import Study, StudySubmission
from housecall_stats.bootstrap.evaluation import draw_bootstrap_plan, evaluate_predictions

CASE_COUNT = 200
NON_CASE_COUNT = 1000
EFFECT_SIZE = 1.2
SCORE_THRESHOLD = 0.8
LABELS = np.arange(CASE_COUNT + NON_CASE_COUNT) < CASE_COUNT
# In a clustered cohort, a patient with fewer than MAX_SAMPLE_COUNT samples has another sample with
# REPEAT_PROBABILITY. A patient with one case has a case in each other sample with
# RECURRENCE_PROBABILITY.
MAX_SAMPLE_COUNT = 10
REPEAT_PROBABILITY = 0.6
RECURRENCE_PROBABILITY = 0.6
# The correlation between the errors of a model's scores for two samples of one patient.
SCORE_CORRELATION = 0.7


def _compute_true_metrics(case_count, non_case_count):
    def compute_precision_density(threshold):
        true_positives = case_count * ndtr(EFFECT_SIZE - threshold)
        false_positives = non_case_count * ndtr(-threshold)
        return (
            true_positives
            / (true_positives + false_positives)
            * NormalDist(EFFECT_SIZE).pdf(threshold)
        )

    tp = case_count * ndtr(EFFECT_SIZE - SCORE_THRESHOLD)
    fp = non_case_count * ndtr(-SCORE_THRESHOLD)
    fn, tn = case_count - tp, non_case_count - fp
    return {
        "auroc": ndtr(EFFECT_SIZE / 2**0.5),
        "auprc": quad(compute_precision_density, -8, 10)[0],
        "sensitivity": tp / case_count,
        "specificity": tn / non_case_count,
        "ppv": tp / (tp + fp),
        "npv": tn / (tn + fn),
        "f1": 2 * tp / (2 * tp + fp + fn),
        "mcc": (tp * tn - fp * fn) / ((tp + fp) * case_count * non_case_count * (tn + fn)) ** 0.5,
    }


def _simulate_scores(rng, labels, effect_size, patient_ids=None):
    errors = rng.normal(size=len(labels))
    if patient_ids is not None:
        patient_errors = rng.normal(size=patient_ids.max() + 1)[patient_ids]
        errors = SCORE_CORRELATION**0.5 * patient_errors + (1 - SCORE_CORRELATION) ** 0.5 * errors
    return errors + effect_size * labels


def simulate_clustered_labels(rng, has_case=LABELS):
    """Return the labels and patient ids of samples, given whether each patient has any case."""
    sample_counts = rng.geometric(1 - REPEAT_PROBABILITY, len(has_case)).clip(max=MAX_SAMPLE_COUNT)
    patient_ids = np.repeat(np.arange(len(has_case)), sample_counts)
    is_first_sample = np.diff(patient_ids, prepend=-1) > 0
    is_recurrence = rng.random(len(patient_ids)) < RECURRENCE_PROBABILITY
    return has_case[patient_ids] & (is_first_sample | is_recurrence), patient_ids


def _compute_expected_clustered_counts():
    """Return the expected numbers of cases and non-cases from `simulate_clustered_labels`."""
    samples_per_patient = sum(REPEAT_PROBABILITY**count for count in range(MAX_SAMPLE_COUNT))
    case_count = CASE_COUNT * (1 + RECURRENCE_PROBABILITY * (samples_per_patient - 1))
    return case_count, len(LABELS) * samples_per_patient - case_count


def _simulate_predictive_value_intervals(rng, groups_by_patient):
    """Return the intervals of PPV and NPV in a new clustered cohort.

    Predictive values depend on prevalence, so the number of patients with a case is random.
    """
    labels, patient_ids = simulate_clustered_labels(rng, rng.random(len(LABELS)) < LABELS.mean())
    is_predicted_case = _simulate_scores(rng, labels, EFFECT_SIZE, patient_ids) >= SCORE_THRESHOLD
    return {
        name: threshold_metrics.estimate_proportion(
            (labels == is_predicted_case)[is_trial],
            patient_ids[is_trial] if groups_by_patient else None,
        )[1:]
        for name, is_trial in (("ppv", is_predicted_case), ("npv", ~is_predicted_case))
    }


def simulate_interval_coverage(trial_count, *, is_clustered=False, resamples_patients=True):
    """Return how often the interval of each metric contains its true value.

    The key "false difference" has the rate at which two equally good models are not tied. With
    `is_clustered`, a patient has several samples, with correlated outcomes and scores. Without
    `resamples_patients`, the bootstrap wrongly treats those samples as independent.
    """
    counts = _compute_expected_clustered_counts() if is_clustered else (CASE_COUNT, NON_CASE_COUNT)
    true_metrics, hit_counts = _compute_true_metrics(*counts), Counter()
    if not is_clustered:
        # The numbers of cases and non-cases are fixed, which binomial intervals do not assume.
        del true_metrics["ppv"], true_metrics["npv"]
    for seed in range(trial_count):
        rng = np.random.default_rng(seed)
        labels, patient_ids = simulate_clustered_labels(rng) if is_clustered else (LABELS, None)
        plan = draw_bootstrap_plan(
            labels, seed, patient_ids=patient_ids if resamples_patients else None
        )
        scores = _simulate_scores(rng, labels, EFFECT_SIZE, patient_ids)
        first = evaluate_predictions(plan, scores)
        second = evaluate_predictions(plan, _simulate_scores(rng, labels, EFFECT_SIZE, patient_ids))
        estimates = threshold_metrics.compute_clinical_metrics(
            plan, expit(scores - SCORE_THRESHOLD), threshold=0.5
        ).threshold_metrics
        bounds = {name: estimate[1:] for name, estimate in estimates.items()}
        bounds |= {
            "auroc": compute_percentile_interval(first.auroc_resamples),
            "auprc": compute_percentile_interval(first.auprc_resamples),
        }
        if is_clustered:
            bounds |= _simulate_predictive_value_intervals(rng, resamples_patients)
        for name, true_value in true_metrics.items():
            hit_counts[name] += bounds[name][0] <= true_value <= bounds[name][1]
        resample_pair = first.auroc_resamples, second.auroc_resamples
        hit_counts["false difference"] += (
            max(compute_bayes_factor(*resample_pair), compute_bayes_factor(*resample_pair[::-1]))
            >= BAYES_FACTOR_TIE_THRESHOLD
        )
    return {name: int(count) / trial_count for name, count in hit_counts.items()}


def simulate_flag_rate(
    trial_count, *, case_counts, effect_sizes, non_case_counts=None, is_clustered=False
):
    """Return how often an attribute is flagged, given the size and effect of each of its groups.

    With `is_clustered`, the sizes count patients, and a patient has several samples.
    """
    sizes = [*case_counts, *(non_case_counts or 4 * np.array(case_counts))]
    patient_groups = np.repeat(np.tile(np.arange(len(case_counts)), 2), sizes)
    has_case = np.arange(len(patient_groups)) < sum(case_counts)
    flag_count = 0
    for seed in range(trial_count):
        rng = np.random.default_rng(seed)
        labels, patient_ids, group_indexes = has_case, None, patient_groups
        if is_clustered:
            labels, patient_ids = simulate_clustered_labels(rng, has_case)
            group_indexes = patient_groups[patient_ids]
        groups = {
            str(number): np.flatnonzero(group_indexes == number)
            for number in range(len(case_counts))
        }
        plan = draw_bootstrap_plan(labels, seed, patient_ids=patient_ids)
        scores = _simulate_scores(
            rng, labels, np.take(effect_sizes, group_indexes, mode="clip"), patient_ids
        )
        flag_count += subgroups.compare_subgroups(
            plan, scores, groups, overall_evaluation=evaluate_predictions(plan, scores)
        ).is_flagged
    return flag_count / trial_count


def simulate_study(effect_sizes, *, seed, labels=LABELS, patient_ids=None):
    """Return a study with one submission for each of `effect_sizes`."""
    rng = np.random.default_rng(seed)
    submissions = [
        StudySubmission(
            f"model {number}",
            expit(_simulate_scores(rng, labels, effect_size, patient_ids) - 2),
            number,
            "simulated",
        )
        for number, effect_size in enumerate(effect_sizes)
    ]
    return Study(
        "Simulated",
        "simulated data",
        GoldStandard(np.arange(len(labels)), labels, patient_ids),
        submissions,
        seed,
    )


def simulate_noise_ensembles(trial_count, *, model_count):
    """Return the mean AUROC of an ensemble of random models, and of the best of those models."""
    aurocs = []
    for seed in range(trial_count):
        study = simulate_study([0] * model_count, seed=seed)
        ensemble_auroc = ensemble.build_ensemble(study).evaluation.auroc
        best_auroc = max(evaluation.auroc for evaluation in study.evaluations)
        aurocs.append((ensemble_auroc, best_auroc))
    return np.mean(aurocs, axis=0)
