"""People stay in their partition across versions, and a final phase evaluates new people."""

from housecall_core.challenge_spec import Phase
from housecall_worker.releases.retirement import purge_version
from tests.support.release_harness import (
    build_id_range,
    build_temporal_question,
    read_partition_ids,
)

QUESTION = build_temporal_question()
FINAL_PHASE = Phase(name="final", final=True)


def test_people_keep_their_partition_even_after_a_purge_unless_the_window_moves(harness):
    first_version = harness.release_source(harness.write_export(), question=QUESTION)
    purge_version(harness.store, harness.server_client, "c", first_version)
    export, later_question = harness.write_export(200), build_temporal_question(141)
    second_version = harness.release_source(export, question=later_question)
    assert read_partition_ids(second_version) == (
        build_id_range(1, 60) | build_id_range(121, 140),
        build_id_range(61, 120) | build_id_range(141, 200),
    )
    assert harness.comparison.drift is None
    third_version = harness.release_source(export, question=later_question, moving_window=True)
    assert read_partition_ids(third_version) == (build_id_range(1, 140), build_id_range(141, 200))


def test_split_that_moves_people_requires_a_moving_window_unless_it_is_for_dry_runs(harness):
    harness.release_source(harness.write_split(61))
    split = harness.write_split(71)
    assert "10 people, such as 61, were in the other partition" in harness.get_release_error(split)
    assert harness.release_source(split, for_dry_runs=True).name == "dry-run-1"
    assert harness.release_source(split, moving_window=True).name == "v2"


def test_final_phase_evaluates_only_people_who_are_in_no_earlier_version(harness):
    harness.release_source(harness.write_export(), question=QUESTION)
    export = harness.write_export(180)
    options = {"question": build_temporal_question(51), "phase": FINAL_PHASE}
    final_version = harness.release_source(export, **options)
    assert read_partition_ids(final_version) == (build_id_range(1, 60), build_id_range(121, 180))
    assert harness.summary.exclusion_counts == {"evaluated in an earlier version": 60}
    assert harness.release_source(export, **options) == final_version
    assert harness.server_client.announcements[-1][:2] == ("v2", "final")
    next_version = harness.release_source(harness.write_export(240), moving_window=True, **options)
    assert read_partition_ids(next_version) == (build_id_range(1, 180), build_id_range(181, 240))


def test_patients_of_a_final_version_are_in_no_later_version_unless_it_is_withdrawn(harness):
    harness.release_source(harness.write_export(), question=QUESTION)
    export = harness.write_export(180)
    final_version = harness.release_source(export, question=QUESTION, phase=FINAL_PHASE)
    split = harness.write_split(person_count=180)
    assert "evaluated in the final phase" in harness.get_release_error(split, question=QUESTION)
    later_version = harness.release_source(export, question=QUESTION)
    assert read_partition_ids(later_version) == (build_id_range(1, 60), build_id_range(61, 120))
    final_version.withdrawal_marker_path.touch()
    replacement_version = harness.release_source(export, question=QUESTION, phase=FINAL_PHASE)
    assert read_partition_ids(replacement_version) == read_partition_ids(final_version)


def test_split_for_a_final_phase_reuses_patients_only_with_the_flag(harness):
    split = harness.write_split()
    harness.release_source(split)
    assert "--reuse-patients" in harness.get_release_error(split, phase=FINAL_PHASE)
    version = harness.release_source(split, phase=FINAL_PHASE, reuse_patients=True)
    assert version.metadata.phase == "final"
