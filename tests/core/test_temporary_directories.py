import os
import signal
import subprocess
import sys

import pytest

from housecall_core.temporary_directories import (
    create_temporary_directory,
    remove_abandoned_directories,
)
from tests.support.stack import wait_until

WRITER_SCRIPT = """
import pathlib, signal, sys
from housecall_core.temporary_directories import create_temporary_directory
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup, the signal is inherited as ignored.
with create_temporary_directory(pathlib.Path(sys.argv[1])) as directory:
    (directory / "unreadable").mkdir()
    (directory / "unreadable/person.csv").write_text("person_id")
    (directory / "unreadable").chmod(0)
    print("written", flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM, signal.SIGHUP])
def test_directory_is_deleted_when_a_signal_ends_the_process_group(tmp_path, signal_number):
    with subprocess.Popen(
        [sys.executable, "-c", WRITER_SCRIPT, tmp_path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        assert process.stdout.readline() == b"written\n"
        remove_abandoned_directories(tmp_path)
        assert len(list(tmp_path.glob("*/contents/unreadable"))) == 1
        os.killpg(process.pid, signal_number)
        wait_until(lambda: not any(tmp_path.iterdir()))


def test_next_directory_deletes_abandoned_directories_and_nothing_else(tmp_path):
    for name in (".housecall-tmp-unlocked", ".housecall-tmp-half-deleted", "other"):
        (tmp_path / name / "contents").mkdir(parents=True)
    (tmp_path / ".housecall-tmp-unlocked/lock").touch()
    (tmp_path / ".housecall-tmp-link").symlink_to("other")
    with create_temporary_directory(tmp_path) as first_directory:
        with create_temporary_directory(tmp_path) as second_directory:
            assert first_directory.stat().st_mode & 0o777 == 0o700
        assert first_directory.exists() and not second_directory.exists()
    assert sorted(path.name for path in tmp_path.iterdir()) == [".housecall-tmp-link", "other"]
    assert (tmp_path / "other/contents").exists()
