"""Backup and restore of a server and of a site store."""

import gzip
import json
import os
import secrets
import stat
import threading
from datetime import datetime
from pathlib import Path

import psycopg
import pytest
from sqlalchemy import make_url

from housecall_core import backup_archive
from housecall_core.errors import InputError
from housecall_core.units import BYTES_PER_MB
from housecall_data.splitting.partition_size import PartitionSize
from housecall_server.audit import listeners
from housecall_server.backups import dump
from housecall_server.backups import service as backup_service
from housecall_server.infrastructure.database import Database
from housecall_server.registry import garbage_collection
from housecall_server.settings import ServerSettings
from housecall_worker.store import backup as store_backup
from housecall_worker.store.data_version import DataVersionMetadata, compute_file_sha256
from housecall_worker.store.site_store import SiteStore
from tests.support.images import compute_digest
from tests.support.paths import ROOT
from tests.support.server_fixtures import on_sqlite
from tests.support.server_harness import (
    START_TIME,
    ApiClient,
    ServerHarness,
    TeamClient,
    WorkerClient,
)
from tests.support.stack import CliUser

# A database dump at revision 0001, and the API responses that its server gave.
REVISION_0001_DIRECTORY = ROOT / "tests/server/migrations/revision_0001"


@pytest.fixture(params=["into sqlite", "into postgresql"])
def target_settings(request, tmp_path_factory):
    """Yield the settings of a second, empty server to restore into."""
    home_directory = tmp_path_factory.mktemp("target")
    if request.param == "into sqlite":
        yield ServerSettings(home=home_directory)
        return
    admin_url = os.environ.get("TEST_POSTGRES_URL")
    if not admin_url:
        pytest.skip("PostgreSQL tests: TEST_POSTGRES_URL is not set")
    url = make_url(admin_url).set(database=f"restored_{secrets.token_hex(6)}")
    with psycopg.connect(admin_url, autocommit=True) as admin_connection:
        admin_connection.execute(f"CREATE DATABASE {url.database}")
        database_url = url.render_as_string(hide_password=False)
        yield ServerSettings(home=home_directory, database_url=database_url)
        admin_connection.execute(f"DROP DATABASE {url.database} WITH (FORCE)")


def list_dump_lines(database):
    with database.open_read_session() as session:
        return list(dump.iterate_dump_lines(session))


def verify_and_restore_server(settings, backup_directory):
    manifest = backup_archive.verify_backup(backup_directory)
    backup_service.restore_server(settings, backup_directory, manifest)


def test_restored_server_has_the_same_rows_and_leaderboards_and_accepts_submissions(
    server, settings, target_settings, tmp_path
):
    teams = TeamClient(server, "Å"), TeamClient(server, "B")
    for seed, team in enumerate(teams):
        server.submit_and_score(team, 0.7 + seed / 100, seed=seed)
    listeners.record_ended_runs(server.database)
    backup_service.back_up_server(settings, tmp_path / "backup")
    verify_and_restore_server(target_settings, tmp_path / "backup")
    restored_server = ServerHarness(target_settings)
    restored_server.now = server.now
    assert sorted(list_dump_lines(restored_server.database)) == sorted(
        list_dump_lines(server.database)
    )
    with restored_server.run_server():
        restored_server.anonymous_client = ApiClient(restored_server)
        assert restored_server.list_leaderboard_entries() == server.list_leaderboard_entries() != []
        team = teams[0]
        team.server = restored_server
        restored_server.worker = WorkerClient(restored_server, token=server.site.token)
        response = team("GET", f"{team.repository_path}/blobs/{compute_digest(team.image.layer)}")
        assert response.content == team.image.layer
        assert restored_server.submit_and_score(team, 0.9) == 3
        assert restored_server.list_leaderboard_entries()[0]["auroc"] == 0.9


def test_backup_during_pushes_and_pruning_contains_every_referenced_blob(
    server, settings, tmp_path
):
    team, stop_event = TeamClient(server, "A"), threading.Event()
    backup_directories = [tmp_path / f"backup{index}" for index in range(5)]

    def push_and_prune_images():
        while not stop_event.is_set():
            team.push_image()
            team.request_json("POST", "/api/me/storage/prune")

    thread = threading.Thread(target=push_and_prune_images)
    thread.start()
    try:
        for backup_directory in backup_directories:
            assert backup_service.back_up_server(settings, backup_directory).warnings == []
    finally:
        stop_event.set()
        thread.join()
    for index, backup_directory in enumerate(backup_directories):
        restored_settings = ServerSettings(home=tmp_path / f"restored{index}")
        verify_and_restore_server(restored_settings, backup_directory)
        with (
            Database.open_existing(restored_settings.resolved_database_url) as database,
            database.open_read_session() as session,
        ):
            referenced_digests = garbage_collection.get_referenced_digests(session)
        blob_paths = restored_settings.server_directory.glob("blobs/*")
        assert referenced_digests <= {compute_digest(path.read_bytes()) for path in blob_paths}


