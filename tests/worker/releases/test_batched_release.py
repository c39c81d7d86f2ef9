"""Releasing data in which a patient has several samples."""

import io
import shutil
import zipfile

import pytest

from housecall_core.errors import InputError
from housecall_data.splitting.partition_size import PartitionSize
from housecall_data.splitting.service import SplitSummary, split_export
from housecall_worker.errors import PlatformError
from housecall_worker.releases.checks import (
    check_min_class_counts,
    check_synthetic_flag_consistency,
)
from housecall_worker.releases.finalize import copy_split_to_version
from housecall_worker.releases.retirement import purge_version
from housecall_worker.store.backup import back_up_site, restore_site
from housecall_worker.store.site_store import SiteStore
from housecall_worker.store.source_ids import read_evaluation_labels, read_id_mapping
from housecall_worker.store.split_archive import write_split_archive
from housecall_worker.store.training_labels import read_training_labels
from housecall_worker.store.version_question import describe_version_question
from tests.support.omop_factories import (
    CONDITION_TABLE,
    DRUG_CONCEPT_ID,
    build_question,
    get_date,
    write_export,
)
from tests.support.release_harness import ReleaseHarness
from tests.support.sample_factories import (
    AS_OF_DATE,
    SAMPLE_CONCEPT_ID,
    build_sample_question,
    build_sample_records,
    list_samples,
    read_files,
    read_rows,
)

PATIENT_COUNT = 120
QUESTION = build_sample_question()


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    people = [
        ("person", {"person_id": source_id, "year_of_birth": 1900 + source_id % 90})
        for source_id in range(PATIENT_COUNT + 1)
    ]
    return write_export(directory, [*people, *build_sample_records(PATIENT_COUNT)], is_minimal=True)


@pytest.fixture(scope="module")
def released_directory(tmp_path_factory, export):
    harness = ReleaseHarness(tmp_path_factory.mktemp("released"))
    harness.release_source(export, synthetic=False, question=QUESTION, as_of=AS_OF_DATE)
    return harness.store.root


@pytest.fixture
def version(harness, released_directory):
    """Copy the real data version v1 into the harness's store."""
    shutil.copytree(released_directory, harness.store.root, dirs_exist_ok=True)
    return harness.store.list_versions()[0]


@pytest.fixture(scope="module")
def dry_run_version(tmp_path_factory, export):
    return ReleaseHarness(tmp_path_factory.mktemp("dry-run")).release_source(
        export, for_dry_runs=True, offer_download=False, question=QUESTION, as_of=AS_OF_DATE
    )


def read_evaluated_source_ids(version):
    return set(read_evaluation_labels(version).gold_standard.person_ids)


def test_version_has_batches_and_source_ids_in_one_unmounted_file(version):
    assert version.metadata.format == 3
    assert [path.name for path in version.batch_directories] == ["batch-1", "batch-2", "batch-3"]
    assert sorted((version.directory / "evaluation").iterdir()) == version.batch_directories
    files = read_files(version.directory)
    assert [name for name in files if b"source_person_id" in files[name]] == ["source_ids.csv"]
    assert read_id_mapping(version)["person_id"].min() >= 10**9


def test_labels_are_ordered_by_patient_and_index_date(version):
    labels = read_evaluation_labels(version)
    gold_standard = labels.gold_standard
    expected = [row for row in list_samples(PATIENT_COUNT) if row[0] in gold_standard.person_ids]
    source_ids, numbers, days, statuses = map(list, zip(*expected, strict=True))
    assert list(gold_standard.person_ids) == list(gold_standard.patient_ids) == source_ids
    assert list(gold_standard.labels) == statuses
    assert list(labels.batch_indexes + 1) == numbers
    index_dates = [
        dict(read_rows(path / "index_dates.csv").rows()) for path in version.batch_directories
    ]
    assert [
        index_dates[batch_index][person_id]
        for batch_index, person_id in zip(
            labels.batch_indexes, labels.table_person_ids, strict=True
        )
    ] == list(map(get_date, days))


def test_training_labels_have_the_source_id_of_each_sample(version):
    labels = read_training_labels(version).gold_standard
    assert sorted(zip(labels.patient_ids, labels.labels, strict=True)) == sorted(
        (source_id, status)
        for source_id, _, _, status in list_samples(PATIENT_COUNT)
        if source_id in labels.person_ids
    )


