"""Helpers for tests in which a held run is in progress while the clock moves."""

from sqlmodel import select

from housecall_core.states import RunState
from housecall_server.models.runs import Run
from housecall_server.runs import lifecycle


def set_clock_and_renew_leases(server, now):
    """Set the clock as if every worker had sent its heartbeats in the meantime.

    Both changes are made under the write lock, so the sweeper never sees an expired lease.
    """
    with server.database.open_write_session() as session:
        server.now = now
        for run in session.exec(select(Run).where(Run.state == RunState.RUNNING)):
            run.lease_expires_at = now + lifecycle.LEASE_DURATION


def start_hidden_run(team, **submission_fields):
    """Submit, pass the dry run and start the hidden run. Return the submission's ID and the run."""
    submission_id = team.create_submission(**submission_fields)
    team.server.worker.pass_dry_run()
    return submission_id, team.server.worker.start_run("hidden")
