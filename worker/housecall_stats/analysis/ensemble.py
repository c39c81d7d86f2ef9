"""Build a cross-validated ensemble of the best submissions.

No label of a patient influences a prediction for that patient. All samples of a patient are in one
fold. To predict a fold, only the other folds' labels are used to choose the submissions, their
number, their weights and the method of combining them.

A configuration (`EnsembleConfig`) is a number of submissions and a method of combining them.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from housecall_core.disclosure import MIN_CELL_COUNT
from housecall_core.errors import InputError
from housecall_core.gold_standard import GoldStandard
from housecall_core.ranking import compute_bayes_factor, to_millionths
from housecall_core.schemas.reports import EnsembleMethod
from housecall_stats.analysis.study import Study
from housecall_stats.bootstrap.evaluation import BootstrapScores, evaluate_predictions
from housecall_stats.patients import count_patients_by_label

FOLD_COUNT = 5
# This many samples are enough to fit a few weights. The cap changes the ratio of cases to
# non-cases, and therefore shifts the logistic model's intercept. That shift is harmless, because
# the intercept does not affect the order of predictions.
_MAX_FIT_SAMPLES_PER_CLASS = 10_000

FloatArray = NDArray[np.float64]


class EnsembleConfig(NamedTuple):
    team_count: int
    method: EnsembleMethod


@dataclass(frozen=True)
class EnsembleResult:
    evaluations_by_config: dict[EnsembleConfig, BootstrapScores]
    # The configuration that the most folds selected.
    most_selected_config: EnsembleConfig
    # The scores when each fold is predicted with the configuration selected for that fold.
    evaluation: BootstrapScores
    # The index of the submission with the best AUROC.
    best_submission_index: int
    # The Bayes factor in favour of the ensemble, against the submission at `best_submission_index`.
    bayes_factor: float


def get_ensemble_blocked_reason(study: Study) -> str | None:
    """Return the reason why `study` cannot have an ensemble, or None if it can."""
    gold_standard = study.gold_standard
    if len(study.submissions) < 2:
        return "An ensemble needs at least two submissions."
    if (
        min(count_patients_by_label(gold_standard.labels, gold_standard.patient_ids))
        < MIN_CELL_COUNT
    ):
        return (
            f"An ensemble needs at least {MIN_CELL_COUNT} cases and {MIN_CELL_COUNT} non-cases, "
            "counted in patients."
        )
    return None


def build_ensemble(
    study: Study, *, advance_progress: Callable[[float], None] = lambda _: None
) -> EnsembleResult:
    """Build and score the ensemble. Raise InputError if the study is too small for one.

    `advance_progress` is called with fractions of the work, which add up to 1.
    """
    if reason := get_ensemble_blocked_reason(study):
        raise InputError(reason)
    max_team_count = min(study.analysis.ensemble_teams, len(study.submissions))
    configs = [
        EnsembleConfig(team_count, method)
        for team_count in range(1, max_team_count + 1)
        for method in EnsembleMethod
    ]
    validator = _CrossValidator(study, configs)
    # Nested cross-validation. Each pair of folds (A, B) is held out once. The weights fitted
    # without that pair are validated on A to select the configuration that predicts B, and on B to
    # select the configuration that predicts A.
    validation_aurocs = np.zeros((FOLD_COUNT, len(validator.configs)))
    out_of_fold_scores = np.empty((len(validator.configs), len(study.gold_standard.labels)))
    # The matrices have so few columns that BLAS threads would only add synchronization overhead.
    with threadpool_limits(1):
        for pair in combinations(range(FOLD_COUNT), 2):
            weights = validator.fit(held_out_folds=pair)
            for test_fold, validation_fold in (pair, pair[::-1]):
                sample_indexes = np.flatnonzero(validator.fold_indexes == validation_fold)
                validation_aurocs[test_fold] += _compute_aurocs(
                    validator.combine_scores(weights, sample_indexes),
                    validator.labels[sample_indexes],
                )
            advance_progress(0.05)
        for fold in range(FOLD_COUNT):
            # Each fold has its own weights, so the folds' scores have different scales. To make
            # them comparable, score all samples with this fold's weights, and replace the score of
            # each sample in the fold by its rank among all those scores.
            sample_indexes = np.flatnonzero(validator.fold_indexes == fold)
            combined_scores = validator.combine_scores(
                validator.fit(held_out_folds=(fold,)), slice(None)
            )
            out_of_fold_scores[:, sample_indexes] = [
                compute_midranks(scores[sample_indexes], reference=scores)
                for scores in combined_scores
            ]
            advance_progress(0.1)
    # On a tie, argmax selects the first configuration, which has the fewest teams.
    config_index_by_fold = validation_aurocs.argmax(axis=1)
    selected_scores = out_of_fold_scores[
        config_index_by_fold[validator.fold_indexes], np.arange(len(validator.fold_indexes))
    ]
    evaluation = evaluate_predictions(
        study.bootstrap_plan, selected_scores, auprc_method=study.auprc_method
    )
    best_result = max(
        study.ranking_results,
        key=lambda result: to_millionths(study.evaluations[result.input_index].auroc).item(),
    )
    return EnsembleResult(
        evaluations_by_config={
            config: evaluate_predictions(
                study.bootstrap_plan, scores, auprc_method=study.auprc_method
            )
            for config, scores in zip(validator.configs, out_of_fold_scores, strict=True)
        },
        most_selected_config=validator.configs[
            Counter(sorted(config_index_by_fold.tolist())).most_common(1)[0][0]
        ],
        evaluation=evaluation,
        best_submission_index=best_result.input_index,
        bayes_factor=compute_bayes_factor(
            to_millionths(evaluation.auroc_resamples),
            to_millionths(study.evaluations[best_result.input_index].auroc_resamples),
        ),
    )


def fit_ensemble_weights(study: Study, config: EnsembleConfig) -> FloatArray:
    """Return the weight of each of the study's submissions, fitted with no fold held out."""
    weights: FloatArray = _CrossValidator(study, [config]).fit(held_out_folds=())[0]
    return weights