def test_database_of_revision_0001_migrates_with_its_leaderboards_and_tokens(target_settings):
    expected = json.loads((REVISION_0001_DIRECTORY / "shown.json").read_text())
    target_settings.server_directory.mkdir()
    with (
        gzip.open(REVISION_0001_DIRECTORY / "database.jsonl.gz") as dump_file,
        Database(target_settings.resolved_database_url).open_schema_transaction() as connection,
    ):
        dump.load_dump(connection, dump_file)
    server = ServerHarness(target_settings)
    server.now = datetime.fromisoformat(expected["now"])
    with server.run_server():
        server.anonymous_client = ApiClient(server)
        for version_name, expected_entries in expected["boards"].items():
            entries = server.list_leaderboard_entries(version=version_name)
            keys = expected_entries[0].keys()
            assert [{key: entry[key] for key in keys} for entry in entries] == expected_entries
        for role, token in expected["tokens"].items():
            assert ApiClient(server, token).request_json("GET", "/api/me")["role"] == role
        team = ApiClient(server, expected["tokens"]["team"])
        assert team.request_json("GET", "/api/me")["quota"] == expected["quota"]
        log = team.request_json("GET", f"/api/submissions/{expected['failed']}/log")
        assert log["text"] == "a line\n"
        assert WorkerClient(server, token=expected["tokens"]["site"]).claim_run()["kind"] == "dry"


def test_restore_never_overwrites_a_server(server, settings, tmp_path):
    TeamClient(server, "A").push_image()
    backup_service.back_up_server(settings, tmp_path / "backup")
    original_lines = list_dump_lines(server.database)
    with pytest.raises(InputError, match="already holds blobs"):
        verify_and_restore_server(settings, tmp_path / "backup")
    same_database_settings = ServerSettings(
        home=tmp_path / "new", database_url=settings.resolved_database_url
    )
    with pytest.raises(InputError, match="is not empty"):
        verify_and_restore_server(same_database_settings, tmp_path / "backup")
    assert list(same_database_settings.server_directory.iterdir()) == []
    assert list_dump_lines(server.database) == original_lines


@on_sqlite
def test_server_restore_that_was_interrupted_while_moving_files_can_be_retried(
    server, settings, target_settings, tmp_path, monkeypatch
):
    image = TeamClient(server, "A").push_image()
    backup_service.back_up_server(settings, tmp_path / "backup")
    rename = Path.rename

    def rename_and_interrupt(path, target):
        rename(path, target)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", rename_and_interrupt)
        verify_and_restore_server(target_settings, tmp_path / "backup")
    verify_and_restore_server(target_settings, tmp_path / "backup")
    with Database.open_existing(target_settings.resolved_database_url) as database:
        assert sorted(list_dump_lines(database)) == sorted(list_dump_lines(server.database))
    blob_paths = target_settings.server_directory.glob("blobs/*")
    assert image.layer in [path.read_bytes() for path in blob_paths]


@on_sqlite
def test_commands_back_up_and_restore_a_server_and_warn_of_a_missing_blob(server, tmp_path):
    server.context.blob_store.get_blob_path(TeamClient(server, "A").push_image().digest).unlink()
    source_user, target_user = CliUser(tmp_path), CliUser(tmp_path / "other")
    assert "1 of the 3 blobs" in source_user("backup", tmp_path / "backup").stderr
    summary = target_user.run_json("restore", tmp_path / "backup")
    assert summary["folder"] == str(target_user.home / "server")
    assert target_user.run_json("audit", "verify") == source_user.run_json("audit", "verify")


@pytest.fixture
def store(tmp_path):
    """Return a site store whose stored model has each type of file that a container can create."""
    store = SiteStore(tmp_path / "site")
    version_directory = store.get_versions_directory("c") / "v1"
    model_directory = store.root / "results/c/v1/submission-1/trained"
    for directory in (
        version_directory,
        model_directory / "empty",
        store.get_work_directory("w"),
        store.layer_cache_directory,
    ):
        directory.mkdir(parents=True)
    (version_directory / "goldstandard.csv").write_text("person_id,status\n1,1\n")
    partition_size = PartitionSize(people=1, cases=1)
    metadata = DataVersionMetadata(
        synthetic=False,
        for_dry_runs=False,
        seed=1,
        files={"goldstandard.csv": compute_file_sha256(version_directory / "goldstandard.csv")},
        training=partition_size,
        evaluation=partition_size,
        released_at=START_TIME,
    )
    (version_directory / "version.json").write_text(metadata.model_dump_json())
    (store.get_work_directory("w") / "in-progress").touch()
    for temporary_name in ("releasing", ".housecall-1", ".audit.anchor", ".a1b2.part"):
        (store.root / temporary_name).touch()
    (tmp_path / "outside").write_text("not the store's")
    (model_directory / "link").symlink_to(tmp_path / "outside")
    (model_directory / os.fsdecode(b"-\xff\n")).write_text("weights")
    os.mkfifo(model_directory / "pipe")
    with (model_directory / "sparse").open("wb") as file:
        file.truncate(16_384 * BYTES_PER_MB)
    return store


