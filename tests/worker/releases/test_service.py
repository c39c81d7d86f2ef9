"""Releasing an OMOP export, from the first version to recovery after a crash."""

import os
import signal
import subprocess
import sys

import pytest

from housecall_core.states import RerunPolicy
from housecall_worker.errors import PlatformError
from tests.support import release_harness
from tests.support.omop_factories import (
    CONDITION_TABLE,
    build_question_toml,
    build_record,
    get_date,
)
from tests.support.paths import ROOT
from tests.support.release_harness import (
    build_id_range,
    build_temporal_question,
    read_partition_ids,
)
from tests.support.stack import Stack

QUESTION = build_temporal_question()


def test_export_and_its_split_give_the_same_version(harness):
    export = harness.write_export()
    version = harness.release_source(export, question=QUESTION, rerun=RerunPolicy.FROZEN)
    assert read_partition_ids(version) == (build_id_range(1, 60), build_id_range(61, 120))
    assert not (version.directory / "evaluation/goldstandard.csv").exists()
    assert harness.release_source(harness.write_split(), question=QUESTION) == version
    assert harness.server_client.announcements == [
        ("v1", None, RerunPolicy.FROZEN),
        ("v1", None, RerunPolicy.RETRAIN),
    ]


def test_check_only_release_reports_the_change_and_stores_nothing(harness):
    harness.release_source(harness.write_export(), question=QUESTION)
    initial_paths = harness.list_store_paths()
    new_records = [build_record(CONDITION_TABLE, person_id, 777, 0) for person_id in range(1, 76)]
    export = harness.write_export(150, new_records)
    assert harness.release_source(export, question=QUESTION, check_only=True).name == "v2"
    assert harness.list_store_paths() == initial_paths
    assert len(harness.server_client.announcements) == 1
    assert (harness.comparison.evaluation.people, harness.summary.evaluation.people) == (60, 90)
    drift = harness.comparison.drift
    assert (drift.new_concepts, drift.lost_concepts) == (1, 0)
    assert [(shift.concept, shift.before, shift.after) for shift in drift.largest_shifts] == [
        (f"{CONDITION_TABLE} 777", 0, 0.5)
    ]


@pytest.mark.parametrize("damage", ["has changed", "is missing", "was added"])
def test_damaged_version_fails_its_integrity_check(harness, damage):
    version = harness.release_source(harness.write_export(), question=QUESTION)
    version.verify_integrity()
    path = version.directory / "evaluation/person.csv"
    if damage == "has changed":
        original_status = path.stat()
        path.chmod(0o644)
        path.write_text(path.read_text().replace("1970", "1971"))
        os.utime(path, ns=(original_status.st_atime_ns, original_status.st_mtime_ns))
    elif damage == "is missing":
        path.unlink()
    else:
        path.with_name(".labels").write_text("")
    with pytest.raises(PlatformError, match=damage):
        version.verify_integrity()


@pytest.mark.parametrize(("step", "expected_version_count"), [("splitting", 1), ("announcing", 2)])
def test_killed_release_leaves_the_old_version_intact_and_can_be_retried(
    harness, step, expected_version_count
):
    first_version = harness.release_source(harness.write_export(), question=QUESTION)
    export = harness.write_export(150)
    command = [sys.executable, "-m", release_harness.__name__, harness.directory, step]
    assert subprocess.run(command, cwd=ROOT, check=False).returncode == -signal.SIGKILL
    versions = harness.store.list_versions("c")
    assert versions[0] == first_version
    assert len(versions) == expected_version_count
    for version in versions:
        version.verify_integrity()
    harness.release_source(export, question=QUESTION).verify_integrity()
    assert harness.server_client.announced_names == ["v1", "v2"]
    assert not list(harness.store.root.glob(".housecall-*"))


def test_command_releases_to_a_server_and_prints_the_change(harness, tmp_path):
    question_path = tmp_path / "q.toml"
    question_path.write_text(build_question_toml(f"split.evaluate_from = {get_date(61)}"))
    with Stack(tmp_path).start_services() as stack:
        dry_run_split = harness.write_split(71, person_count=110)
        stack.create_challenge(dry_run_split=dry_run_split, hidden_split=None)
        command = ("data", "release", harness.write_export(), "--question", question_path)
        result = stack.operator(*command, "--phase=last", expected_exit_code=1)
        assert "has no phase last" in result.stderr
        release = stack.operator.run_json(*command, "--rerun=none")
        assert (release["name"], release["evaluation"]) == ("v1", {"people": 60, "cases": 20})
        harness.write_export(150)
        stdout = stack.operator(*command, "--dry-run").stdout
        assert "Evaluation: +30 people, +10 cases" in stdout
        assert "v2 would be released" in stdout
        assert stack.organizer.run_json("leaderboard")["version"] == "v1"
