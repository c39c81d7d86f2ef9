"""A frozen rerun that reports `retrain_reason` is shown as retrained, but not before it ends."""

import csv
import io

import pytest

from housecall_cli.output.leaderboards import print_leaderboard
from housecall_core.schemas.leaderboards import Leaderboard
from housecall_core.states import RetrainReason
from housecall_server.audit import listeners
from housecall_server.audit import log as audit_log
from tests.support.server_harness import TeamClient, build_scores, build_two_phases

REASON = RetrainReason.CODE_MISSING


def start_frozen_rerun(server):
    """Score a baseline on v1, and return its submission id and its running rerun on v2."""
    submission = server.organizer.request_json(
        "POST", "/api/challenges/c/submissions", {"bundled_model": "m"}
    )
    server.worker.pass_dry_run()
    server.score_queued_runs(0.8)
    server.release_data_version("v2", rerun="frozen")
    server.reconcile_runs()
    run = server.worker.start_run("hidden")
    assert run["frozen_from"]["version"] == "v1"
    return submission["id"], run


def report_retrained(server, run, reason=REASON):
    server.worker.report_result(run, state="scored", scores=build_scores(), retrain_reason=reason)


def get_rerun_flags(server, submission_id):
    [rerun] = server.organizer.request_json("GET", f"/api/submissions/{submission_id}")["reruns"]
    return rerun["state"], rerun["frozen"], rerun["retrain_reason"]


def get_audited_reasons(server):
    listeners.record_ended_runs(server.database)
    details = [record.details for record in audit_log.iterate_audit_records(server.database)]
    return [item["retrain_reason"] for item in details if "retrain_reason" in item]


@pytest.mark.parametrize("reason", RetrainReason)
def test_every_leaderboard_format_gives_the_reason(server, capsys, reason):
    submission_id, run = start_frozen_rerun(server)
    report_retrained(server, run, reason)
    server.advance_clock(minutes=30)

    leaderboard = server.anonymous_client.request_json("GET", "/api/challenges/c/leaderboard")
    [entry] = leaderboard["entries"]
    assert (entry["frozen"], entry["retrain_reason"]) == (False, reason.value)
    assert server.list_leaderboard_entries(version="v1")[0]["retrain_reason"] is None
    export = server.anonymous_client("GET", "/api/challenges/c/leaderboard.csv").content.decode(
        "utf-8-sig"
    )
    [row] = csv.DictReader(io.StringIO(export))
    assert (row["frozen"], row["retrain_reason"]) == ("false", reason.value)
    for path in ("/challenges/c", f"/challenges/c/entries/{submission_id}"):
        page = server.anonymous_client("GET", path).text
        assert ">retrained<" in page
        assert f"because {reason.description}." in page
        assert "not retrained" not in page
    print_leaderboard(Leaderboard.model_validate(leaderboard), as_json=False)
    output = " ".join(capsys.readouterr().out.split())
    assert f"! m was retrained, not frozen, because {reason.description}." in output


def test_later_frozen_reruns_use_the_retrained_model(server):
    _, run = start_frozen_rerun(server)
    report_retrained(server, run)
    server.advance_clock(minutes=30)
    for version in ("v3", "v4"):
        server.release_data_version(version, rerun="frozen")
        [rerun] = server.score_queued_runs(0.7)
        assert rerun["frozen_from"] == {"version": "v2", "run": run["run"], "attempt": 1}
        [entry] = server.list_leaderboard_entries()
        assert (entry["frozen"], entry["retrain_reason"]) == (True, None)


def test_frozen_final_uses_the_retrained_model_and_hides_its_reason_while_sealed(server):
    server.update_rules(phases=build_two_phases()).raise_for_status()
    submission_id, run = start_frozen_rerun(server)
    report_retrained(server, run)
    server.release_data_version("last", phase="final", rerun="frozen")
    server.advance_clock(days=12)
    server.reconcile_runs()
    final_run = server.worker.start_run("hidden")
    assert (final_run["version"], final_run["frozen_from"]["run"]) == ("last", run["run"])
    report_retrained(server, final_run, RetrainReason.RUNNER_CHANGED)
    server.advance_clock(minutes=30)
    assert get_rerun_flags(server, submission_id) == ("scored", False, REASON)
    assert get_audited_reasons(server) == [REASON]


@pytest.mark.parametrize("state", ["scored", "failed"])
def test_reason_is_hidden_until_the_run_has_visibly_ended(server, state):
    submission_id, run = start_frozen_rerun(server)
    paths = [f"/api/submissions/{submission_id}", "/api/challenges/c/leaderboard"]
    responses_before = [server.organizer.request_json("GET", path) for path in paths]
    result = {"scores": build_scores()} if state == "scored" else {"reason": "crashed"}
    server.worker.report_result(run, state=state, retrain_reason=REASON, **result)
    assert [server.organizer.request_json("GET", path) for path in paths] == responses_before
    assert get_rerun_flags(server, submission_id)[1:] == (True, None)
    assert get_audited_reasons(server) == []
    server.advance_clock(minutes=30)
    assert get_rerun_flags(server, submission_id) == (state, False, REASON)
    assert get_audited_reasons(server) == [REASON]


def test_reason_is_never_shown_for_a_run_cancelled_while_held(server):
    submission_id, run = start_frozen_rerun(server)
    report_retrained(server, run)
    server.organizer.request_json("POST", f"/api/submissions/{submission_id}/cancel")
    server.advance_clock(minutes=30)
    assert get_rerun_flags(server, submission_id) == ("cancelled", True, None)
    assert get_audited_reasons(server) == []


def test_reason_of_a_faulted_attempt_does_not_apply_to_the_next(server):
    submission_id, run = start_frozen_rerun(server)
    server.worker.report_failure(run, "platform_fault", retrain_reason=REASON)
    server.score_queued_runs(0.7)
    assert get_rerun_flags(server, submission_id) == ("scored", True, None)


@pytest.mark.parametrize("case", ["frozen pushed image", "unfrozen baseline"])
def test_reason_is_rejected_unless_the_run_is_a_frozen_baseline(server, case):
    if case == "frozen pushed image":
        server.submit_and_score(TeamClient(server, "A"), 0.8)
        server.release_data_version("v2", rerun="frozen")
        server.reconcile_runs()
    else:
        server.organizer.request_json(
            "POST", "/api/challenges/c/submissions", {"bundled_model": "m"}
        )
        server.worker.pass_dry_run()
    run = server.worker.start_run("hidden")
    report = {"attempt": 1, "state": "scored", "scores": build_scores(), "retrain_reason": REASON}
    response = server.worker("POST", f"/api/site/runs/{run['run']}/report", report)
    assert response.status_code == 409
    assert "not a frozen rerun of a bundled model" in response.json()["detail"]
    server.advance_clock(minutes=30)
    assert server.list_leaderboard_entries() == []
