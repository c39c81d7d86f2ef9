"""A backup or a restore that is killed leaves no copy of the data, and can be retried."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from housecall_core import backup_archive, backup_restore
from housecall_core.errors import InputError
from tests.support.stack import wait_until

ENTRY_NAMES = ["audit.jsonl", "results", "versions"]

# The script sends itself a signal: after it has archived or extracted every file, or at a rename.
INTERRUPTED_SCRIPT = """
import os, pathlib, sys
from housecall_core import backup_archive, backup_restore
signal_number, step, source, target = sys.argv[1:]
source, target = pathlib.Path(source), pathlib.Path(target)
rename, renamed_paths = pathlib.Path.rename, []

def send_signal():
    os.kill(os.getpid(), int(signal_number))

def rename_and_count(path, destination):
    renamed_paths.append(rename(path, destination))
    if step == f"rename {len(renamed_paths)}":
        send_signal()

pathlib.Path.rename = rename_and_count
if step == "archive":
    with backup_archive.create_backup(target, "site", source_directory=source) as writer:
        writer.add_files(source, os.listdir(source))
        send_signal()
with backup_restore.extract_backup(source, target):
    if step == "extract":
        send_signal()
"""


def run_until_signal(step, source_directory, target_directory, signal_number=signal.SIGKILL):
    arguments = [str(int(signal_number)), step, source_directory, target_directory]
    result = subprocess.run([sys.executable, "-c", INTERRUPTED_SCRIPT, *arguments], check=False)
    assert result.returncode == -signal_number


def read_files(directory):
    return {
        path.relative_to(directory): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file()
    }


def create_backup(store_directory, backup_directory):
    with backup_archive.create_backup(
        backup_directory, "site", source_directory=store_directory
    ) as writer:
        writer.add_files(store_directory, ENTRY_NAMES)


def restore_backup(backup_directory, target_directory):
    with backup_restore.extract_backup(backup_directory, target_directory):
        pass


@pytest.fixture
def store_directory(tmp_path):
    for name in ("audit.jsonl", "results/log.txt", "versions/person.csv"):
        path = tmp_path / "site" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    return tmp_path / "site"


@pytest.fixture
def backup_directory(store_directory, tmp_path):
    create_backup(store_directory, tmp_path / "backup")
    return tmp_path / "backup"


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_killed_backup_leaves_no_file(store_directory, tmp_path, signal_number):
    run_until_signal("archive", store_directory, tmp_path / "backups/first", signal_number)
    wait_until(lambda: not any((tmp_path / "backups").iterdir()), timeout_seconds=20)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_killed_restore_leaves_no_file(backup_directory, tmp_path, signal_number):
    run_until_signal("extract", backup_directory, tmp_path / "new", signal_number)
    wait_until(lambda: not any((tmp_path / "new").iterdir()), timeout_seconds=20)


@pytest.mark.parametrize(
    "steps", [["extract"], ["rename 1"], ["rename 3"], ["rename 2", "rename 1"]], ids=str
)
def test_killed_restore_can_be_retried_at_once(store_directory, backup_directory, tmp_path, steps):
    for step in steps:
        run_until_signal(step, backup_directory, tmp_path / "new")
    restore_backup(backup_directory, tmp_path / "new")
    wait_until(lambda: len(list((tmp_path / "new").iterdir())) == len(ENTRY_NAMES))
    assert read_files(tmp_path / "new") == read_files(store_directory)


@pytest.mark.parametrize("changed_name", ["audit.jsonl", "results/new.txt", "hidden-runs.txt"])
def test_retry_keeps_a_store_that_changed_after_the_killed_restore(
    backup_directory, tmp_path, changed_name
):
    run_until_signal("rename 3", backup_directory, tmp_path / "new")
    (tmp_path / "new" / changed_name).write_text("written after the restore")
    with pytest.raises(InputError, match=f"already holds {Path(changed_name).parts[0]}"):
        restore_backup(backup_directory, tmp_path / "new")
    assert (tmp_path / "new" / changed_name).read_text() == "written after the restore"


def test_restore_keeps_a_file_that_was_written_during_the_extraction(backup_directory, tmp_path):
    with (
        pytest.raises(InputError, match=r"already holds audit\.jsonl"),
        backup_restore.extract_backup(backup_directory, tmp_path / "new"),
    ):
        (tmp_path / "new/audit.jsonl").write_text("written by a worker")
    assert read_files(tmp_path / "new") == {Path("audit.jsonl"): b"written by a worker"}


def test_restore_does_not_disturb_a_restore_in_progress(
    store_directory, backup_directory, tmp_path
):
    with (
        backup_restore.extract_backup(backup_directory, tmp_path / "new"),
        pytest.raises(InputError, match="Another command is writing"),
    ):
        restore_backup(backup_directory, tmp_path / "new")
    assert read_files(tmp_path / "new") == read_files(store_directory)


@pytest.mark.parametrize(
    ("backup_name", "restore_name"),
    [(".housecall-tmp-abcd1234",) * 2, (".old.partial-0a1b2c3d", ".restoring-0a1b2c3d")],
    ids=["after a power failure", "of release 0.3.0"],
)
def test_next_command_deletes_an_abandoned_copy(
    store_directory, tmp_path, backup_name, restore_name
):
    for directory in (tmp_path / "backups" / backup_name, tmp_path / "new" / restore_name):
        directory.mkdir(parents=True)
        (directory / "files.tar").write_text("person_id")
    create_backup(store_directory, tmp_path / "backups/next")
    assert list((tmp_path / "backups").iterdir()) == [tmp_path / "backups/next"]
    restore_backup(tmp_path / "backups/next", tmp_path / "new")
    assert read_files(tmp_path / "new") == read_files(store_directory)
