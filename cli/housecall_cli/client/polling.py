"""Follows a submission by long polling."""

import time
from collections.abc import Callable

from housecall_cli.client.api import ApiClient
from housecall_cli.output.console import open_status_line
from housecall_cli.output.submissions import format_run
from housecall_core.errors import TransientError
from housecall_core.schemas.submissions import SubmissionPublic

_RETRY_INTERVAL_SECONDS = 1


def follow_submission(
    client: ApiClient,
    submission: SubmissionPublic,
    *,
    log_sink: Callable[[str], None],
    stop_condition: Callable[[SubmissionPublic], bool] = lambda submission: submission.has_ended,
    reconnect_timeout_seconds: float = 120,
    status_prefix: str = "",
) -> SubmissionPublic:
    """Show the submission's status until `stop_condition` holds, and return its last state.

    New text in the dry run's log is passed to `log_sink`. Requests are retried until the server
    has been unavailable for `reconnect_timeout_seconds`.
    """
    log_chunk_count = 0
    last_response_time = time.monotonic()
    with open_status_line() as update_status:
        while True:
            try:
                if submission.dry_run.log_pieces > log_chunk_count:
                    log = client.get_dry_run_log(submission.id, chunk_offset=log_chunk_count)
                    log_chunk_count = log.pieces
                    log_sink(log.text)
                if stop_condition(submission):
                    return submission
                update_status(status_prefix + format_run(submission.latest_run, submission))
                submission = client.wait_for_submission_change(submission)
                last_response_time = time.monotonic()
            except TransientError:
                if time.monotonic() - last_response_time >= reconnect_timeout_seconds:
                    raise
                time.sleep(_RETRY_INTERVAL_SECONDS)
