"""Commands that need a server and workers, all run as real processes."""

import pytest

from housecall_cli.sample_data import write_synthetic_split
from tests.support.stack import HOUSECALL_COMMAND, CliUser, Stack, wait_until


@pytest.mark.slow
def test_organizer_follows_reruns_and_refunds_a_submission_at_two_sites(tmp_path, small_split):
    write_synthetic_split(tmp_path / "hidden", patient_count=400, seed=2)
    with Stack(tmp_path).start_services() as stack:
        organizer = stack.organizer
        stack.create_challenge(
            dry_run_split=small_split,
            hidden_split=None,
            extra_spec_toml='further_sites = ["north"]',
        )
        north_operator = CliUser(tmp_path / "north", server_url=stack.url, **stack.shared_settings)
        north_operator.settings["site_token"] = organizer.run_json("site", "add", "north")["token"]
        north_operator("data", "release", tmp_path / "hidden", "--synthetic")

        organizer("submit", "--bundled", "age-sex", "--no-follow")
        assert "no worker online for dry runs" in organizer("queue").stdout
        rejected_worker = stack.operator(
            "worker", "--runner=process", env={"HOUSECALL_TAKES": "dry"}, expected_exit_code=1
        )
        assert "--dry-runs-only" in rejected_worker.stderr
        stack.start_worker(runner="process", takes="dry")
        environment = north_operator.build_environment(runner="process", takes="hidden")
        stack.spawn_process([*HOUSECALL_COMMAND, "worker"], environment, "north.log")
        status_output = organizer("status", "--follow").stdout
        assert "Hidden run on v1 at north: scored" in status_output
        assert " s of 3,600" in status_output
        assert "c at north" in organizer("leaderboard", "--site", "north").stdout

        assert "Rerun on v1 at north" in organizer("rerun", 1, "--site", "north").stdout
        wait_until(lambda: organizer.run_json("queue")["versions"][1]["runs"]["scored"] == 2)
        assert "does not count against" in organizer("refund", 1, expected_exit_code=1).stderr

        submission = organizer.run_json("status", 1)
        assert [run["rerun"] for run in submission["hidden_runs"]] == [False, True]
        assert submission["hidden_runs"] == submission["further_runs"]


def test_worker_that_receives_no_broker_message_finds_its_runs_by_polling(tmp_path, small_split):
    with Stack(tmp_path).start_services() as stack:
        stack.create_challenge(dry_run_split=small_split, hidden_split=None)
        stack.operator("data", "release", small_split, "--synthetic")
        stack.start_worker(runner="process", broker_url=f"sqla+sqlite:///{tmp_path}/other.db")
        assert stack.organizer.run_json("submit", "--bundled", "age-sex")["state"] == "scored"
        assert "age-sex *" in stack.organizer("leaderboard").stdout
        second_worker = stack.operator("worker", "--runner", "process", expected_exit_code=1)
        assert "already running" in second_worker.stderr
