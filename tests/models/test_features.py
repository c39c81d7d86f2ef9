from dataclasses import dataclass

import numpy as np
import polars as pl
import pytest
from scipy import sparse

from housecall_models.conan.options import ConanOptions
from housecall_models.logistic.model import apply_smote
from housecall_models.neural.training import undersample_non_cases
from housecall_models.shared import omop
from housecall_models.shared.features import AgeEstimator, Vocabulary
from housecall_models.shared.options import Options, read_options
from housecall_models.shared.visits import Tokenizer

CONDITION_HEADER = "person_id,condition_concept_id,condition_start_date,visit_occurrence_id"


@pytest.fixture
def data_directory(tmp_path):
    """Write a partition. Person 7 has four visits with unordered ids, and person 9 has none."""
    tables = {
        "person": "person_id,year_of_birth,gender_concept_id 9,,8507 7,1950,8532 8,1990,8507",
        "goldstandard": "person_id,status 8,1.0 7,0.0 9,0.0",
        "condition_occurrence": f"{CONDITION_HEADER} 7,30,2012-01-01,1 7,10,2010-01-01,2"
        " 7,10,2010-01-03,2 7,20,2010-01-02, 7,40,2020-01-01,0"
        " 8,10,2010-01-01,3 404,10,2010-01-01,4",
        "drug_exposure": "person_id,drug_concept_id,drug_exposure_start_date 7,10.0,2010-01-02",
    }
    for name, rows in tables.items():
        (tmp_path / f"{name}.csv").write_text(rows.replace(" ", "\n"))
    return tmp_path


def get_first_patient_visits(data_directory, *, max_visit_count=10, **read_arguments):
    full_cohort = omop.read_cohort(data_directory, with_visits=True)
    tokenizer = Tokenizer.fit(full_cohort, min_patient_count=1, max_visit_count=max_visit_count)
    history = tokenizer.encode(
        omop.read_cohort(data_directory, with_visits=True, **read_arguments)
    ).take(np.array([0]))
    concepts = omop.decode_concept_id(tokenizer.vocabulary.codes).to_numpy()
    _, *visits = np.split(history.tokens, history.visit_starts[1:-1])
    return [concepts[tokens - tokenizer.size].tolist() for tokens in visits]


def test_counts_are_separate_per_table_and_sorted_by_person_id(data_directory):
    cohort, labels = omop.read_labelled_cohort(data_directory)
    _, counts = Vocabulary.fit_and_count(cohort, min_patient_count=1)
    assert counts.toarray().tolist() == [[2, 1, 1, 1, 1], [1, 0, 0, 0, 0], [0, 0, 0, 0, 0]]
    assert labels.tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("min_patient_count", "expected"), [(2, [[2], [1], [0]]), (3, [[], [], []])]
)
def test_vocabulary_threshold_counts_patients_and_not_records(
    data_directory, min_patient_count, expected
):
    cohort = omop.read_cohort(data_directory)
    vocabulary, counts = Vocabulary.fit_and_count(cohort, min_patient_count=min_patient_count)
    assert (
        counts.toarray().tolist() == vocabulary.count_codes(cohort).toarray().tolist() == expected
    )


def test_tables_are_read_by_column_name_from_any_directory(data_directory):
    directory = data_directory / "split [1]*"
    directory.mkdir()
    (data_directory / "person.csv").rename(directory / "person.csv")
    (directory / "measurement.csv").touch()
    reordered_csv = '\ufeffdrug_concept_id,note,person_id\r\n5,"a,\r\nb",8\r\n'
    (directory / "drug_exposure.csv").write_text(reordered_csv, newline="")
    _, counts = Vocabulary.fit_and_count(omop.read_cohort(directory), min_patient_count=1)
    assert counts.toarray().tolist() == [[0], [1], [0]]


