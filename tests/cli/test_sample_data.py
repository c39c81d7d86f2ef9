import pytest

from housecall_cli.sample_data import write_synthetic_split
from housecall_core.errors import InputError
from tests.support.synth_helpers import PARTITIONS, hash_files, read_both_partitions, read_table


@pytest.fixture(scope="module", params=[False, True], ids=["admission", "mortality"])
def use_mortality_contract(request):
    return request.param


@pytest.fixture(scope="module")
def split(tmp_path_factory, use_mortality_contract):
    output_directory = tmp_path_factory.mktemp("sample")
    write_synthetic_split(
        output_directory, patient_count=400, seed=1, use_mortality_contract=use_mortality_contract
    )
    return output_directory


def test_split_has_about_the_requested_size_and_enough_cases_in_each_partition(split):
    assert len(read_both_partitions(split, "person")) == pytest.approx(400, rel=0.1)
    assert len(read_table(split / "evaluation", "person")) == pytest.approx(120, rel=0.25)
    for partition in PARTITIONS:
        assert read_table(split / partition, "goldstandard")["status"].sum() >= 20


@pytest.mark.parametrize("name", PARTITIONS)
def test_partition_has_the_concepts_that_published_submissions_require(split, name):
    partition = split / name
    people, measurements = read_table(partition, "person"), read_table(partition, "measurement")
    assert set(people["race_concept_id"]) == {8515, 8516, 8527, 8552, 8557, 8657}
    assert set(people["gender_concept_id"]) == {8507, 8532}
    for table in ("goldstandard", "visit_occurrence"):
        assert set(read_table(partition, table)["person_id"]) == set(people["person_id"])
    with_values = set(measurements.drop_nulls("value_as_number")["measurement_concept_id"])
    assert with_values >= {3020891, 3027018, 3012888, 3004249, 3023314, 3013650, 3004327, 3016502}
    conditions = set(read_table(partition, "condition_occurrence")["condition_concept_id"])
    assert conditions >= {254761, 437663, 378253, 259153}
    assert read_table(partition, "data_dictionary").columns == [
        "concept_id",
        "concept_name",
        "table",
    ]


def test_cases_are_the_deceased_for_mortality_and_the_cohort_tested_positive_for_admission(
    split, use_mortality_contract
):
    training = split / "training"
    gold_standard = read_table(training, "goldstandard")
    assert not (split / "evaluation" / "death.csv").exists()
    if use_mortality_contract:
        assert set(read_table(training, "death")["person_id"]) == set(
            gold_standard.filter(status=1)["person_id"]
        )
    else:
        tests = read_table(training, "measurement").filter(measurement_concept_id=706163)
        positive = tests.filter(tests["value_as_concept_id"].is_in([45877985, 45884084]))
        assert set(positive["person_id"]) == set(gold_standard["person_id"])


def test_the_same_arguments_give_the_same_bytes(split, use_mortality_contract, tmp_path):
    write_synthetic_split(
        tmp_path, patient_count=400, seed=1, use_mortality_contract=use_mortality_contract
    )
    assert hash_files(tmp_path) == hash_files(split)


@pytest.mark.parametrize(
    ("patient_count", "seed", "message"), [(299, 0, "least 300"), (400, -1, "seed")]
)
def test_invalid_option_is_reported_and_nothing_is_written(tmp_path, patient_count, seed, message):
    with pytest.raises(InputError, match=message):
        write_synthetic_split(tmp_path / "out", patient_count=patient_count, seed=seed)
    assert not list(tmp_path.iterdir())