def assign_folds(
    gold_standard: GoldStandard, seed: int
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the sample indexes in a random order of patients, and the fold of each sample.

    The folds are stratified by whether a patient has any case.
    """
    labels = gold_standard.labels
    patient_indexes = np.arange(len(labels))
    if gold_standard.patient_ids is not None:
        patient_indexes = np.unique_inverse(gold_standard.patient_ids).inverse_indices
    shuffled_patients = np.random.default_rng(seed).permutation(patient_indexes.max() + 1)
    has_case = np.isin(shuffled_patients, patient_indexes[labels])
    has_non_case = np.isin(shuffled_patients, patient_indexes[~labels])
    # Patients with both labels are assigned consecutively, so that every fold has a non-case even
    # if few patients have only non-cases.
    strata = (
        np.r_[shuffled_patients[~has_non_case], shuffled_patients[has_case & has_non_case]],
        shuffled_patients[~has_case],
    )
    fold_by_patient = np.empty(len(shuffled_patients), np.intp)
    for stratum in strata:
        fold_by_patient[stratum] = np.arange(len(stratum)) % FOLD_COUNT
    shuffled_indexes = np.argsort(np.argsort(shuffled_patients)[patient_indexes], kind="stable")
    return shuffled_indexes, fold_by_patient[patient_indexes]


class _CrossValidator:
    """Fits and applies every ensemble configuration."""

    def __init__(self, study: Study, configs: list[EnsembleConfig]) -> None:
        self.labels = study.gold_standard.labels
        self._ranks = np.array(
            [
                compute_midranks(submission.scores, reference=submission.scores)
                for submission in study.submissions
            ]
        )
        # Normal scores are ranks mapped to quantiles of the normal distribution. They spread out
        # the extreme ranks, so they suit a logistic model better than the ranks do.
        self._normal_scores = ndtri(self._ranks / (len(self.labels) + 1))
        self.configs = configs
        shuffled_indexes, self.fold_indexes = assign_folds(study.gold_standard, study.seed)
        self._indexes_by_class = (
            shuffled_indexes[self.labels[shuffled_indexes]],
            shuffled_indexes[~self.labels[shuffled_indexes]],
        )

    def fit(self, *, held_out_folds: tuple[int, ...]) -> FloatArray:
        """Return weights with one row for each configuration and one column for each submission."""
        training_indexes_by_class = [
            class_indexes[~np.isin(self.fold_indexes[class_indexes], held_out_folds)]
            for class_indexes in self._indexes_by_class
        ]
        sample_indexes = np.concatenate(
            [
                class_indexes[:_MAX_FIT_SAMPLES_PER_CLASS]
                for class_indexes in training_indexes_by_class
            ]
        )
        labels = self.labels[sample_indexes]
        best_first = np.argsort(
            -_compute_aurocs(self._ranks[:, sample_indexes], labels), kind="stable"
        )
        features = self._normal_scores[:, sample_indexes]
        weights = np.zeros((len(self.configs), len(self._ranks)))
        for config_weights, (team_count, method) in zip(weights, self.configs, strict=True):
            config_weights[best_first[:team_count]] = 1
            if method is EnsembleMethod.STACKING and team_count > 1:
                model = LogisticRegression(solver="newton-cholesky")
                config_weights[best_first[:team_count]] = model.fit(
                    features[best_first[:team_count]].T, labels
                ).coef_[0]
        return weights

    def combine_scores(
        self, weights: FloatArray, sample_indexes: NDArray[np.intp] | slice
    ) -> FloatArray:
        """Return ensemble scores with one row for each configuration and one column per sample."""
        inputs_by_method = {
            EnsembleMethod.RANK_AVERAGE: self._ranks,
            EnsembleMethod.STACKING: self._normal_scores,
        }
        selected_inputs = {
            method: np.ascontiguousarray(values[:, sample_indexes])
            for method, values in inputs_by_method.items()
        }
        combined_scores = np.zeros(
            (len(weights), selected_inputs[EnsembleMethod.STACKING].shape[1])
        )
        # This loop replaces a matrix product. A matrix product could round differently for each
        # sample, and would then give unequal scores to samples with equal inputs.
        for config_index, submission_index in np.argwhere(weights):
            combined_scores[config_index] += (
                weights[config_index, submission_index]
                * selected_inputs[self.configs[config_index].method][submission_index]
            )
        return combined_scores


def compute_midranks(values: FloatArray, *, reference: FloatArray) -> FloatArray:
    """Return the rank of each of `values` within `reference`, with ties averaged.

    A value's rank is the number of lower values in `reference`, plus half the number of equal
    values in `reference`, plus 0.5.
    """
    order, sorted_reference = np.argsort(values), np.sort(reference)
    # Searching for the values in sorted order avoids cache misses.
    sorted_values = values[order]
    ranks = np.empty(len(values))
    ranks[order] = (
        sorted_reference.searchsorted(sorted_values)
        + sorted_reference.searchsorted(sorted_values, "right")
        + 1
    ) / 2
    return ranks


def _compute_aurocs(scores: FloatArray, labels: NDArray[np.bool_]) -> FloatArray:
    """Return the AUROC of each row of `scores`."""
    case_scores, non_case_scores = scores[:, labels], scores[:, ~labels]
    mean_ranks = [
        compute_midranks(case_row, reference=non_case_row).mean()
        for case_row, non_case_row in zip(case_scores, non_case_scores, strict=True)
    ]
    aurocs: FloatArray = (np.array(mean_ranks) - 0.5) / non_case_scores.shape[1]
    return aurocs
