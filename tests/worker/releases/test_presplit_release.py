"""Releasing data that is already split, as real data unless a test says otherwise."""

import shutil
import stat

import pytest

from housecall_core.errors import InputError
from housecall_worker.egress.client import RequestRejectedError, ServerUnavailableError
from housecall_worker.releases.retirement import purge_version
from tests.support.release_harness import ReleaseHarness


class PresplitHarness(ReleaseHarness):
    """Releases an editable copy of a split."""

    def __init__(self, directory, split_directory):
        super().__init__(directory)
        self.split_directory = shutil.copytree(split_directory, directory / "split")

    def release_split(self, *, synthetic=False, **options):
        return self.release_source(self.split_directory, synthetic=synthetic, **options)

    def get_split_error(self, **options):
        """Return the message of a release that must fail and leave no table in the store."""
        initial_paths = set(self.store.root.rglob("*.csv"))
        with pytest.raises(InputError) as error_info:
            self.release_split(**options)
        assert set(self.store.root.rglob("*.csv")) == initial_paths
        return str(error_info.value)

    def edit_file(self, name, edit_lines):
        path = self.split_directory / name
        path.write_text("".join(edit_lines(path.read_text().splitlines(keepends=True))))


def drop_last_line(lines):
    return lines[:-1]


@pytest.fixture
def harness(tmp_path, small_split):
    return PresplitHarness(tmp_path, small_split)


def test_evaluation_directory_has_no_labels_deaths_or_unknown_files(harness):
    evaluation_directory = harness.split_directory / "evaluation"
    for name in ("goldstandard_old.csv", "death.csv", "condition_era.csv"):
        shutil.copy(evaluation_directory / "goldstandard.csv", evaluation_directory / name)
    (evaluation_directory / "person.csv").rename(evaluation_directory / "PERSON.csv")
    version = harness.release_split()
    file_names = {path.name for path in (version.directory / "evaluation").iterdir()}
    assert "person.csv" in file_names
    assert not any(name.startswith(("gold", "death", "condition_era")) for name in file_names)
    assert "Left out evaluation/goldstandard_old.csv" in "".join(harness.progress_messages)
    assert stat.S_IMODE(harness.store.root.stat().st_mode) == 0o700


def test_changed_data_is_a_new_version_and_unchanged_data_is_not(harness):
    first_version = harness.release_split()
    assert harness.release_split() == first_version
    harness.edit_file("training/measurement.csv", drop_last_line)
    assert "cannot change" in harness.get_split_error(name="v1")
    assert harness.release_split().name == "v2"


def test_earlier_split_is_released_again_as_a_new_version(harness):
    table_path = harness.split_directory / "training/measurement.csv"
    original_content = table_path.read_bytes()
    harness.release_split()
    harness.edit_file("training/measurement.csv", drop_last_line)
    harness.release_split()
    table_path.write_bytes(original_content)
    assert "Use a new name" in harness.get_split_error(name="v1")
    assert harness.release_split().name == "v3"


def test_release_can_be_retried_after_the_server_was_unavailable(harness):
    harness.server_client.error = ServerUnavailableError("down")
    with pytest.raises(ServerUnavailableError):
        harness.release_split()
    harness.server_client.error = None
    harness.release_split()
    assert harness.server_client.announced_names == ["v1"]


def test_release_that_the_server_rejects_is_rolled_back(harness):
    harness.server_client.error = RequestRejectedError("not your challenge")
    assert harness.get_split_error() == "not your challenge"


def test_real_data_cannot_be_released_for_dry_runs(harness):
    assert "--synthetic" in harness.get_split_error(for_dry_runs=True)
    harness.release_split()
    for partition in ("training", "evaluation"):
        for name in ("person.csv", "goldstandard.csv"):
            harness.edit_file(f"{partition}/{name}", drop_last_line)
    message = harness.get_split_error(for_dry_runs=True, synthetic=True)
    assert "were released as real data" in message


def test_person_in_both_partitions_is_rejected(harness):
    training_people = (harness.split_directory / "training/person.csv").read_text()
    training_row = training_people.splitlines(keepends=True)[1]
    harness.edit_file("evaluation/person.csv", lambda lines: [*lines, training_row])
    assert "in both partitions" in harness.get_split_error()


@pytest.mark.parametrize(
    ("name", "edit_lines", "expected_message"),
    [
        ("evaluation/goldstandard.csv", lambda lines: lines[:20], "needs 11 of each"),
        ("evaluation/person.csv", drop_last_line, "who are not in"),
        ("training/measurement.csv", lambda lines: lines[1:], "header"),
    ],
)
def test_split_that_cannot_be_scored_is_rejected(harness, name, edit_lines, expected_message):
    harness.edit_file(name, edit_lines)
    assert expected_message in harness.get_split_error()


def test_error_names_the_missing_partition_directory(harness):
    shutil.rmtree(harness.split_directory / "evaluation")
    assert "no directory named evaluation" in harness.get_split_error()


def test_purged_real_version_blocks_only_its_own_patients_as_synthetic_data(harness):
    purge_version(harness.store, harness.server_client, "c", harness.release_split())
    options = {"synthetic": True, "for_dry_runs": True}
    assert "were released as real data" in harness.get_split_error(**options)
    assert harness.release_source(harness.write_split(), **options).name == "dry-run-1"
