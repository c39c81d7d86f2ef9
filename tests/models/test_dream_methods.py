"""Tests of the individual steps that each DREAM method's paper specifies."""

from datetime import date

import numpy as np
import pytest
from scipy import sparse

from housecall_models.boosted_search import model as boosted_search
from housecall_models.boosted_search.model import Candidate
from housecall_models.extra_trees.expansion import Expansion
from housecall_models.extra_trees.model import oversample_cases
from housecall_models.home_sweet_home import blocks
from housecall_models.home_sweet_home.model import (
    HomeSweetHomeOptions,
    get_recency_cutoff,
    select_prefix_length,
)
from housecall_models.shared.features import AgeEstimator
from housecall_models.tabular.partition import encode_concepts, read_evaluation_partition
from housecall_models.uwisc import model as uwisc
from tests.support.cohort_factories import DAY_0, CohortBuilder
from tests.support.model_runner import requires_catboost


def write_partition(cohort, directory, visit_share=1.0):
    return read_evaluation_partition(cohort.write(directory), visit_share)


def build_measurement_cohort(*people):
    """Build a cohort from each patient's (day, value) pairs for concept 5."""
    cohort = CohortBuilder([False] * len(people))
    for person, readings in enumerate(people):
        for day, value in readings:
            cohort.add_record(person, "measurement", 5, day, value_as_number=value)
    return cohort


def test_concepts_are_ranked_by_recent_case_count(tmp_path):
    cohort = CohortBuilder([True, True, False, False])
    for concept, day, people in ((1, 5, [0, 0, 0, 2, 3]), (2, 5, [0, 1]), (3, 0, [0, 1])):
        for person in people:
            cohort.add_record(person, "procedure_occurrence", concept, day)
    records = blocks.read_recent_records(
        write_partition(cohort, tmp_path), "procedure_occurrence", DAY_0
    )
    ranked = blocks.rank_codes(
        records, np.array(cohort.labels), max_code_count=100, min_patient_count=1
    )
    assert ranked.equals(encode_concepts("procedure_occurrence", (2, 1)))


def test_drugs_count_by_quantity_until_their_end_date_and_observations_never_expire(tmp_path):
    cohort = CohortBuilder([False])
    for quantity, end in ((30, None), (7, "2020-01-02"), (100, "2020-01-01")):
        cohort.add_record(
            0, "drug_exposure", 5, -900, quantity=quantity, drug_exposure_end_date=end
        )
    cohort.add_record(0, "observation", 5, -900)
    partition = write_partition(cohort, tmp_path)
    for table, expected_total in (("drug_exposure", 37), ("observation", 1)):
        [counts] = blocks.CountBlock(table, encode_concepts(table, (5,)), DAY_0).encode(partition)
        assert counts[0, 0] == expected_total


def test_value_summaries_prefer_recent_values_and_fill_missing_values_with_zero(tmp_path):
    partition = write_partition(
        build_measurement_cohort([(-9, 100), (3, 2), (4, None), (5, 7)], [(-9, 4), (-8, 6)]),
        tmp_path,
    )
    summaries = blocks.ValueBlock.fit(
        partition, encode_concepts("measurement", (5,)), DAY_0
    ).encode(partition)
    assert blocks.stack_first_columns(summaries, 1).toarray().tolist() == [[0, 7, 3], [4, 6, 5]]


def test_blood_groups_are_ordinal_encoded(tmp_path):
    cohort = CohortBuilder([False] * 3)
    for person, group in enumerate((30, 10, 20)):
        cohort.add_record(person, "measurement", 3003694, value_as_concept_id=group)
    partition = write_partition(cohort, tmp_path)
    *_, means = blocks.ValueBlock.fit(
        partition, encode_concepts("measurement", (3003694,)), DAY_0
    ).encode(partition)
    assert means.toarray().ravel().tolist() == [2, 0, 1]


def test_recency_cutoff_is_inferred_unless_since_year_is_set(tmp_path):
    partition = write_partition(
        build_measurement_cohort(*([(day, 1)] for day in (-9000, -300, -200, -100, 5))), tmp_path
    )
    assert get_recency_cutoff(partition, HomeSweetHomeOptions()) == date(2019, 1, 1)
    assert get_recency_cutoff(partition, HomeSweetHomeOptions(since_year=2020)) == date(2020, 1, 1)


