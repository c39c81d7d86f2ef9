"""Stored real versions get pseudonyms, and keep their digests, resamples and scores."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest

from housecall_core.errors import InputError
from housecall_data.splitting.partition_size import PartitionSize
from housecall_data.splitting.service import SplitSummary
from housecall_worker import migration
from housecall_worker.egress.audit_log import read_audit_records
from housecall_worker.egress.profile import export_profile
from housecall_worker.errors import PlatformError
from housecall_worker.releases.checks import check_synthetic_flag_consistency
from housecall_worker.releases.finalize import finalize_version
from housecall_worker.releases.retirement import purge_version
from housecall_worker.store.backup import back_up_site, restore_site
from housecall_worker.store.data_version import DataVersion
from housecall_worker.store.pseudonyms import PseudonymAssigner
from housecall_worker.store.site_store import SiteStore
from housecall_worker.store.source_ids import read_evaluation_labels
from tests.support.images import PREDICT_SCRIPT
from tests.support.omop_factories import read_csv_rows
from tests.support.release_harness import (
    ReleaseHarness,
    build_temporal_question,
    overwrite_file,
    read_ids_by_index_day,
    read_version_files,
    update_metadata,
)
from tests.support.stub_server import WorkerHarness

QUESTION = build_temporal_question()


@pytest.fixture
def harness(tmp_path):
    return ReleaseHarness(tmp_path)


@pytest.fixture
def site(tmp_path):
    return WorkerHarness(tmp_path, split_directory=None)


def store_small_version(store, name="v1", *, synthetic=False, assigner=None, drug_source_value="x"):
    """Store a version with few columns, which is quick to migrate. It has 300 people."""
    directory = store.get_versions_directory("c") / name
    source_ids = np.arange(1, 301)
    patients = pl.DataFrame({"source_person_id": source_ids})
    person_ids = assigner.assign_pseudonyms(patients) if assigner else source_ids
    people = pl.DataFrame(
        {
            "person_id": person_ids,
            "year_of_birth": 1940 + source_ids * 7 % 50,
            "status": (source_ids % 3 == 0).astype(int),
        }
    )
    for partition, rows in (("training", people[:200]), ("evaluation", people[200:])):
        (directory / partition).mkdir(parents=True)
        rows.drop("status").write_csv(directory / partition / "person.csv")
        rows.drop("year_of_birth").write_csv(directory / partition / "goldstandard.csv")
    records = "".join(
        f'{id_},1,{year}-01-01,"{drug_source_value}"\n'
        for id_ in person_ids[:200]
        for year in (2010, 2015)
    )
    (directory / "training/drug_exposure.csv").write_text(
        f"person_id,drug_concept_id,drug_exposure_start_date,drug_source_value\n{records}"
    )
    summary = SplitSummary(PartitionSize(people=200, cases=66), PartitionSize(people=100, cases=34))
    version = finalize_version(
        directory, summary, synthetic=synthetic, for_dry_runs=False, pseudonym_assigner=assigner
    )
    return version if assigner else update_metadata(directory, format=1)


def migrate_store(store):
    """Migrate `store`, and return the progress messages as one text."""
    messages = []
    migration.migrate_versions(store, messages.append)
    return "\n".join(messages)


def list_migrated_names(store):
    records = read_audit_records(store)
    return [r.details["version"] for r in records if r.action == "migrated a data version"]


def test_release_migrates_an_earlier_version_to_the_files_that_it_would_write_itself(harness):
    export = harness.write_export()
    directory = harness.release_source(export, question=QUESTION).directory
    old_version = update_metadata(directory, format=1, synthetic=False, provenance=None)
    harness.release_source(export, question=QUESTION, synthetic=False, check_only=True)
    assert harness.store.list_versions() == [old_version]
    version = harness.release_source(export, question=QUESTION, synthetic=False)
    assert harness.store.list_versions() == [version]
    assert any("c/v1 with pseudonyms (1 of 1)" in line for line in harness.progress_messages)
    version.verify_integrity()
    assert (version.metadata.format, version.metadata.digest) == (2, old_version.metadata.digest)
    assert min(read_ids_by_index_day(version, "evaluation").values()) >= 10**9
    assert migrate_store(harness.store) == ""
    assert list_migrated_names(harness.store) == ["v1"]


def test_worker_migrates_a_restored_version_and_reports_the_same_scores(site, tmp_path):
    script = f'cp "$DATA_DIR/person.csv" {tmp_path}/mounted.csv\n{PREDICT_SCRIPT}'

    def run_model():
        scores = site.run_assignment(assignment, script)[-1]["scores"]
        [predictions_path] = site.store.root.glob("results/c/v1/*/predictions.npy")
        mounted_ids = {row["person_id"] for row in read_csv_rows(tmp_path / "mounted.csv")}
        return scores, np.load(predictions_path).tolist(), mounted_ids

    site.version = store_small_version(site.store, synthetic=True)
    assignment = site.build_assignment("hidden")
    expected_scores, expected_predictions, source_ids = run_model()
    update_metadata(site.version.directory, synthetic=False)
    back_up_site(site.store.root, tmp_path / "backup")
    site.store = SiteStore(restore_site(tmp_path / "restored", tmp_path / "backup"))
    scores, predictions, mounted_ids = run_model()
    assert (scores, predictions) == (expected_scores, expected_predictions)
    assert len(set(scores["auroc_resamples"])) > 100
    assert mounted_ids.isdisjoint(source_ids)


def test_text_that_resembles_merged_rows_is_migrated_unchanged(harness):
    text = f"Report:\n{'finding, ' * 30}none"
    version = store_small_version(harness.store, drug_source_value=text)
    migrate_store(harness.store)
    assert list_migrated_names(harness.store) == ["v1"]
    rows = read_csv_rows(version.directory / "training/drug_exposure.csv")
    assert [row["drug_source_value"] for row in rows] == [text] * 400


def test_damaged_version_is_left_unchanged_and_never_mounted(site):
    site.version = store_small_version(site.store)
    assignment = site.build_assignment("hidden")
    path = site.version.directory / "training/person.csv"
    overwrite_file(path, path.read_text().replace(",1947", ",1948", 1))
    expected_files = read_version_files(site.version)
    assert "is damaged: training/person.csv has changed" in migrate_store(site.store)
    assert "scores" not in site.run_assignment(assignment, PREDICT_SCRIPT)[-1]
    assert site.execution_count == 0
    assert read_version_files(site.version) == expected_files


def test_damaged_version_does_not_block_other_versions(harness):
    (store_small_version(harness.store).directory / "training/person.csv").unlink()
    store_small_version(harness.store, "v2")
    migrate_store(harness.store)
    assert [version.needs_migration for version in harness.store.list_versions()] == [True, False]


def test_error_message_never_quotes_the_tables(harness, monkeypatch):
    def raise_quoting_error(*_arguments):
        raise InputError("person.csv, row 2: got MRN1")

    store_small_version(harness.store)
    monkeypatch.setattr(migration, "rewrite_stored_split", raise_quoting_error)
    log_text = migrate_store(harness.store)
    assert "c/v1 cannot be migrated" in log_text
    assert "MRN1" not in log_text


def test_migration_recovers_from_a_kill_before_each_change(harness, tmp_path, monkeypatch):
    old_version = store_small_version(harness.store)
    expected_labels = read_evaluation_labels(old_version).gold_standard
    snapshot_directories = []

    def snapshot_before(function):
        """Wrap `function` so that it first copies the store, as a kill would leave the store."""

        def wrapper(*paths):
            if str(paths[-1]).startswith(str(old_version.directory)):
                snapshot_directories.append(tmp_path / f"snapshot-{len(snapshot_directories)}")
                shutil.copytree(harness.store.root, snapshot_directories[-1])
            return function(*paths)

        return wrapper

    with monkeypatch.context() as patch:
        for owner, name in ((os, "rename"), (os, "replace"), (migration, "remove_tree")):
            patch.setattr(owner, name, snapshot_before(getattr(owner, name)))
        migrate_store(harness.store)
    expected_files = read_version_files(old_version)
    # One rename into the version, two removals, five replacements, and the final removal.
    assert len(snapshot_directories) == 9
    for store in map(SiteStore, snapshot_directories):
        [version] = store.list_versions()
        try:
            version.verify_integrity()
        except PlatformError as error:
            assert version.needs_migration
            assert "has not finished" in str(error)
        else:
            labels = read_evaluation_labels(version).gold_standard
            assert np.array_equal(labels.person_ids, expected_labels.person_ids)
        migrate_store(store)
        assert read_version_files(version) == expected_files
        assert "v1" in list_migrated_names(store)


def test_concurrent_workers_migrate_a_version_once(harness):
    old_version = store_small_version(harness.store)
    with ThreadPoolExecutor(3) as pool:
        futures = [
            pool.submit(migration.ensure_version_migrated, harness.store, old_version, print)
            for _ in range(3)
        ]
    expected_version = DataVersion.from_directory(old_version.directory)
    assert [future.result() for future in futures] == [expected_version] * 3
    assert list_migrated_names(harness.store) == ["v1"]


@pytest.mark.parametrize("is_migrated", [False, True])
def test_purged_version_still_blocks_its_patients_as_synthetic_data(harness, tmp_path, is_migrated):
    version = store_small_version(harness.store)
    if is_migrated:
        migrate_store(harness.store)
    purge_version(harness.store, harness.server_client, "c", version)
    assert migrate_store(harness.store) == ""
    assert list(read_version_files(version)) == ["version.json"]
    synthetic_version = store_small_version(SiteStore(tmp_path / "other"), synthetic=True)
    with pytest.raises(InputError, match="were released as real data"):
        check_synthetic_flag_consistency(synthetic_version, harness.store)


def test_profile_of_a_pseudonymized_partition_gets_no_second_draw_of_noise(harness, tmp_path):
    store, profiles = harness.store, []
    for name, assigner in (("v1", None), ("v2", PseudonymAssigner(store, "c"))):
        source_path = store_small_version(store, name, assigner=assigner).directory / "training"
        profiles.append(export_profile(store, source_path, tmp_path / name, log_progress=print))
    assert profiles[0] == profiles[1]
