"""The ways in which a run can end without a score. Any other exception is a platform fault."""

from housecall_core.states import FailureReason


class SubmissionError(Exception):
    """The submission caused the failure.

    The message may quote patient data. `reason` never does.
    """

    def __init__(self, reason: FailureReason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class PlatformError(Exception):
    """The site cannot execute the run safely.

    The message is for the site's operator, and must not contain values from the data.
    """


class RunCancelledError(Exception):
    """The run was cancelled, or its lease was lost, or the worker is stopping."""
