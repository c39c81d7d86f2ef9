"""A release of real data replaces the source's person ids with keyed pseudonyms."""

import shutil
import stat

import numpy as np
import polars as pl
import pytest

from housecall_core.challenge_spec import Phase
from housecall_core.errors import InputError
from housecall_data.splitting import keyed_ids
from housecall_worker.releases.checks import check_synthetic_flag_consistency
from housecall_worker.releases.retirement import purge_version
from housecall_worker.store import pseudonyms
from housecall_worker.store.backup import back_up_site, restore_site
from housecall_worker.store.site_store import SiteStore
from housecall_worker.store.source_ids import read_evaluation_labels
from tests.support.omop_factories import read_csv_rows, read_labels
from tests.support.release_harness import (
    ReleaseHarness,
    build_id_range,
    build_temporal_question,
    overwrite_file,
    read_ids_by_index_day,
)

QUESTION = build_temporal_question()
REAL_OPTIONS = {"question": QUESTION, "synthetic": False}


def release_real_export(harness, person_count=120, **options):
    return harness.release_source(harness.write_export(person_count), **REAL_OPTIONS | options)


def read_pseudonyms(version):
    return read_ids_by_index_day(version, "training") | read_ids_by_index_day(version, "evaluation")


@pytest.fixture(scope="module")
def released_store(tmp_path_factory):
    harness = ReleaseHarness(tmp_path_factory.mktemp("pseudonymized"))
    release_real_export(harness)
    return harness.store


@pytest.fixture
def first_version(harness, released_store):
    """Return a real version of 120 people, which is in the store of `harness`."""
    shutil.copytree(released_store.root, harness.store.root, dirs_exist_ok=True)
    return harness.store.list_versions()[0]


@pytest.mark.parametrize("source_kind", ["export", "split"])
def test_mounted_files_have_neither_the_source_ids_nor_their_order(harness, source_kind):
    source_path = getattr(harness, f"write_{source_kind}")()
    version = harness.release_source(source_path, **REAL_OPTIONS)
    pseudonyms_by_id = read_pseudonyms(version)
    pseudonym_set = set(pseudonyms_by_id.values())
    assert len(pseudonym_set) == 120
    assert all(10**9 <= pseudonym < 2**31 for pseudonym in pseudonym_set)
    for path in version.directory.glob("*/*"):
        person_ids = [int(row["person_id"]) for row in read_csv_rows(path) if "person_id" in row]
        assert set(person_ids) <= pseudonym_set
        assert person_ids == sorted(person_ids)
    source_ids_in_row_order = list(read_ids_by_index_day(version, "evaluation"))
    assert source_ids_in_row_order != sorted(source_ids_in_row_order)
    labels = read_labels(version.directory / "training/goldstandard.csv")
    assert labels | read_labels(version.gold_standard_path) == {
        pseudonym: source_id % 3 == 0 for source_id, pseudonym in pseudonyms_by_id.items()
    }
    evaluation_labels = read_evaluation_labels(version)
    assert list(evaluation_labels.gold_standard.person_ids) == list(range(61, 121))
    assert list(evaluation_labels.gold_standard.labels) == [i % 3 == 0 for i in range(61, 121)]
    assert list(evaluation_labels.table_person_ids) == [pseudonyms_by_id[i] for i in range(61, 121)]


def test_pseudonyms_are_stable_within_a_challenge_and_differ_between_challenges(
    harness, first_version
):
    first_pseudonyms = read_pseudonyms(first_version)
    assert release_real_export(harness) == first_version
    purge_version(harness.store, harness.server_client, "c", first_version)
    assert not (first_version.directory / "source_ids.csv").exists()
    assert first_pseudonyms.items() < read_pseudonyms(release_real_export(harness, 150)).items()
    other_pseudonyms = read_pseudonyms(release_real_export(harness, challenge="other"))
    assert first_pseudonyms.items().isdisjoint(other_pseudonyms.items())


def test_colliding_hashes_give_distinct_pseudonyms_that_survive_a_purge(harness, monkeypatch):
    monkeypatch.setattr(keyed_ids, "KEYED_ID_RANGE", range(1000, 1300))
    version = release_real_export(harness)
    first_pseudonyms = read_pseudonyms(version)
    purge_version(harness.store, harness.server_client, "c", version)
    source_ids = np.array([*range(-50, 0), -(2**63), 2**63 - 1, 2**53 + 1, *range(120, 0, -2)])
    assigned_ids = pseudonyms.PseudonymAssigner(harness.store, "c").assign_pseudonyms(
        pl.DataFrame({"source_person_id": source_ids})
    )
    assert len(set(assigned_ids)) == len(source_ids)
    assert list(assigned_ids[53:]) == [first_pseudonyms[id_] for id_ in source_ids[53:]]
    # A new patient never gets the pseudonym of a patient who is absent from this version.
    assert set(assigned_ids[:53]).isdisjoint(first_pseudonyms.values())


