import json
from html.parser import HTMLParser

import polars as pl
import pytest
from scipy.stats import ks_2samp, spearmanr

from housecall_cli.sample_data import write_synthetic_split
from housecall_core.errors import InputError
from housecall_core.omop import CONCEPT_COLUMN_BY_TABLE
from housecall_core.profile import PROFILED_TABLES
from housecall_synth.twin import generator as twin_generator
from housecall_synth.twin.generator import write_twin
from housecall_synth.twin.profile_loader import MAX_PROFILE_BYTES, read_profile
from housecall_synth.writer import FileFormat
from tests.support.synth_helpers import (
    PARTITIONS,
    assert_dates_within_lifetime,
    assert_keys_resolve,
    assert_required_fields_are_filled,
    build_baseline_features,
    compute_logistic_auroc,
    compute_profile,
    hash_files,
    read_table,
    run_housecall,
)


@pytest.fixture(scope="module")
def source_and_twin(shared_data, tmp_path_factory):
    """Return the directories of the GiBleed data set and of its twin."""
    source, twin = shared_data / "omop" / "gibleed", tmp_path_factory.mktemp("twin")
    profile = compute_profile(source)
    write_twin(twin, profile, patient_count=profile.people, seed=0)
    return source, twin


@pytest.fixture(scope="module")
def split_profile(tmp_path_factory):
    directory = tmp_path_factory.mktemp("split")
    write_synthetic_split(
        directory / "split", patient_count=2000, seed=0, use_mortality_contract=True
    )
    (directory / "profile.json").write_text(
        compute_profile(directory / "split").to_formatted_json()
    )
    return directory / "profile.json"


def read_records(directory):
    return pl.concat(
        read_table(directory, table).select(
            pl.col("person_id").cast(pl.Int64),
            table=pl.lit(table),
            concept=pl.col(CONCEPT_COLUMN_BY_TABLE[table]).cast(pl.Int64),
        )
        for table in PROFILED_TABLES
    )


def count_concepts(directory):
    return (
        read_records(directory).group_by("table", "concept").agg(pl.len(), pl.n_unique("person_id"))
    )


def test_a_twin_has_exactly_the_common_concepts_in_the_same_order_of_frequency(source_and_twin):
    source, twin = map(count_concepts, source_and_twin)
    common = source.filter(pl.col("person_id") > 100)
    joined = common.join(twin, on=["table", "concept"])
    assert len(common) == len(twin) == len(joined) == 170
    for measure in ("len", "person_id"):
        correlation = spearmanr(joined[measure], joined[f"{measure}_right"]).statistic
        print(f"rank correlation of {measure}: {correlation:.3f}")
        assert correlation > 0.95


@pytest.mark.parametrize(
    "tables", [PROFILED_TABLES, PROFILED_TABLES[1:], *([table] for table in PROFILED_TABLES[:-1])]
)
def test_a_twin_has_the_same_records_per_person(source_and_twin, tables):
    def count_records_per_patient(directory):
        counts = (
            read_records(directory)
            .filter(pl.col("table").is_in(tables))
            .group_by("person_id")
            .len()
        )
        return counts["len"].extend_constant(0, len(read_table(directory, "person")) - len(counts))

    distance = ks_2samp(*map(count_records_per_patient, source_and_twin), method="asymp").statistic
    print(f"KS distance of {tables}: {distance:.3f}")
    assert distance < 0.05


def test_concept_of_every_source_patient_occurs_in_nearly_every_twin_patient(source_and_twin):
    for directory in source_and_twin:
        patient_count = read_records(directory).filter(concept=80180)["person_id"].n_unique()
        assert patient_count > 0.98 * len(read_table(directory, "person"))


def test_a_twin_is_valid_omop(source_and_twin, shared_data):
    assert_keys_resolve(source_and_twin[1])
    assert_dates_within_lifetime(source_and_twin[1])
    assert_required_fields_are_filled(source_and_twin[1], shared_data)


def test_twin_has_the_missing_rates_of_its_source(source_and_twin):
    source, twin = (read_table(directory, "condition_occurrence") for directory in source_and_twin)
    for column in ("condition_end_date", "condition_source_value", "stop_reason"):
        expected = source[column].is_null().mean()
        assert twin[column].is_null().mean() == pytest.approx(expected, abs=0.03)