def test_missing_batch_is_damage(version):
    shutil.rmtree(version.batch_directories[-1])
    with pytest.raises(PlatformError, match=r"evaluation/batch-3/.* is missing"):
        version.verify_integrity()


def test_split_of_the_export_repeats_the_release_and_has_other_ids(harness, version, export):
    split = harness.directory / "split"
    split_export(export, QUESTION, split, as_of=AS_OF_DATE)
    assert harness.release_source(split, synthetic=False, question=QUESTION) == version
    public_ids = read_rows(split / "samples.csv")["person_id"]
    assert set(public_ids).isdisjoint(read_id_mapping(version)["person_id"])


def test_patient_keeps_their_partition_across_questions(harness, version, export):
    outcome = f'table = "{CONDITION_TABLE}", concepts = [{SAMPLE_CONCEPT_ID + 2}], days = [1, 30]'
    question = build_question("split.seed = 7", outcome=outcome)
    second_version = harness.release_source(
        export, synthetic=False, question=question, as_of=AS_OF_DATE, new_question=True
    )
    assert read_evaluated_source_ids(second_version) == read_evaluated_source_ids(version)
    assert (second_version.metadata.format, second_version.has_batches) == (2, False)
    assert second_version.batch_directories == [second_version.directory / "evaluation"]
    assert "evaluation/index_dates.csv" in second_version.metadata.files


@pytest.mark.usefixtures("version")
def test_ready_split_that_moves_patients_is_refused(harness, export):
    question = build_sample_question("split.seed = 7")
    split_export(export, question, harness.directory / "split", as_of=AS_OF_DATE)
    message = harness.get_release_error(
        harness.directory / "split", synthetic=False, question=question
    )
    assert "were in the other partition" in message


@pytest.mark.parametrize("is_purged", [False, True])
def test_real_patients_cannot_be_released_as_synthetic(
    harness, version, dry_run_version, is_purged
):
    if is_purged:
        purge_version(harness.store, harness.server_client, "c", version)
    with pytest.raises(InputError, match="cannot be both real and synthetic"):
        check_synthetic_flag_consistency(dry_run_version, harness.store)


def test_minimum_class_size_counts_patients():
    size = PartitionSize(people=100, cases=30, samples=300, people_with_case=10)
    with pytest.raises(InputError, match="has 10 patients with a case and 90 without"):
        check_min_class_counts(SplitSummary(size, size))


@pytest.mark.parametrize(("sample_count", "is_named"), [(30, False), (33, True)])
def test_concept_is_named_only_if_enough_patients_must_have_it(version, sample_count, is_named):
    # Patients have up to 3 samples. As in a ready split, `max_per_person` is not their limit.
    provenance = version.metadata.provenance
    provenance.question["index"]["max_per_person"] = 1
    prevalence = sample_count / provenance.attrition[-1].samples
    for name, content in {
        "concept_shares.json": f'{{"drug_exposure {DRUG_CONCEPT_ID}": {prevalence}}}',
        "training/data_dictionary.csv": f"concept_id,concept_name\n{DRUG_CONCEPT_ID},Rare drug\n",
    }.items():
        (version.directory / name).unlink()
        (version.directory / name).write_text(content)
    assert ("Rare drug" in str(describe_version_question(version))) == is_named


def test_restored_backup_has_the_batches(harness, version):
    assert not back_up_site(harness.store.root, harness.directory / "backup").warnings
    restore_site(harness.directory / "restored", harness.directory / "backup")
    [restored_version] = SiteStore(harness.directory / "restored").list_versions()
    assert read_files(restored_version.directory) == read_files(version.directory)


def test_downloaded_dry_run_data_gives_the_same_batches_locally(harness, dry_run_version):
    version = dry_run_version
    assert len(read_rows(version.batch_directories[-1] / "person.csv")) == 1
    archive_file = io.BytesIO()
    write_split_archive(version, archive_file)
    with zipfile.ZipFile(archive_file) as archive:
        archive.extractall(harness.directory / "download")
    local_version = copy_split_to_version(
        harness.directory / "download",
        harness.directory / "local",
        synthetic=True,
        for_dry_runs=True,
        log_progress=lambda _: None,
    )
    expected_hashes = dict(version.metadata.files)
    del expected_hashes["concept_shares.json"]
    assert local_version.metadata.files == expected_hashes
