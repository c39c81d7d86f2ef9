"""Advisory file locks. Each open file has its own lock, so one process can test contention."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from housecall_core.file_locks import acquire_file_lock


def try_lock(path, **options):
    with acquire_file_lock(path, **options) as is_acquired:
        return is_acquired


@pytest.mark.parametrize("is_first_shared", [False, True])
@pytest.mark.parametrize("is_second_shared", [False, True])
def test_only_shared_locks_are_compatible(tmp_path, is_first_shared, is_second_shared):
    with acquire_file_lock(tmp_path / "lock", shared=is_first_shared):
        is_acquired = try_lock(tmp_path / "lock", shared=is_second_shared, blocking=False)
    assert is_acquired == (is_first_shared and is_second_shared)


def test_blocking_lock_waits_for_the_holder(tmp_path):
    with ThreadPoolExecutor() as executor:
        with acquire_file_lock(tmp_path / "lock"):
            future = executor.submit(try_lock, tmp_path / "lock")
            assert not wait([future], timeout=0.1).done
        assert future.result(timeout=30)


def test_exception_releases_the_lock_and_the_file_is_not_truncated(tmp_path):
    path = tmp_path / "lock"
    path.write_text("content")
    with pytest.raises(RuntimeError), acquire_file_lock(path):
        raise RuntimeError
    assert try_lock(path, blocking=False)
    assert path.read_text() == "content"
