import json

import pytest
from sqlmodel import SQLModel, update

from housecall_cli.commands.audit import verify_audit_log
from housecall_core import audit_chain
from housecall_core.errors import InputError
from housecall_server.audit import listeners
from housecall_server.audit import log as audit_log
from housecall_server.models import runs
from housecall_server.models.challenges import DataVersion
from housecall_server.models.teams import Team
from tests.support.audit_samples import SAMPLE_AUDIT_RECORDS
from tests.support.server_fixtures import on_sqlite
from tests.support.server_harness import TeamClient, WorkerClient
from tests.support.stack import CliUser, wait_until
from tests.support.web_client import PASSWORD, WebClient


def read_verified_log(server):
    listeners.record_ended_runs(server.database)
    records = list(audit_log.iterate_audit_records(server.database))
    audit_chain.verify_audit_chain(records, [audit_log.read_audit_checkpoint(server.database)])
    return records


def create_operator(settings):
    return CliUser(settings.home, database_url=settings.resolved_database_url)


def execute_raw_sql(server, *statements):
    with server.database.open_write_session() as session:
        for statement in statements:
            session.connection().exec_driver_sql(statement)


def test_the_log_records_actors_and_actions_but_no_secret(server):
    team = TeamClient(server, "A")
    submission_id = server.submit_and_score(team, 0.712345)
    new_token = server.organizer.request_json("POST", "/api/challenges/c/teams/a/token")["token"]
    records = read_verified_log(server)
    records_by_action = {record.action: record for record in records}
    assert (records[0].actor, records[0].action) == ("operator", "token.added")
    assert (
        records_by_action["team.added"].actor
        == records_by_action["token.removed"].actor
        == "token 1"
    )
    submission_record = records_by_action["submission.added"]
    assert submission_record.actor == f"token {records_by_action['token.removed'].details['id']}"
    assert (submission_record.details["id"], submission_record.details["image"]) == (
        submission_id,
        team.image.digest,
    )
    assert records_by_action["run.ended"].details["auroc"] == 0.712
    text = "".join(record.to_json_line() for record in records)
    with server.database.open_read_session() as session:
        hashes = session.connection().exec_driver_sql("SELECT digest FROM token").scalars().all()
    for secret in (team.token, new_token, "712345", "resamples", *hashes):
        assert secret not in text


def test_a_rollback_is_not_recorded_and_a_bulk_statement_is(server):
    TeamClient(server, "A")
    initial_records = read_verified_log(server)
    with pytest.raises(ZeroDivisionError), server.database.open_write_session() as session:
        session.get_one(Team, 1).name = "B"
        session.flush()
        raise ZeroDivisionError
    assert read_verified_log(server) == initial_records
    with server.database.open_write_session() as session:
        session.exec(update(Team).values(name="C"))
    (new_record,) = read_verified_log(server)[len(initial_records) :]
    assert (new_record.details["name"], new_record.details["changed"]) == ("C", ["name"])


@pytest.mark.parametrize("outcome", ["score", "fail", "never start"])
def test_a_held_run_is_not_logged_until_its_end_is_visible(server, outcome):
    teams = TeamClient(server, "A"), TeamClient(server, "B")
    workers = server.worker, WorkerClient(server, "other")
    for team in teams:
        team.create_submission()
    for worker, run in [(worker, worker.start_run("dry")) for worker in workers]:
        worker.report_scores(run)
    initial_records = read_verified_log(server)
    for worker, run in reversed([(worker, worker.claim_run()) for worker in workers]):
        server.advance_clock(seconds=5)
        worker.send_heartbeat(run, starting=outcome != "never start")
        if outcome == "score":
            worker.report_scores(run)
        else:
            worker.report_failure(run)
    assert read_verified_log(server) == initial_records
    server.advance_clock(minutes=15)
    ended_records = read_verified_log(server)[len(initial_records) :]
    assert [record.details["submission_id"] for record in ended_records] == [1, 2]


def test_a_sealed_run_is_logged_only_when_its_version_is_unsealed(server):
    team = TeamClient(server, "A")
    team.create_submission()
    server.worker.pass_dry_run()
    run = server.worker.start_run("hidden")

    def set_sealed(sealed):
        with server.database.open_write_session() as session:
            session.exec(update(DataVersion).filter_by(name="v1").values(sealed=sealed))

    set_sealed(True)
    initial_records = read_verified_log(server)
    server.worker.report_scores(run)
    server.advance_clock(hours=1)
    assert read_verified_log(server) == initial_records
    set_sealed(False)
    assert read_verified_log(server)[-1].details["auroc"] == 0.7


@on_sqlite
def test_the_server_logs_ended_runs_in_a_periodic_job(server):
    server.submit_and_score(TeamClient(server, "A"))

    def list_actors():
        return [
            record.actor
            for record in audit_log.iterate_audit_records(server.database)
            if record.action == "run.ended"
        ]

    assert wait_until(list_actors) == ["server", "server"]