@pytest.mark.usefixtures("first_version")
def test_damaged_or_missing_ledger_stops_a_release(harness):
    ledger_path = harness.store.get_pseudonym_ledger_path("c")
    ledger_path.write_bytes(ledger_path.read_bytes()[:-1])
    export = harness.write_export(150)
    assert f"{ledger_path} is damaged" in harness.get_release_error(export, **REAL_OPTIONS)
    ledger_path.unlink()
    assert f"{ledger_path} is missing" in harness.get_release_error(export, **REAL_OPTIONS)


def test_copy_of_a_pseudonymized_version_cannot_be_released(harness, first_version, tmp_path):
    split = tmp_path / "copy"
    for partition in ("training", "evaluation"):
        shutil.copytree(first_version.directory / partition, split / partition)
    shutil.copy(first_version.gold_standard_path, split / "evaluation")
    purge_version(harness.store, harness.server_client, "c", first_version)
    final_options = REAL_OPTIONS | {"phase": Phase(name="final", final=True)}
    for options in ({"for_dry_runs": True}, {"challenge": "other"}, final_options):
        assert "are pseudonyms of the challenge c" in harness.get_release_error(split, **options)


def test_key_is_private_and_is_restored_from_a_backup(harness, first_version, tmp_path):
    key = harness.store.get_pseudonym_key_path(first_version.challenge).read_bytes()
    back_up_site(harness.store.root, tmp_path / "backup")
    harness.store = SiteStore(restore_site(tmp_path / "restored", tmp_path / "backup"))
    assert stat.S_IMODE(harness.store.get_pseudonym_key_path("c").stat().st_mode) == 0o600
    assert harness.store.get_pseudonym_key_path("c").read_bytes() == key
    next_version = release_real_export(harness, 150)
    assert read_pseudonyms(first_version).items() < read_pseudonyms(next_version).items()


def test_lost_or_replaced_key_stops_a_release_even_after_a_purge(harness, first_version):
    purge_version(harness.store, harness.server_client, "c", first_version)
    key_path = harness.store.get_pseudonym_key_path("c")
    key_path.write_bytes(bytes(32))
    export = harness.write_export(150)
    assert f"The key {key_path} has changed" in harness.get_release_error(export, **REAL_OPTIONS)
    key_path.unlink()
    assert f"The key {key_path} is missing" in harness.get_release_error(export, **REAL_OPTIONS)


def test_check_only_release_stores_no_key(harness):
    release_real_export(harness, check_only=True)
    assert not harness.list_store_paths()


def test_damaged_id_mapping_does_not_block_the_next_release(harness, first_version):
    overwrite_file(first_version.directory / "source_ids.csv", "damaged")
    next_version = release_real_export(harness, 150)
    assert read_pseudonyms(first_version).items() < read_pseudonyms(next_version).items()


@pytest.mark.usefixtures("first_version")
def test_final_phase_recognizes_the_patients_of_a_pseudonymized_version(harness):
    final_version = release_real_export(harness, 180, phase=Phase(name="final", final=True))
    assert set(read_ids_by_index_day(final_version, "training")) == build_id_range(1, 60)
    assert set(read_ids_by_index_day(final_version, "evaluation")) == build_id_range(121, 180)


def test_same_patients_cannot_be_both_real_and_synthetic_even_after_a_purge(harness, tmp_path):
    people = [("person", {"person_id": i, "year_of_birth": 1940 + i % 40}) for i in range(1, 121)]
    export = harness.write_export(extra_records=people)
    other_harness = ReleaseHarness(tmp_path / "other")
    real_version = harness.release_source(export, **REAL_OPTIONS)
    synthetic_version = other_harness.release_source(export, question=QUESTION)
    for store, new_version in (
        (harness.store, synthetic_version),
        (other_harness.store, real_version),
    ):
        purged_store = SiteStore(shutil.copytree(store.root, store.root.with_name("purged")))
        purge_version(purged_store, harness.server_client, "c", purged_store.list_versions()[0])
        for checked_store in (store, purged_store):
            with pytest.raises(InputError, match="cannot be both real and synthetic"):
                check_synthetic_flag_consistency(new_version, checked_store)