def test_the_twin_of_a_split_is_a_split_with_its_prevalence_and_a_signal(
    split_profile, tmp_path, monkeypatch
):
    monkeypatch.setattr(twin_generator, "CHUNK_ROW_COUNT", 40_000)
    profile = read_profile(split_profile)
    write_twin(tmp_path, profile, patient_count=2 * profile.people, seed=0)
    gold_standard = {
        partition: read_table(tmp_path / partition, "goldstandard") for partition in PARTITIONS
    }
    for partition, expected in profile.split:
        assert len(gold_standard[partition]) == pytest.approx(2 * expected.people, rel=0.03)
        assert gold_standard[partition]["status"].mean() == pytest.approx(
            expected.cases / expected.people, 0.01
        )
        assert gold_standard[partition]["person_id"].equals(
            read_table(tmp_path / partition, "person")["person_id"]
        )
    assert not set(gold_standard["training"]["person_id"]) & set(
        gold_standard["evaluation"]["person_id"]
    )
    deceased_ids = read_table(tmp_path / "training", "death")["person_id"]
    assert deceased_ids.equals(gold_standard["training"].filter(status=1)["person_id"])
    assert not (tmp_path / "evaluation" / "death.csv").exists()
    assert_keys_resolve(tmp_path / "training")
    assert_dates_within_lifetime(tmp_path / "training")
    assert 0.7 < compute_logistic_auroc(*build_baseline_features(tmp_path)) < 0.95


@pytest.mark.parametrize("patient_count", [20, 700])
def test_each_partition_has_every_standard_demographic_concept(
    split_profile, tmp_path, patient_count
):
    profile = read_profile(split_profile)
    counts = {"genders": {8532: profile.people}, "races": {8527: 200}, "ethnicities": {}}
    write_twin(tmp_path, profile.model_copy(update=counts), patient_count=patient_count, seed=0)
    for partition in PARTITIONS:
        people = read_table(tmp_path / partition, "person")
        assert set(people["gender_concept_id"]) == {8507, 8532}
        assert set(people["race_concept_id"]) == {0, 8515, 8516, 8527, 8552, 8557, 8657}
        assert set(people["ethnicity_concept_id"]) == {0, 38003563, 38003564}
        assert (people["gender_concept_id"] == 8507).sum() <= max(1, len(people) / 100)


def test_a_seed_gives_the_same_twin_on_any_number_of_cores(split_profile, tmp_path):
    for threads in ("1", "7"):
        output_directory = tmp_path / threads
        result = run_housecall(
            "synth", output_directory, "--like", split_profile, POLARS_MAX_THREADS=threads
        )
        assert "comparison.html" in result.stdout
    assert hash_files(tmp_path / "1") == hash_files(tmp_path / "7")


def test_comparison_report_has_plots_no_external_links_and_escaped_names(split_profile, tmp_path):
    name = "<script>alert(1)</script> $\\frac$"
    document = json.loads(split_profile.read_text())
    for table in document["tables"].values():
        for concept in table.get("concepts", []):
            concept["name"] = name
    (tmp_path / "profile.json").write_text(json.dumps(document))
    write_twin(tmp_path / "out", read_profile(tmp_path / "profile.json"), patient_count=20, seed=0)

    tags, links, texts = [], [], []

    class ElementCollector(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append(tag)
            links.extend(value for key, value in attributes if key.endswith(("href", "src")))

        def handle_data(self, data):
            texts.append(data)

    ElementCollector().feed((tmp_path / "out" / "comparison.html").read_text())
    assert tags.count("svg") >= 10 and "script" not in tags
    assert all(link.startswith("#") for link in links)
    assert name in texts


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ("\n}\n", "", "not valid JSON"),
        ("housecall_profile", "other", "lacks the key housecall_profile"),
        ('"housecall_profile": 1', '"housecall_profile": 2', "housecall_profile: .* be 1"),
        ('\n  "people": ', '\n  "people": -', "people: .* greater than or equal to 1"),
        ('"born"', '"bron"', "bron: there is no such key"),
        ('"born": [', '"born": [[1990, 1995, 20], ', "born: the bands must rise"),
        ('"born": [', '"born": [[NaN, 1900, 20], ', "born.0"),
        ('"drug_exposure": {', '"../drugs": {', "'../drugs' is not one of"),
        ('"stop_reason"', '"reason"', "has no column 'reason'"),
        ('"cases": ', '"cases": 99', "more people than cases"),
    ],
)
def test_invalid_profile_error_names_the_file_and_the_problem(
    split_profile, tmp_path, original, replacement, message
):
    (tmp_path / "bad.json").write_text(split_profile.read_text().replace(original, replacement, 1))
    with pytest.raises(InputError, match=rf"bad\.json.*{message}"):
        read_profile(tmp_path / "bad.json")


def test_oversized_profile_is_rejected_before_parsing(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(MAX_PROFILE_BYTES + 1)
    with pytest.raises(InputError, match="too large"):
        read_profile(tmp_path / "huge.json")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patient_count": 19}, "at least 20 patients"),
        ({"patient_count": 10**9}, "Ask for fewer"),
        ({"patient_count": 100, "file_format": FileFormat.PARQUET}, "always CSV"),
    ],
)
def test_invalid_option_is_reported_and_nothing_is_written(
    split_profile, tmp_path, options, message
):
    with pytest.raises(InputError, match=message):
        write_twin(tmp_path / "out", read_profile(split_profile), seed=0, **options)
    assert not list(tmp_path.iterdir())
