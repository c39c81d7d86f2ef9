"""A database written by the first release keeps working after its migration."""

import numpy as np
from alembic import command
from sqlalchemy import MetaData, select

from housecall_server.infrastructure.database import Database, build_alembic_config
from tests.support.images import compute_digest
from tests.support.server_harness import START_TIME, ApiClient, ServerHarness, WorkerClient

TOKEN = "hc_site_released"


def build_released_rows():
    """Return each table's rows in ID order, since the database assigns the IDs."""
    version = {
        "digest": compute_digest(b"v"),
        "released_at": START_TIME,
        "rerun": "retrain",
        "scores_seen": 0,
    }
    version |= dict.fromkeys(("final", "sealed", "withdrawn", "purged"), False)
    hidden_version = version | {"name": "v1", "synthetic": False, "for_dry_runs": False}
    submission = {"team_id": 1, "bundled_model": "m", "description": "", "submitted_at": START_TIME}
    run = {"site_id": 2, "version_id": 2, "kind": "hidden", "faults": 0, "hold_seconds": 900}
    run |= {"rerun": False, "cancelled": False}
    resamples = np.full(1000, 800_000, "<i4").tobytes()
    return {
        "site": [
            {"name": name, "platform": "linux/amd64", "hold_seconds": 900} for name in ("a", "b")
        ],
        "challenge": [
            {"name": name, "site_id": site_id, "rules": {"name": name, "title": "T", "site": site}}
            for name, site_id, site in (("other", 1, "a"), ("c", 2, "b"))
        ],
        "data_version": [
            hidden_version | {"challenge_id": 1},
            hidden_version | {"challenge_id": 2},
        ],
        "team": [{"challenge_id": 2, "name": "Old", "slug": "old", "baseline": True}],
        "token": [{"digest": compute_digest(TOKEN.encode())[7:], "role": "site", "site_id": 2}],
        "submission": [submission | {"dry_run_only": False, "chosen": False}] * 2,
        "run": [
            run
            | {
                "name": "a" * 24,
                "submission_id": 1,
                "state": "scored",
                "shown_ended_at": START_TIME,
            }
            | {"attempt": 1, "charged": True},
            run
            | {"name": "b" * 24, "submission_id": 2, "state": "queued"}
            | {"attempt": 0, "charged": False},
        ],
        "score": [
            {"run_id": 1, "auroc": 800_000, "auprc": 300_000}
            | {"auroc_resamples": resamples, "auprc_resamples": resamples}
        ],
    }


def test_a_released_database_keeps_every_row_its_leaderboard_and_its_queue(settings):
    settings.server_directory.mkdir()
    old_database, schema = Database(settings.resolved_database_url), MetaData()
    with old_database.open_write_session() as session:
        command.upgrade(build_alembic_config(connection := session.connection()), "0001")
        schema.reflect(connection)
        for table, rows in build_released_rows().items():
            for row in rows:
                connection.execute(schema.tables[table].insert(), row)

    def read_all_rows(database):
        with database.open_read_session() as session:
            tables = [schema.tables[name] for name in build_released_rows()]
            kept_columns = [
                [column for column in table.c if column.name != "auprc_resamples"]
                for table in tables
            ]
            return [
                session.connection().execute(select(*columns).order_by(columns[0])).all()
                for columns in kept_columns
            ]

    initial_rows = read_all_rows(old_database)
    old_database.engine.dispose()
    server = ServerHarness(settings)
    assert read_all_rows(server.database) == initial_rows
    with server.run_server():
        server.anonymous_client = ApiClient(server)
        assert server.list_names_and_aurocs() == [("Old", 0.8)]
        assert server.list_leaderboard_entries()[0]["auprc_ci"] == [0.8, 0.8]
        worker = WorkerClient(server, token=TOKEN)
        worker.report_scores(worker.start_run("hidden"), 0.9)
        server.advance_clock(minutes=30)
        assert server.list_names_and_aurocs(site="b") == [("Old", 0.9)]
