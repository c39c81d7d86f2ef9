"""Builds the heartbeats and the result that a run sends to the server.

A container can encode patient data in its output, its error text, or its use of time and memory. A
hidden run therefore sends only its state, a reason from a fixed list, and its scores.
"""

import threading
from typing import Any

from housecall_core.contract import Stage
from housecall_core.ranking import (
    compute_percentile_interval,
    round_interval_outward,
    to_millionths,
)
from housecall_core.schemas.worker import (
    MAX_LOG_CHUNK_CHARS,
    ClaimRequest,
    Heartbeat,
    HeartbeatResponse,
    LogChunk,
    ProtocolMessage,
    RunAssignment,
    RunResult,
    RunScores,
    StageUsage,
)
from housecall_core.states import FailureReason, RetrainReason, RunKind, RunState
from housecall_stats.bootstrap.evaluation import BootstrapScores
from housecall_worker.egress.client import ServerClient
from housecall_worker.errors import RunCancelledError, SubmissionError
from housecall_worker.store.data_version import DataVersion

RunOutcome = BootstrapScores | Exception

_MAX_ERROR_DETAIL_CHARS = 2000


def serialize_scores(scores: BootstrapScores) -> RunScores:
    """Return the part of `scores` that leaves the site. AUPRC's resamples stay at the site."""
    auprc_interval = compute_percentile_interval(to_millionths(scores.auprc_resamples))
    auprc_low, auprc_high = to_millionths(round_interval_outward(*auprc_interval)).tolist()
    return RunScores(
        auroc=int(to_millionths(scores.auroc)),
        auprc=int(to_millionths(scores.auprc)),
        auroc_resamples=to_millionths(scores.auroc_resamples).tolist(),
        auprc_low=auprc_low,
        auprc_high=auprc_high,
    )


class RunReporter:
    """Sends the messages of one attempt at a run.

    Log text, error text, stages and resource usage are sent only if `can_send_text` is true. That
    flag is true only for a dry run on a version that the site's own store marks as synthetic. The
    server therefore cannot obtain those details by labelling a run on real data as a dry run.
    """

    def __init__(
        self, server_client: ServerClient, assignment: RunAssignment, version: DataVersion | None
    ) -> None:
        self._server_client = server_client
        self._assignment = assignment
        self.consumes_quota = assignment.kind is RunKind.HIDDEN
        self.can_send_text = bool(
            assignment.kind is RunKind.DRY and version and version.metadata.synthetic
        )
        self._retrain_reason: RetrainReason | None = None
        self._stage_usages: list[StageUsage] = []
        self._log_buffer: list[str] = []
        # The chunk is sent again with each message until the server acknowledges it.
        self._pending_chunk: LogChunk | None = None
        self._sent_chunk_count = 0
        self._log_buffer_lock = threading.Lock()
        self._send_lock = threading.Lock()

    def append_log_text(self, text: str) -> None:
        """Buffer `text` for the next message, or discard it unless `can_send_text`."""
        if self.can_send_text:
            with self._log_buffer_lock:
                self._log_buffer.append(text)

    def record_usage(self, usage: StageUsage) -> None:
        """Add a stage's time and memory to the result, or discard them unless `can_send_text`."""
        if self.can_send_text:
            self._stage_usages.append(usage)

    def set_retrain_reason(self, reason: RetrainReason | None) -> None:
        """Add `reason` to the result, if the run is a frozen rerun of a bundled model.

        Call it before the first container starts, so that no container can influence the value.
        """
        if self._assignment.frozen_from and not self._assignment.image:
            self._retrain_reason = reason

    def send_heartbeat(self, *, stage: Stage | None, starting: bool = False) -> bool:
        """Renew the run's lease, and return whether the run should continue.

        A heartbeat with `starting=True` consumes the team's quota. Send it before the first
        container starts, so that no container can influence whether quota is consumed.
        """
        with self._send_lock:
            heartbeat = Heartbeat(
                attempt=self._assignment.attempt,
                starting=starting,
                stage=stage if self.can_send_text else None,
                log=self._get_next_log_chunk(),
            )
            response_body = self._send_run_message("heartbeat", heartbeat)
            response = HeartbeatResponse.model_validate(response_body)
            self._pending_chunk = None
        return response.go_on

    def send_result(
        self, outcome: RunOutcome, *, next_claim: ClaimRequest | None = None
    ) -> RunAssignment | None:
        """Send any buffered log text, and then the run's result.

        Return the run that the server assigns for `next_claim`, if any.
        """
        while self._pending_chunk or sum(map(len, self._log_buffer)) > MAX_LOG_CHUNK_CHARS:
            self.send_heartbeat(stage=None)
        with self._send_lock:
            fields = {
                "attempt": self._assignment.attempt,
                "log": self._get_next_log_chunk(),
                "then": next_claim,
                "usage": self._stage_usages,
                "retrain_reason": self._retrain_reason,
            }
            result = RunResult.model_validate(fields | self._serialize_outcome(outcome))
            response_body = self._send_run_message("report", result)
        return RunAssignment.model_validate(response_body) if response_body else None

    def _serialize_outcome(self, outcome: RunOutcome) -> dict[str, Any]:
        """Return the fields of `RunResult` that describe `outcome`."""
        if isinstance(outcome, BootstrapScores):
            return {"state": RunState.SCORED, "scores": serialize_scores(outcome)}
        if isinstance(outcome, RunCancelledError):
            return {"state": RunState.CANCELLED}
        if not isinstance(outcome, SubmissionError):
            return {"state": RunState.FAILED, "reason": FailureReason.PLATFORM_FAULT}
        detail = None
        if self.can_send_text:
            detail = _replace_invalid_unicode(str(outcome)[:_MAX_ERROR_DETAIL_CHARS])
        return {"state": RunState.FAILED, "reason": FailureReason(outcome.reason), "detail": detail}

    def _get_next_log_chunk(self) -> LogChunk | None:
        """Return the unacknowledged chunk, or else a new one from the buffer, or None."""
        with self._log_buffer_lock:
            if self._pending_chunk is None and (text := "".join(self._log_buffer)):
                self._pending_chunk = LogChunk(
                    number=self._sent_chunk_count,
                    text=_replace_invalid_unicode(text[:MAX_LOG_CHUNK_CHARS]),
                )
                self._sent_chunk_count += 1
                self._log_buffer = [text[MAX_LOG_CHUNK_CHARS:]]
        return self._pending_chunk

    def _send_run_message(self, endpoint: str, message: ProtocolMessage) -> Any:
        return self._server_client.send_message(f"/runs/{self._assignment.run}/{endpoint}", message)


def _replace_invalid_unicode(text: str) -> str:
    return text.encode(errors="replace").decode()
