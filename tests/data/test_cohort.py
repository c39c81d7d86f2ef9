"""Cohort selection, labels and partition assignment."""

import pytest

from housecall_data.questions.loading import load_question
from housecall_data.splitting.service import split_export
from tests.support.omop_factories import (
    BLEED_CONCEPT_ID,
    COLD_CONCEPT_ID,
    CONDITION_TABLE,
    DRUG_CONCEPT_ID,
    DRUG_TABLE,
    INDEX_TOML,
    OUTCOME_TOML,
    SplitHarness,
    build_index_records,
    build_question,
    build_question_toml,
    build_record,
    get_date,
    read_labels,
    write_export,
)


def test_outcome_window_is_inclusive_and_must_end_by_the_as_of_date(tmp_path):
    bleeds = [
        build_record(CONDITION_TABLE, person_id, BLEED_CONCEPT_ID, offset)
        for person_id, offset in enumerate([0, 1, 90, 91], 1)
    ]
    late_records = [
        build_record(DRUG_TABLE, 5, DRUG_CONCEPT_ID, 11),
        build_record(CONDITION_TABLE, 5, BLEED_CONCEPT_ID, 12),
        build_record(DRUG_TABLE, 6, DRUG_CONCEPT_ID, 10),
    ]
    split = SplitHarness(
        tmp_path,
        [*build_index_records(1, 2, 3, 4), *bleeds, *late_records],
        build_question(),
        as_of=get_date(100),
    )
    assert split.labels == {1: 0, 2: 1, 3: 1, 4: 0, 6: 0}
    assert split.summary.exclusion_counts == {"outcome window not ended by 2020-09-09": 1}
    assert split.read_column(CONDITION_TABLE, "person_id") == ["1"]


def test_inferred_as_of_date_excludes_incomplete_windows(tmp_path):
    """Five people have their index on each of days 0 to 199, so 550 windows end by day 199."""
    records = [
        build_record(table, person_id + 1, concept_id, person_id // 5)
        for person_id in range(1000)
        for table, concept_id in ((DRUG_TABLE, DRUG_CONCEPT_ID), (CONDITION_TABLE, COLD_CONCEPT_ID))
    ]
    split = SplitHarness(tmp_path, records, build_question())
    assert (split.summary.as_of, len(split.labels)) == (get_date(199), 550)


@pytest.mark.parametrize(
    ("choice", "labels", "expected_row_count"),
    [("history", {1: 0, 2: 0}, 1), ("exclude", {2: 0}, 0), ("case", {1: 1, 2: 0}, 0)],
)
def test_already_present_controls_a_prior_outcome(tmp_path, choice, labels, expected_row_count):
    question = build_question(outcome=f'{OUTCOME_TOML}, already_present = "{choice}"')
    split = SplitHarness(
        tmp_path,
        [*build_index_records(1, 2), build_record(CONDITION_TABLE, 1, BLEED_CONCEPT_ID, -5)],
        question,
    )
    assert (split.labels, len(split.read_rows(CONDITION_TABLE))) == (labels, expected_row_count)


def test_criteria_ages_values_and_descendants_select_the_cohort(tmp_path):
    person_records = [
        ("person", {"person_id": person_id, "year_of_birth": 2010 if person_id == 5 else 1970})
        for person_id in range(1, 6)
    ]
    measurements = [
        build_record(
            "measurement", person_id, 7, -1, value_as_number=6.4 if person_id == 2 else 6.5
        )
        for person_id in range(1, 7)
    ]
    colds = [
        build_record(CONDITION_TABLE, 3, COLD_CONCEPT_ID + 1, -30),
        build_record(CONDITION_TABLE, 4, COLD_CONCEPT_ID, -31),
    ]
    ancestor_record = (
        "concept_ancestor",
        {"ancestor_concept_id": COLD_CONCEPT_ID, "descendant_concept_id": COLD_CONCEPT_ID + 1},
    )
    question = build_question(
        'require = [{ table = "measurement", value_at_least = 6.5 }]\n'
        f'exclude = [{{ table = "{CONDITION_TABLE}", concepts = [{COLD_CONCEPT_ID}], '
        "descendants = true, days = [-30, 0] }]",
        index=f"{INDEX_TOML}, min_age = 18",
    )
    split = SplitHarness(
        tmp_path,
        [
            *person_records,
            *build_index_records(*range(1, 7)),
            *measurements,
            *colds,
            ancestor_record,
        ],
        question,
    )
    assert set(split.labels) == {1, 4}
    assert list(split.summary.exclusion_counts.values()) == [1, 1, 1, 1]


def test_labels_come_from_a_file_in_the_export_or_beside_the_question(tmp_path):
    export = write_export(tmp_path / "a" / "export", build_index_records(1, 2, 3))
    (export / "review.csv").write_text("person_id,status\n1,1\n2,0\n")
    (tmp_path / "q.toml").write_text(build_question_toml(outcome='labels = "review.csv"'))
    question = load_question(str(tmp_path / "q.toml"))
    assert SplitHarness(tmp_path / "a", build_index_records(1, 2, 3), question).labels == {
        1: 1,
        2: 0,
    }
    (tmp_path / "review.csv").write_text("person_id,status\n2,1\n3,0\n")
    question = load_question(str(tmp_path / "q.toml"))
    assert SplitHarness(tmp_path / "b", build_index_records(1, 2, 3), question).labels == {
        2: 1,
        3: 0,
    }


def test_random_partition_depends_only_on_person_id_and_seed(tmp_path):
    def get_evaluation_ids(name, person_count, extra_toml=""):
        split = SplitHarness(
            tmp_path / name,
            build_index_records(*range(person_count)),
            build_question(extra_toml),
            as_of=get_date(90),
        )
        return set(read_labels(split.directory / "evaluation/goldstandard.csv"))

    small_cohort, large_cohort = get_evaluation_ids("few", 100), get_evaluation_ids("many", 1000)
    assert small_cohort == {person_id for person_id in large_cohort if person_id < 100}
    assert 250 < len(large_cohort) < 350
    assert get_evaluation_ids("seeded", 100, "split.seed = 1") != small_cohort


def test_person_who_dies_between_index_date_and_window_is_excluded(tmp_path):
    deaths = [build_record("death", 1, 0, 11), build_record("death", 2, 0, 50)]
    export = write_export(tmp_path / "export", [*build_index_records(*range(1, 9)), *deaths])
    question = build_question(outcome='table = "death", days = [30, 180]')
    summary = split_export(export, question, tmp_path / "split", as_of=get_date(180))
    assert summary.exclusion_counts == {"outcome already present": 1}
    assert summary.training.cases + summary.evaluation.cases == 1