@pytest.mark.parametrize(("every_prefix", "expected_length"), [(True, 3), (False, 4)])
def test_shortest_prefix_that_contains_the_signal_is_selected(every_prefix, expected_length):
    counts = np.random.default_rng(0).integers(2, size=(300, 6))
    options = HomeSweetHomeOptions(every_prefix=every_prefix)
    length = select_prefix_length([sparse.csr_array(counts)], counts[:, 2] == 1, options)
    assert length == expected_length


@pytest.mark.parametrize("family", ["AdaBoost", pytest.param("CatBoost", marks=requires_catboost)])
def test_staged_scores_equal_the_scores_of_a_smaller_ensemble(family):
    rng = np.random.default_rng(0)
    flags = rng.integers(2, size=(200, 5))
    labels = flags.sum(axis=1) + rng.normal(size=200) > 3
    features = sparse.csr_matrix(flags, dtype=np.float32)
    large = Candidate(family, depth=2, learning_rate=0.1, tree_count=50)
    staged = dict(large.compute_staged_scores(large.fit(features, labels, 0), features))
    small = large._replace(tree_count=25)
    [(_, small_scores)] = small.compute_staged_scores(small.fit(features, labels, 0), features)
    assert list(staged) == [small, large]
    assert staged[small] == pytest.approx(small_scores)


def test_boosted_search_reports_that_catboost_is_not_installed(tmp_path, monkeypatch):
    monkeypatch.setattr(boosted_search, "CatBoostClassifier", None)
    with pytest.raises(
        SystemExit, match=r"requires CatBoost, which is not installed.*Python 3\.14"
    ):
        boosted_search.train(tmp_path, boosted_search.SearchOptions())


def test_oversampling_50_cases_in_1000_to_40_percent_gives_633_cases():
    labels = np.arange(1000) < 50
    assert np.bincount(labels[oversample_cases(labels, 0.4, seed=0)]).tolist() == [950, 633]
    assert len(oversample_cases(~labels, 0.4, seed=0)) == 1000


def test_a_concept_expands_into_29_columns_with_the_newest_step_last(tmp_path):
    partition = write_partition(
        build_measurement_cohort([(10, 6), (0, 2)], [(day, day) for day in range(9)] * 2, []),
        tmp_path,
    )
    expansion = Expansion.fit(partition, "measurement", encode_concepts("measurement", (5,)))
    deviation = np.std([6, 2, *range(9), *range(9)])
    short_history, long_history, empty_history = expansion.encode(partition).toarray()
    steps = [0] * 10 + [2, 6] + [0] * 10 + [-2 / deviation, 2 / deviation]
    assert short_history == pytest.approx([*steps, 1, 2, 2 / 12, 2, 10])
    assert long_history[:12].tolist() == [3, 3, 4, 4, 5, 5, 6, 6, 7, 7, 8, 8]
    assert not empty_history.any()


def test_uwisc_distinguishes_negative_from_missing_results_and_dates_conditions(tmp_path):
    cohort = CohortBuilder([False] * 3)
    for person, day, result in ((0, 1, 45878583), (0, 9, 45884084), (1, 9, 45878583)):
        cohort.add_record(person, "measurement", 5, day, value_as_concept_id=result)
    cohort.add_record(0, "condition_occurrence", 5, 2)
    codes = {table: encode_concepts(table, (5,)) for table in uwisc.FEATURE_COLUMN_BY_TABLE}
    features = uwisc.encode_features(write_partition(cohort, tmp_path), AgeEstimator(2020), codes)
    np.testing.assert_equal(features[:, 2:], [[7, 1], [np.nan, 0], [np.nan, np.nan]])


def test_early_prediction_sees_no_later_value(tmp_path):
    partition = write_partition(
        build_measurement_cohort([(day, day) for day in range(4)]), tmp_path, visit_share=0.5
    )
    records = partition.read_values("measurement", encode_concepts("measurement", (5,)))
    assert list(records["value"]) == [0, 1]