def test_every_table_is_audited_or_explicitly_excluded():
    audit_tables = {"audit_entry", "audit_head", "audit_due"}
    unaudited_tables = {"score", "dry_run_log", "mailed", "blob", "receipt"}
    assert (
        SQLModel.metadata.tables.keys() - listeners.AUDITED_COLUMNS.keys()
        == audit_tables | unaudited_tables
    )
    for table, columns in listeners.AUDITED_COLUMNS.items():
        assert set(columns) <= set(SQLModel.metadata.tables[table].c.keys())


@pytest.mark.parametrize(
    ("statement", "expected_message"),
    [
        ("UPDATE audit_entry SET actor = 'x' WHERE number = 2", "Entry 2 was changed"),
        ("UPDATE audit_entry SET details = '[' WHERE number = 2", "Entry 2 was changed"),
        ("DELETE FROM audit_entry WHERE number = 2", "Entry 2 is missing"),
        ("UPDATE audit_entry SET number = 99 WHERE number = 2", "out of order"),
        ("DELETE FROM audit_entry WHERE number > 3", "ends at entry 3|Entry 4 is missing"),
    ],
)
def test_tampering_is_detected_and_later_records_do_not_hide_it(
    server, statement, expected_message
):
    execute_raw_sql(server, statement)
    for name in "AB":
        with pytest.raises(audit_chain.AuditChainError, match=expected_message):
            read_verified_log(server)
        TeamClient(server, name)


def test_the_command_verifies_exports_and_checks_the_log_against_an_anchor(
    server, settings, tmp_path
):
    operator, records = create_operator(settings), read_verified_log(server)
    anchor = str(records[-1].checkpoint)
    result = {"intact": True, "entries": len(records), "anchor": anchor}
    assert operator.run_json("audit", "verify") == result
    export_path = tmp_path / "audit.jsonl"
    export_path.write_text(operator("audit", "export").stdout)
    assert [json.loads(line) for line in export_path.read_text().splitlines()] == list(
        map(dict, records)
    )
    execute_raw_sql(
        server,
        "DELETE FROM audit_entry WHERE number > 3",
        f"UPDATE audit_head SET number = 3, hash = '{records[2].hash}'",
    )
    result = operator.run_json("audit", "verify", "--anchor", anchor, expected_exit_code=1)
    assert not result["intact"]
    assert "ends at entry 3" in result["problem"]
    assert anchor in operator("audit", "verify", export_path, "--anchor", anchor).stdout


def test_the_command_does_not_create_a_missing_database(tmp_path):
    assert "There is no server" in CliUser(tmp_path)("audit", "verify", expected_exit_code=1).stderr
    assert list(tmp_path.iterdir()) == []


def test_a_score_that_the_ladder_withholds_stays_out_of_the_log(server):
    TeamClient(server, "A").create_submission()
    server.worker.pass_dry_run()
    server.worker.report_scores(server.worker.start_run("hidden"), 0.654)
    with server.database.open_write_session() as session:
        session.get_one(runs.Run, 2).withheld = True
    server.advance_clock(minutes=30)
    assert read_verified_log(server)[-1].details.keys() == {
        "id",
        "submission_id",
        "version_id",
        "kind",
        "state",
    }


def test_an_organizers_rerun_and_refund_are_logged(server):
    submission_id = server.submit_and_score(TeamClient(server, "A"))
    initial_records = read_verified_log(server)
    for action in ("rerun", "refund"):
        server.organizer.request_json("POST", f"/api/submissions/{submission_id}/{action}")
    new_records = [
        (record.actor, record.action)
        for record in read_verified_log(server)[len(initial_records) :]
    ]
    assert new_records == [("token 1", "submission.rerun"), ("token 1", "submission.refunded")]


def test_website_users_are_recorded_only_by_id(server):
    ada = WebClient(server, "ada").create_team("A team")
    secrets = [
        "ada@",
        '"ada"',
        PASSWORD,
        "argon2",
        ada.create_token(),
        ada.create_invitation().rpartition("/")[2],
    ]
    server.advance_clock(days=400)
    # This sign-in deletes the expired login session.
    WebClient(server, "bo")
    records = read_verified_log(server)
    account_actions = {record.action for record in records if record.actor == "account 1"}
    assert account_actions == {"team.added", "member.added", "token.added", "link.added"}
    assert [record.action for record in records[-2:]] == ["account.added", "sign_in.added"]
    assert [
        secret
        for secret in secrets
        if secret in "".join(map(audit_chain.AuditRecord.to_json_line, records))
    ] == []


@pytest.mark.parametrize(("encoding", "newline"), [("utf-16", "\r\n"), ("utf-8-sig", "\r")])
def test_an_export_verifies_in_any_encoding_unless_it_is_empty(tmp_path, capsys, encoding, newline):
    path = tmp_path / "audit.jsonl"
    path.write_text(
        "".join(record.to_json_line() for record in SAMPLE_AUDIT_RECORDS), encoding, newline=newline
    )
    verify_audit_log(path, as_json=True)
    assert json.loads(capsys.readouterr().out)["anchor"] == str(SAMPLE_AUDIT_RECORDS[-1].checkpoint)
    path.write_text("\n", encoding)
    with pytest.raises(InputError, match="is empty"):
        verify_audit_log(path)
