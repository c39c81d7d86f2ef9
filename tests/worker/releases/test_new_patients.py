"""`--new-patients-only`, and the numbers of patients who joined and left."""

from datetime import UTC, datetime

import pytest

from housecall_cli.output.data_versions import print_release_review, serialize_release_review
from housecall_core.analysis_spec import AnalysisSpec
from housecall_core.challenge_spec import Phase
from housecall_worker.releases.drift import PatientChanges
from housecall_worker.releases.retirement import purge_version
from tests.support.omop_factories import build_bleeding_records, write_export
from tests.support.release_harness import (
    build_id_range,
    build_temporal_question,
    read_partition_ids,
)


def release_people(harness, first_id, last_id, **options):
    records = build_bleeding_records(range(first_id, last_id + 1))
    export = write_export(harness.export_directory, records, is_minimal=True)
    return harness.release_source(export, question=build_temporal_question(), **options)


def test_only_patients_of_no_earlier_version_are_evaluated(harness):
    first_version = release_people(harness, 1, 120)
    release_people(harness, 1, 180, new_patients_only=True)
    purge_version(harness.store, harness.server_client, "c", first_version)
    version = release_people(harness, 1, 240, new_patients_only=True)
    assert read_partition_ids(version) == (build_id_range(1, 60), build_id_range(181, 240))
    assert harness.comparison.patients == PatientChanges(joined=60, left=60, seen_before=0)
    assert release_people(harness, 1, 240, new_patients_only=True).name == version.name == "v3"


def test_a_moving_window_never_trains_on_the_patients_of_the_final(harness):
    release_people(harness, 1, 120)
    final_phase = Phase(name="final", final=True, closes=datetime(2030, 1, 1, tzinfo=UTC))
    release_people(harness, 1, 180, phase=final_phase)
    version = release_people(harness, 1, 240, new_patients_only=True, moving_window=True)
    assert read_partition_ids(version) == (build_id_range(1, 120), build_id_range(181, 240))


def test_a_ready_split_with_earlier_patients_is_refused(harness):
    release_people(harness, 1, 120)
    error = harness.get_release_error(
        harness.write_split(person_count=150), new_patients_only=True, new_question=True
    )
    assert "60 evaluation patients" in error
    assert "omit --new-patients-only" in error


@pytest.mark.parametrize("option", ["reuse_patients", "for_dry_runs"])
def test_contradictory_options_are_refused(harness, option):
    error = harness.get_release_error(harness.directory, new_patients_only=True, **{option: True})
    assert f"cannot be combined with --{option.replace('_', '-')}" in error


@pytest.mark.parametrize("for_dry_runs", [False, True])
def test_every_summary_counts_who_joined_and_left(harness, capsys, for_dry_runs):
    for first_id, last_id, joined, left in ((1, 120, 120, 0), (6, 150, 30, 5)):
        release_people(harness, first_id, last_id, for_dry_runs=for_dry_runs)
        arguments = (harness.summary, harness.comparison, AnalysisSpec())
        print_release_review(*arguments, for_dry_runs=for_dry_runs)
        output = capsys.readouterr().out
        assert f"{joined} patients joined, and {left} left." in output
        patients = serialize_release_review(*arguments)["patients"]
        assert (patients.joined, patients.left) == (joined, left)
    assert ("60 of the 90 evaluation patients are in an earlier" in output) != for_dry_runs