@pytest.mark.parametrize("header", ["PERSON_ID,DRUG_CONCEPT_ID", "person_id;drug_concept_id"])
def test_table_with_unknown_header_is_rejected_and_not_read_as_empty(data_directory, header):
    (data_directory / "drug_exposure.csv").write_text(header)
    with pytest.raises(SystemExit, match=r"drug_exposure\.csv has no column person_id"):
        omop.read_cohort(data_directory)


def test_counts_are_correct_when_the_cell_index_exceeds_32_bits():
    patient_count = 50_000
    people = pl.DataFrame({"person_id": range(patient_count)}).with_row_index("row")
    records = people.select("row", code=patient_count - pl.col("person_id"))
    cohort = omop.Cohort(people, pl.concat([records, records.tail(1)]))
    _, counts = Vocabulary.fit_and_count(cohort, min_patient_count=1)
    assert counts.indices.tolist() == list(reversed(range(patient_count)))
    assert counts.data.tolist() == [1] * (patient_count - 1) + [2]


def test_visits_are_chronological_sets_and_records_without_a_visit_group_by_day(data_directory):
    assert get_first_patient_visits(data_directory) == [[10], [10, 20], [30], [40]]


def test_a_long_history_keeps_its_latest_visits(data_directory):
    assert get_first_patient_visits(data_directory, max_visit_count=2) == [[30], [40]]


@pytest.mark.parametrize(("share", "expected_visits"), [(0.5, [[10], [10, 20]]), (0.2, [[10]])])
def test_early_prediction_uses_only_the_first_visits_and_the_age_at_that_time(
    data_directory, share, expected_visits
):
    assert get_first_patient_visits(data_directory, visit_share=share) == expected_visits
    truncated_cohort = omop.read_cohort(data_directory, visit_share=share)
    assert AgeEstimator.fit(truncated_cohort).compute_sex_and_age(truncated_cohort)[
        "age"
    ].to_list() == [60, 20, None]


def test_smote_balances_the_classes_by_interpolating_between_cases():
    rows = np.array([[0.0, 2], [2, 0], *[[9, 9]] * 8])
    features, labels = apply_smote(
        sparse.csr_array(rows), np.arange(10) < 2, np.random.default_rng(0)
    )
    new_cases = features[10:].toarray()
    assert labels.sum() == (~labels).sum() == 8
    assert new_cases.sum(axis=1) == pytest.approx(2)
    assert len(np.unique(new_cases[:, 0])) == 6
    assert new_cases.min() > 0


@pytest.mark.parametrize(
    ("share", "expected_count"), [(0, 1000), (0.01, 1000), (0.1, 200), (0.5, 40)]
)
def test_undersampling_keeps_every_case(share, expected_count):
    labels = np.arange(1000) % 50 == 0
    mask = undersample_non_cases(labels, share)
    assert (mask.sum(), labels[mask].sum()) == (expected_count, 20)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch = 3", "no option is named epoch.*epochs"),
        ("gan = 'big'", "gan must be one of complementary, ordinary, none"),
        ("epochs = 1.5", "epochs must be a whole number"),
        ("visit_share = 50", "visit_share must be above 0 and at most 1"),
        ("heads = 5", "heads must be a factor of width"),
        ("seed = 4294967296", "seed must be under 4294967296"),
        ("learning_rate = inf", "learning_rate must be 0 or more"),
        ("gan = none", "options.toml: .*line 1"),
    ],
)
def test_invalid_option_error_names_the_option(tmp_path, text, message):
    (tmp_path / "options.toml").write_text(text)
    with pytest.raises(SystemExit, match=message):
        read_options(ConanOptions, tmp_path)


def test_a_participant_can_add_options_of_any_type(tmp_path):
    @dataclass(frozen=True)
    class CustomOptions(Options):
        kernel: str = "linear"
        verbose: bool = False

    (tmp_path / "options.toml").write_text('kernel = "rbf"\r\nverbose = true', "utf-8-sig")
    assert read_options(CustomOptions, tmp_path) == CustomOptions(kernel="rbf", verbose=True)
