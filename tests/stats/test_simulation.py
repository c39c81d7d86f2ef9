import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from housecall_core.errors import InputError
from housecall_core.schemas.reports import EnsembleMethod
from housecall_stats.analysis import ensemble
from housecall_stats.analysis.study import Study
from housecall_stats.analysis.subgroups import FAMILYWISE_ERROR_RATE, compare_subgroups
from housecall_stats.bootstrap.evaluation import draw_bootstrap_plan, evaluate_predictions
from tests.support import simulated_cohorts
from tests.support.simulated_cohorts import LABELS, simulate_study


def test_interval_coverage_is_95_percent_and_false_difference_rate_is_10_percent():
    rates = simulated_cohorts.simulate_interval_coverage(1500)
    assert 0.08 <= rates.pop("false difference") <= 0.12
    assert {name: rate for name, rate in rates.items() if not 0.93 <= rate <= 0.97} == {}


def test_subgroup_resamples_equal_scikit_learn():
    rng = np.random.default_rng(0)
    scores, sample_indexes = (
        rng.random(len(LABELS)).round(2),
        np.flatnonzero(rng.random(len(LABELS)) < 0.3),
    )
    plan = draw_bootstrap_plan(LABELS, 0)
    result = evaluate_predictions(plan, scores, sample_indexes=sample_indexes)
    for resample in (0, 500, 999):
        arguments = {"y_true": LABELS[sample_indexes], "y_score": scores[sample_indexes]}
        arguments["sample_weight"] = plan.resample_counts[sample_indexes, resample]
        assert result.auroc_resamples[resample] == pytest.approx(roc_auc_score(**arguments))
        assert result.auprc_resamples[resample] == pytest.approx(
            average_precision_score(**arguments)
        )


def test_resample_without_subgroup_cases_uses_the_point_estimate():
    result = evaluate_predictions(
        draw_bootstrap_plan(LABELS, 0), LABELS / 2, sample_indexes=np.arange(199, 230)
    )
    assert (result.auroc_resamples == 1).all()


def test_large_auroc_difference_is_nearly_always_flagged():
    # The AUROC is 0.65 in one group, and 0.85 in the others.
    rate = simulated_cohorts.simulate_flag_rate(
        100, case_counts=[100] * 4, effect_sizes=[0.55, 1.47]
    )
    assert rate >= 0.97


@pytest.mark.parametrize(
    ("case_counts", "effect_size"),
    [([200, 200], 1.2), ([60] * 5, 1.2), ([11, 11, 15, 200], 1.2), ([11, 200], 2.3)],
)
def test_false_flag_rate_is_within_the_familywise_error_rate(case_counts, effect_size):
    rate = simulated_cohorts.simulate_flag_rate(
        400, case_counts=case_counts, effect_sizes=[effect_size]
    )
    assert rate <= FAMILYWISE_ERROR_RATE


def test_false_flag_rate_holds_for_a_group_with_few_non_cases():
    rate = simulated_cohorts.simulate_flag_rate(
        300, case_counts=[200, 200], non_case_counts=[11, 2000], effect_sizes=[2.3]
    )
    assert rate <= FAMILYWISE_ERROR_RATE


@pytest.mark.parametrize(("group_count", "expected_pair_count"), [(8, 28), (9, 8)])
def test_many_groups_are_each_compared_with_the_largest(group_count, expected_pair_count):
    study = simulate_study([1], seed=0)
    group_indexes = np.minimum(np.arange(len(LABELS)) % 12, group_count - 1)
    groups = {str(number): np.flatnonzero(group_indexes == number) for number in range(group_count)}
    scores, evaluation = study.submissions[0].scores, study.evaluations[0]
    pairs = compare_subgroups(
        study.bootstrap_plan, scores, groups, overall_evaluation=evaluation
    ).pairs
    assert (len(pairs), sum(str(group_count - 1) in pair for pair in pairs)) == (
        expected_pair_count,
        group_count - 1,
    )


def test_ensemble_of_random_models_has_no_selection_bias():
    ensemble_auroc, best_auroc = simulated_cohorts.simulate_noise_ensembles(12, model_count=8)
    assert abs(ensemble_auroc - 0.5) < 0.02 < best_auroc - 0.5


def test_ensemble_combines_independent_models_and_excludes_random_ones():
    result = ensemble.build_ensemble(simulate_study([0, 1, 1, 0, 1], seed=0))
    aurocs_by_team_count = {
        config.team_count: evaluation.auroc
        for config, evaluation in result.evaluations_by_config.items()
        if config.method == "rank average"
    }
    assert max(aurocs_by_team_count, key=aurocs_by_team_count.get) == 3
    assert result.evaluations_by_config[5, EnsembleMethod.STACKING].auroc > aurocs_by_team_count[5]
    # The theoretical maximum for these models is 0.89.
    assert result.evaluation.auroc == pytest.approx(0.89, abs=0.025)
    assert result.bayes_factor >= 19


def test_ensemble_of_identical_models_equals_the_model():
    study = simulate_study([1], seed=0)
    study.submissions[0].scores[:] = study.submissions[0].scores.round(1)
    result = ensemble.build_ensemble(
        Study("", "", study.gold_standard, study.submissions * 3, seed=0)
    )
    assert {evaluation.auroc for evaluation in result.evaluations_by_config.values()} == {
        study.evaluations[0].auroc
    }
    assert (result.most_selected_config.team_count, result.bayes_factor) == (1, 1)


def test_ensemble_requires_two_submissions_and_enough_cases():
    with pytest.raises(InputError, match="two submissions"):
        ensemble.build_ensemble(simulate_study([1], seed=0))
    with pytest.raises(InputError, match="11 cases"):
        ensemble.build_ensemble(simulate_study([1, 1], seed=0, labels=LABELS[195:]))