def read_file_attributes(store_directory):
    """Return the mode, owner and size of each path among the data versions and run results."""
    stat_by_name = {
        str(path.relative_to(store_directory)): path.lstat() for path in store_directory.rglob("*")
    }
    return {
        name: (status.st_mode, status.st_uid, stat.S_ISREG(status.st_mode) and status.st_size)
        for name, status in stat_by_name.items()
        if name.startswith(("versions", "results"))
    }


def test_site_is_restored_completely_and_stays_private(store, tmp_path):
    backup_directory, restored_directory = tmp_path / "backup", tmp_path / "other/site"
    summary = CliUser(tmp_path).run_json("backup", backup_directory, "--site")
    assert (summary["format"], summary["kind"], summary["warnings"]) == (1, "site", [])
    assert summary["bytes"] < BYTES_PER_MB
    assert b"not the store's" not in (backup_directory / "files.tar").read_bytes()
    assert "patient data" in CliUser(tmp_path / "other")("restore", backup_directory).stdout
    assert read_file_attributes(restored_directory) == read_file_attributes(store.root)
    assert sorted(path.name for path in restored_directory.iterdir()) == ["results", "versions"]
    private_paths = [backup_directory, *backup_directory.iterdir(), restored_directory]
    assert [path.stat().st_mode & 0o077 for path in private_paths] == [0] * 4
    (version,) = SiteStore(restored_directory).list_versions()
    version.verify_integrity()
    with pytest.raises(InputError, match="already holds results"):
        store_backup.restore_site(restored_directory, backup_directory)


def test_each_step_reports_its_progress(store, tmp_path):
    progress_by_step = {}

    def record_progress(step, completed_bytes, total_bytes):
        progress_by_step[step] = completed_bytes, total_bytes

    backup_directory = tmp_path / "backup"
    store_backup.back_up_site(store.root, backup_directory, on_progress=record_progress)
    backup_archive.verify_backup(backup_directory, on_progress=record_progress)
    store_backup.restore_site(tmp_path / "new", backup_directory, on_progress=record_progress)
    tar_bytes = (backup_directory / "files.tar").stat().st_size
    assert progress_by_step == {
        "Writing files.tar": (tar_bytes, None),
        "Checking files.tar": (tar_bytes, tar_bytes),
        "Extracting": (0, None),
    }


def flip_one_bit(backup_directory):
    content = bytearray((backup_directory / "files.tar").read_bytes())
    content[2000] ^= 1
    (backup_directory / "files.tar").write_bytes(content)


@pytest.mark.parametrize(
    ("damage_backup", "expected_message"),
    [
        (flip_one_bit, "files.tar has changed"),
        (lambda path: (path / "files.tar").unlink(), "files.tar is missing"),
        (lambda path: (path / "backup.json").unlink(), "is not a backup"),
        (lambda path: (path / "backup.json").write_text("{"), "cannot be read"),
        (lambda path: (path / "backup.json").write_text('{"format": 2}'), "newer Housecall"),
    ],
)
def test_damaged_backup_is_rejected(store, tmp_path, damage_backup, expected_message):
    store_backup.back_up_site(store.root, tmp_path / "backup")
    damage_backup(tmp_path / "backup")
    with pytest.raises(InputError, match=expected_message):
        backup_archive.verify_backup(tmp_path / "backup")


def test_failed_backup_or_restore_leaves_no_patient_data(store, tmp_path):
    backup_directory = tmp_path / "backups/b"
    with (
        pytest.raises(KeyboardInterrupt),
        backup_archive.create_backup(
            backup_directory, "site", source_directory=store.root
        ) as writer,
    ):
        writer.add_files(store.root, ["versions"])
        raise KeyboardInterrupt
    assert list(backup_directory.parent.iterdir()) == []
    store_backup.back_up_site(store.root, backup_directory)
    tar_path = backup_directory / "files.tar"
    os.truncate(tar_path, tar_path.read_bytes().index(b"person_id"))
    with pytest.raises(InputError, match="tar could not"):
        store_backup.restore_site(tmp_path / "new", backup_directory)
    assert list((tmp_path / "new").iterdir()) == []


def test_backup_directory_must_be_new_and_outside_the_store(store, tmp_path):
    with pytest.raises(InputError, match="exists"):
        store_backup.back_up_site(store.root, tmp_path)
    with pytest.raises(InputError, match="is inside"):
        store_backup.back_up_site(store.root, store.root / "backup")


def test_backup_warns_of_a_modified_data_version(store, tmp_path):
    store.list_versions()[0].gold_standard_path.write_text("changed")
    manifest = store_backup.back_up_site(store.root, tmp_path / "backup")
    assert "goldstandard.csv has changed" in manifest.warnings[0]
