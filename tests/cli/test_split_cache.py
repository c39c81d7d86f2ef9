"""The cache of the synthetic data that `housecall test` has prepared."""

import shutil

import pytest

from housecall_cli import local_data, split_cache
from housecall_core.contract import Contract
from housecall_worker.releases.finalize import copy_split_to_version
from housecall_worker.store.data_version import DataVersion


@pytest.fixture(scope="module")
def prepared_directory(small_split, tmp_path_factory):
    directory = tmp_path_factory.mktemp("prepared") / "version"
    return copy_split_to_version(
        small_split, directory, synthetic=True, for_dry_runs=True, log_progress=lambda _: None
    ).directory


@pytest.fixture
def count_preparations(prepared_directory, tmp_path, monkeypatch):
    """Return a function that opens a version, and returns how often it had to prepare data."""
    calls = []

    def write_version(*arguments):
        calls.append(arguments)
        return DataVersion.from_directory(shutil.copytree(prepared_directory, arguments[-1]))

    monkeypatch.setattr(local_data, "_copy_split", write_version)
    monkeypatch.setattr(local_data, "_generate_version", write_version)

    def open_version(*, user_split=None, challenge_split=None, contract=Contract.COVID):
        calls.clear()
        shutil.rmtree(tmp_path / "temporary", ignore_errors=True)
        with local_data.open_test_version(
            user_split=user_split,
            challenge_split=challenge_split,
            contract=contract,
            home_directory=tmp_path / "home",
            temporary_directory=tmp_path / "temporary",
        ) as version:
            version.verify_integrity()
        return len(calls)

    return open_version


def test_version_is_reused_until_its_source_or_the_code_changes(
    count_preparations, tmp_path, monkeypatch
):
    for options in (
        {},
        {"contract": Contract.MORTALITY},
        {"challenge_split": tmp_path / "aaa"},
        {"challenge_split": tmp_path / "bbb"},
    ):
        assert [count_preparations(**options), count_preparations(**options)] == [1, 0]
    monkeypatch.setattr(split_cache.metadata, "version", lambda _name: "upgraded")
    assert count_preparations(challenge_split=tmp_path / "bbb") == 1
    assert len(list(tmp_path.glob("home/test-data/version-*"))) == split_cache.MAX_ENTRY_COUNT


def test_code_digest_covers_a_packages_data_files(tmp_path, monkeypatch):
    (tmp_path / "generator_package").mkdir()
    (tmp_path / "generator_package/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(split_cache, "_PACKAGE_NAMES", ["generator_package"])
    digests = set()
    for text in ("rate = 1", "rate = 2"):
        (tmp_path / "generator_package/world.toml").write_text(text)
        digests.add(split_cache.compute_code_digest())
    assert len(digests) == 2


def test_changed_file_is_prepared_again(count_preparations, tmp_path):
    count_preparations()
    (path,) = tmp_path.glob("home/test-data/version-*/training/person.csv")
    path.chmod(0o644)
    path.write_text("person_id\n")
    assert [count_preparations(), count_preparations()] == [1, 0]


def test_users_split_is_never_cached(count_preparations, small_split, tmp_path):
    options = {"user_split": small_split, "challenge_split": small_split}
    assert [count_preparations(**options), count_preparations(**options)] == [1, 1]
    assert not (tmp_path / "home").exists()
