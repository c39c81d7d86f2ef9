"""Statistics on cohorts in which a patient has several samples."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from housecall_core.gold_standard import GoldStandard
from housecall_core.ranking import RESAMPLE_COUNT
from housecall_stats.analysis import ensemble
from housecall_stats.analysis.grouping import NOT_RECORDED, Grouping
from housecall_stats.analysis.subgroups import FAMILYWISE_ERROR_RATE
from housecall_stats.analysis.suppression import (
    Disclosure,
    decide_disclosure,
    merge_small_missing_group,
)
from housecall_stats.analysis.threshold_metrics import (
    compute_agresti_coull_interval,
    compute_clinical_metrics,
)
from housecall_stats.bootstrap.evaluation import draw_bootstrap_plan, evaluate_predictions
from tests.support import simulated_cohorts
from tests.support.simulated_cohorts import LABELS, simulate_clustered_labels, simulate_study


@pytest.fixture(scope="module")
def shuffled_samples():
    """Return labels and patient ids in a random order. Patient i has a case if `LABELS[i]`."""
    rng = np.random.default_rng(0)
    labels, patient_ids = simulate_clustered_labels(rng)
    order = rng.permutation(len(labels))
    return labels[order], patient_ids[order]


def test_each_sample_has_the_counts_of_its_patient_in_a_plan_of_patients(shuffled_samples):
    labels, patient_ids = shuffled_samples
    plan = draw_bootstrap_plan(labels, seed=7, patient_ids=10**15 + 3 * patient_ids)
    expected = draw_bootstrap_plan(LABELS, seed=7).resample_counts[patient_ids]
    assert np.array_equal(plan.resample_counts, expected)


def test_one_sample_for_each_patient_gives_the_plan_without_patient_ids():
    plan = draw_bootstrap_plan(LABELS, seed=7, patient_ids=np.arange(len(LABELS)) * 2)
    assert np.array_equal(plan.resample_counts, draw_bootstrap_plan(LABELS, 7).resample_counts)
    assert plan.patient_ids is None


def test_patient_ids_of_another_length_are_rejected():
    with pytest.raises(ValueError, match="one id for each label"):
        draw_bootstrap_plan(LABELS, seed=0, patient_ids=np.arange(3))


def test_resample_metrics_equal_scikit_learn_on_the_drawn_patients_samples(shuffled_samples):
    labels, patient_ids = shuffled_samples
    scores = np.random.default_rng(1).random(len(labels)).round(2)
    result = evaluate_predictions(draw_bootstrap_plan(labels, 7, patient_ids=patient_ids), scores)
    assert result.auroc == pytest.approx(roc_auc_score(labels, scores), abs=1e-12)
    patient_counts = draw_bootstrap_plan(LABELS, seed=7).resample_counts
    for resample in (0, RESAMPLE_COUNT - 1):
        rows = np.repeat(np.arange(len(labels)), patient_counts[patient_ids, resample])
        assert (result.auroc_resamples[resample], result.auprc_resamples[resample]) == (
            pytest.approx(roc_auc_score(labels[rows], scores[rows]), abs=1e-12),
            pytest.approx(average_precision_score(labels[rows], scores[rows]), abs=1e-12),
        )


def test_cohort_in_which_every_patient_has_a_case_has_finite_resamples():
    labels = np.array([True, False, True])
    plan = draw_bootstrap_plan(labels, seed=0, patient_ids=np.array([1, 1, 2]))
    result = evaluate_predictions(plan, np.array([0.9, 0.5, 0.1]))
    assert set(result.auroc_resamples) == {0.5, 1}


def test_interval_coverage_is_95_percent_with_correlated_outcomes():
    rates = simulated_cohorts.simulate_interval_coverage(1000, is_clustered=True)
    assert 0.08 <= rates.pop("false difference") <= 0.13
    assert {name: rate for name, rate in rates.items() if not 0.93 <= rate <= 0.97} == {}


def test_resampling_samples_would_not_cover_95_percent():
    rates = simulated_cohorts.simulate_interval_coverage(
        150, is_clustered=True, resamples_patients=False
    )
    assert max(rates["auroc"], rates["sensitivity"]) < 0.9


def test_false_flag_rate_holds_with_correlated_outcomes():
    rate = simulated_cohorts.simulate_flag_rate(
        150, case_counts=[11, 60, 60], effect_sizes=[1.2], is_clustered=True
    )
    assert rate <= FAMILYWISE_ERROR_RATE


def test_perfect_sensitivity_has_the_interval_of_its_number_of_patients():
    labels = np.repeat(np.arange(60) < 20, 5)
    plan = draw_bootstrap_plan(labels, seed=0, patient_ids=np.repeat(np.arange(60), 5))
    metrics = compute_clinical_metrics(plan, labels * 1.0, threshold=0.5)
    assert metrics.threshold_metrics["sensitivity"] == compute_agresti_coull_interval(20, 20)
    assert (metrics.confusion_matrix, metrics.patient_counts) == ((200, 0, 0, 100), (40, 0, 0, 20))


@pytest.mark.parametrize("name", ["sensitivity", "specificity", "ppv", "npv"])
def test_duplicated_samples_do_not_narrow_the_interval_of_a_proportion(name):
    scores = np.random.default_rng(0).random(len(LABELS)) * 0.7 + 0.3 * LABELS

    def estimate_metric(copy_count):
        patient_ids = np.repeat(np.arange(len(LABELS)), copy_count)
        plan = draw_bootstrap_plan(LABELS[patient_ids], seed=0, patient_ids=patient_ids)
        metrics = compute_clinical_metrics(plan, scores[patient_ids], threshold=0.5)
        return metrics.threshold_metrics[name]

    assert estimate_metric(5) == pytest.approx(estimate_metric(1))


def test_ensemble_folds_keep_each_patient_whole_and_are_stratified(shuffled_samples):
    labels, patient_ids = shuffled_samples
    _, folds = ensemble.assign_folds(GoldStandard(patient_ids, labels, patient_ids), seed=0)
    patients, patient_folds = np.unique(np.stack([patient_ids, folds]), axis=1)
    assert len(patients) == len(LABELS)
    assert np.bincount(patient_folds[LABELS]).tolist() == [40] * 5
    assert np.bincount(patient_folds[~LABELS]).tolist() == [200] * 5


@pytest.mark.parametrize("seed", range(5))
def test_every_ensemble_fold_has_a_non_case_if_every_patient_has_a_case(seed):
    patient_ids, labels = np.r_[:200, :11], np.arange(211) < 200
    _, folds = ensemble.assign_folds(GoldStandard(patient_ids, labels, patient_ids), seed)
    assert set(folds[~labels]) == set(range(ensemble.FOLD_COUNT))


def test_ensemble_needs_11_patients_with_a_case():
    def get_blocked_reason(case_patient_count):
        patient_ids = np.repeat(np.arange(50), 3)
        labels = patient_ids < case_patient_count
        study = simulate_study([1, 1], seed=0, labels=labels, patient_ids=patient_ids)
        return ensemble.get_ensemble_blocked_reason(study)

    assert "11 cases" in get_blocked_reason(10)
    assert get_blocked_reason(11) is None


def test_ensemble_beats_its_members_on_a_clustered_cohort(shuffled_samples):
    labels, patient_ids = shuffled_samples
    study = simulate_study([1, 1, 0], seed=0, labels=labels, patient_ids=patient_ids)
    assert ensemble.build_ensemble(study).bayes_factor >= 19
    weights = ensemble.fit_ensemble_weights(study, ensemble.EnsembleConfig(2, "rank average"))
    assert weights.tolist() == [1, 1, 0]


def build_cohort(case_ids_by_group):
    """Return labels, patient ids and a grouping. Each group also gets 50 non-case patients."""
    labels, patient_ids, groups = [], [], {}
    for number, (name, case_ids) in enumerate(case_ids_by_group.items(), start=1):
        groups[name] = np.arange(len(labels), len(labels) + len(case_ids) + 50)
        labels += [True] * len(case_ids) + [False] * 50
        patient_ids += [*case_ids, *range(1000 * number, 1000 * number + 50)]
    return np.array(labels), np.array(patient_ids), Grouping("a", groups)


def get_suppressed_names(case_ids_by_group):
    labels, patient_ids, grouping = build_cohort(case_ids_by_group)
    disclosure = decide_disclosure(labels, [grouping], patient_ids=patient_ids)
    return {name for name, cell in disclosure.groups["a"].items() if not cell.shown}


def test_group_with_many_cases_from_ten_patients_is_suppressed():
    other_groups = {"b": range(100, 160), "c": range(200, 300)}
    assert get_suppressed_names({"a": [*range(10)] * 4} | other_groups) == {"a", "b"}
    assert get_suppressed_names({"a": [*range(11)] * 4} | other_groups) == set()


def test_suppressed_groups_that_share_their_patients_need_a_further_suppression():
    other_groups = {"c": range(100, 160), "d": range(200, 300)}
    assert get_suppressed_names({"a": range(6), "b": range(6, 12)} | other_groups) == {"a", "b"}
    assert get_suppressed_names({"a": range(6), "b": range(6)} | other_groups) == {"a", "b", "c"}


def test_report_that_adds_many_samples_of_few_patients_is_suppressed():
    def decide(new_patient_count, previous_disclosures):
        new_ids = np.repeat(np.arange(100, 100 + new_patient_count), 10)
        patient_ids = np.r_[:100, new_ids]
        labels = np.arange(len(patient_ids)) % 2 == 0
        return decide_disclosure(labels, [], previous_disclosures, patient_ids=patient_ids)

    first = decide(0, [])
    assert [decide(count, [first]).everyone.shown for count in (0, 10, 11)] == [True, False, True]


def test_disclosure_that_was_stored_without_patient_counts_equals_a_new_one():
    stored = '{"everyone": {"cases": 200, "non_cases": 1000, "shown": true}, "groups": {}}'
    assert Disclosure.model_validate_json(stored) == decide_disclosure(LABELS, [])


def test_not_recorded_group_with_many_samples_of_few_patients_is_merged():
    patient_ids = np.r_[:100, [200, 201] * 15]
    grouping = Grouping("a", {"b": np.arange(100), NOT_RECORDED: np.arange(100, 130)})
    merged = merge_small_missing_group(grouping, np.arange(130) % 2 == 0, patient_ids=patient_ids)
    assert {name: len(indexes) for name, indexes in merged.groups.items()} == {"b": 130}
