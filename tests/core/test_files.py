import errno
import os
import re
import stat
from pathlib import Path

import pytest

from housecall_core.errors import InputError
from housecall_core.files import (
    check_absent_or_empty,
    is_absent_or_empty,
    is_directory,
    is_regular_file,
    path_exists,
    write_atomically,
)
from tests.support.paths import ROOT


@pytest.mark.parametrize(("options", "expected_mode"), [({}, 0o600), ({"mode": 0o644}, 0o644)])
def test_write_replaces_content_and_mode(tmp_path, options, expected_mode):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    path.chmod(0o666)
    write_atomically(path, b"new", **options)
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"new", expected_mode)
    assert list(tmp_path.iterdir()) == [path]


def test_file_is_synced_before_the_rename_and_its_directory_after(tmp_path, monkeypatch):
    path = tmp_path / "file"
    syncs = []

    def record_sync(descriptor):
        file_type = "directory" if stat.S_ISDIR(os.fstat(descriptor).st_mode) else "file"
        syncs.append((file_type, path.exists()))

    monkeypatch.setattr(os, "fsync", record_sync)
    write_atomically(path, b"new")
    assert syncs == [("file", False), ("directory", True)]


def test_failed_write_keeps_the_old_content_and_leaves_no_temporary_file(tmp_path, monkeypatch):
    def raise_disk_full(_descriptor):
        raise OSError("No space left on device")

    path = tmp_path / "file"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        write_atomically(path, b"new")
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_absent_and_empty_directories_are_accepted(tmp_path):
    for path in (tmp_path, tmp_path / "absent"):
        assert is_absent_or_empty(path)
        check_absent_or_empty(path)


def test_file_and_non_empty_directory_are_rejected(tmp_path):
    (tmp_path / ".hidden").touch()
    for path in (tmp_path, tmp_path / ".hidden"):
        assert not is_absent_or_empty(path)
        with pytest.raises(InputError, match="already exists and is not empty"):
            check_absent_or_empty(path)


def test_path_predicates_distinguish_files_directories_and_absent_paths(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    paths = [tmp_path / name for name in (".", "file", "absent", "file/child", "loop")]
    assert [path_exists(path) for path in paths] == [True, True, False, False, False]
    assert [is_regular_file(path) for path in paths] == [False, True, False, False, False]
    assert [is_directory(path) for path in paths] == [True, False, False, False, False]


@pytest.mark.parametrize("predicate", [path_exists, is_regular_file, is_directory])
@pytest.mark.parametrize("error_number", [errno.EIO, errno.EACCES])
def test_an_io_error_is_not_reported_as_an_absent_path(predicate, error_number, tmp_path):
    class UnreadablePath(Path):
        def stat(self):
            raise OSError(error_number, "stat failed")

    with pytest.raises(OSError, match="stat failed"):
        predicate(UnreadablePath(tmp_path))


def test_site_code_does_not_use_the_pathlib_predicates_that_hide_io_errors():
    sources = [*ROOT.glob("worker/**/*.py"), *ROOT.glob("core/**/*.py")]
    pattern = re.compile(r"\.(exists|is_file|is_dir)\(\)")
    assert sources
    assert [path for path in sources if pattern.search(path.read_text())] == []
