"""What the members, pending teams and workers of a 0.3.0 database may do after its migration."""

from alembic import command
from sqlalchemy import MetaData

from housecall_server.accounts.tokens import compute_sha256_hex
from housecall_server.infrastructure.database import Database, build_alembic_config
from tests.support.images import compute_digest
from tests.support.server_harness import START_TIME, ApiClient, ServerHarness, WorkerClient


def build_released_rows():
    """Return an approved team and a pending team, each with a member and a queued dry run."""
    version = {"challenge_id": 1, "site_id": 1, "name": "dry", "digest": compute_digest(b"v")}
    version |= {"synthetic": True, "for_dry_runs": True, "released_at": START_TIME}
    version |= dict.fromkeys(("final", "sealed", "withdrawn", "purged"), False)
    worker = {"site_id": 1, "name": "w", "host": "h", "slots": 1, "hold_seconds": 900}
    worker |= {"takes_dry": True, "takes_hidden": False, "sandboxed": True}
    account = {"password_hash": "", "registered_at": START_TIME, "wants_results": True}
    submission = {"image": compute_digest(b"i"), "description": "", "submitted_at": START_TIME}
    submission |= {"dry_run_only": True, "chosen": False}
    run = {"site_id": 1, "version_id": 1, "kind": "dry", "state": "queued", "hold_seconds": 0}
    run |= {"attempt": 0, "faults": 0, "rerun": False, "cancelled": False, "charged": False}
    rows = [
        ("site", {"name": "local", "platform": "linux/amd64", "hold_seconds": 900}),
        ("challenge", {"name": "c", "site_id": 1, "rules": {"name": "c", "title": "T"}}),
        ("data_version", version | {"rerun": "retrain"}),
        ("worker", worker),
        ("token", {"digest": compute_sha256_hex("site"), "role": "site", "site_id": 1}),
    ]
    for row_id, status in enumerate(["pending", "approved"], start=1):
        team = {"challenge_id": 1, "name": status, "slug": status, "standing": status}
        membership = {"account_id": row_id, "team_id": row_id}
        rows += [
            ("account", account | {"email": f"{status}@example.org", "name": status}),
            ("team", team | {"baseline": False}),
            ("member", membership | {"challenge_id": 1, "terms": "", "accepted_at": START_TIME}),
            ("token", membership | {"digest": compute_sha256_hex(status), "role": "team"}),
            ("submission", submission | {"team_id": row_id}),
            ("run", run | {"name": str(row_id) * 24, "submission_id": row_id}),
        ]
    return rows


def test_members_stay_approved_and_only_approved_teams_keep_their_dry_runs(settings):
    settings.server_directory.mkdir()
    old_database, schema = Database(settings.resolved_database_url), MetaData()
    with old_database.open_schema_transaction() as connection:
        command.upgrade(build_alembic_config(connection), "0006")
        schema.reflect(connection)
        for table, row in build_released_rows():
            connection.execute(schema.tables[table].insert(), row)

    with ServerHarness(settings).run_server() as server:
        pending_member, approved_member, site = (
            ApiClient(server, token) for token in ("pending", "approved", "site")
        )
        assert approved_member("GET", "/api/me/can-submit?dry_run_only=true").status_code == 204
        assert pending_member("GET", "/api/me/can-submit?dry_run_only=true").status_code == 403
        # A dry-run worker that is still running with the site's token gets no more runs.
        assert site("POST", "/api/site/claim", {"worker": "w"}).status_code == 409
        assert WorkerClient(server, token="site").claim_run()["submission"] == 2
        assert pending_member.request_json("GET", "/api/submissions/1")["state"] == "cancelled"
