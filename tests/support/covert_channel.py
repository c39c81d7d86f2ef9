"""Runs `covert_entry` on a test server with the default settings, and reads what its team sees."""

from datetime import datetime, timedelta

import numpy as np

from housecall_stats.bootstrap.evaluation import draw_bootstrap_plan, evaluate_predictions
from housecall_worker.egress.run_reporter import serialize_scores
from tests.support import covert_entry
from tests.support.held_runs import set_clock_and_renew_leases
from tests.support.server_harness import TeamClient

# The shortest interval between submissions that the default quota of 10 a week allows.
_SUBMISSION_INTERVAL_HOURS = 17


def build_labels():
    labels = np.arange(covert_entry.CASE_COUNT + covert_entry.NON_CASE_COUNT)
    return np.random.default_rng(1).permutation(labels < covert_entry.CASE_COUNT)


class CovertChannel:
    """Plays the site with the real scoring code, and advances the clock instead of waiting."""

    def __init__(self, server):
        self._server = server
        self._labels = build_labels()
        self._plan = draw_bootstrap_plan(self._labels, seed=2)
        self._team = TeamClient(server, "Sender")

    def transmit_message(self, message):
        """Send `message` in one hidden run, and return the message that the team decodes."""
        behaviour = covert_entry.encode_message(message, self._labels)
        return covert_entry.decode_message(*self._execute_run(self._team, behaviour))

    def transmit_leaderboard_messages(self):
        """Send each leaderboard message in one hidden run, and return the decoded messages.

        A leaderboard shows only a team's best run, so the messages go in order of their AUROC.
        """
        logits = np.random.default_rng(3).normal(self._labels.astype(float))
        rival_predictions = 1 / (1 + np.exp(-logits))
        rival_behaviour = covert_entry.Behaviour(covert_entry.DURATIONS[0], rival_predictions)
        self._execute_run(TeamClient(self._server, "Rival"), rival_behaviour)
        decoded_messages = []
        for message in range(covert_entry.LEADERBOARD_MESSAGE_COUNT):
            self._execute_run(
                self._team,
                covert_entry.encode_leaderboard_message(message, self._labels, rival_predictions),
            )
            entries = self._server.list_leaderboard_entries()
            decoded_messages.append(
                covert_entry.decode_leaderboard_message(entries, self._team.slug)
            )
        return decoded_messages

    def _execute_run(self, team, behaviour):
        """Return the ended run as `team` sees it, and the index of the time that showed its end."""
        server = self._server
        server.advance_clock(hours=_SUBMISSION_INTERVAL_HOURS, minutes=7)
        submission_id = team.create_submission()
        server.worker.pass_dry_run()
        run, ends_at = server.worker.start_run("hidden"), server.now + behaviour.duration
        set_clock_and_renew_leases(server, server.now + timedelta(minutes=1))
        result_times = team.get_submission(submission_id)["hidden_run"]["result_times"]
        for time_index, result_time in enumerate(map(datetime.fromisoformat, result_times)):
            if server.now <= ends_at < result_time:
                set_clock_and_renew_leases(server, ends_at)
                self._report_outcome(run, behaviour)
            set_clock_and_renew_leases(server, result_time)
            hidden_run = team.get_submission(submission_id)["hidden_run"]
            if hidden_run["state"] != "running":
                return hidden_run, time_index
        raise AssertionError(f"The run was not shown as ended at any of {result_times}.")

    def _report_outcome(self, run, behaviour):
        if behaviour.failure_reason:
            self._server.worker.report_failure(run, behaviour.failure_reason)
        else:
            scores = serialize_scores(evaluate_predictions(self._plan, behaviour.predictions))
            self._server.worker.report_result(run, state="scored", scores=scores.model_dump())
