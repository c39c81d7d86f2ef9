"""Creates, starts, measures and removes the container of one stage."""

import json
import math
import random
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any

from docker import APIClient
from docker.errors import APIError, DockerException, NotFound

from housecall_core.states import FailureReason, RunKind
from housecall_worker.errors import PlatformError, SubmissionError
from housecall_worker.runners.base import ExitStatus, ResourceUsage, StageSpec
from housecall_worker.runners.docker.sandbox import KIND_LABEL, check_limits_applied
from housecall_worker.runners.procfs import (
    list_container_processes,
    measure_max_peak_rss_bytes,
    measure_unlinked_file_bytes,
)

_CONFLICTING_CONTAINER_TIMEOUT_SECONDS = 300
_MAX_FAILED_MEASUREMENT_COUNT = 40


def remove_container(api: APIClient, container: str) -> None:
    with suppress(NotFound):
        api.remove_container(container, v=True, force=True)


@contextmanager
def run_container(
    api: APIClient,
    spec: StageSpec,
    options: dict[str, Any],
    *,
    ownership_archive: bytes | None,
    containers_pending_removal: set[str],
) -> Iterator[ContainerJob]:
    """Start a container with `options`, and remove it when the block exits.

    If the removal fails, the container's name is added to `containers_pending_removal`.
    """
    # The name is chosen here, so that the container can be removed even if its creation times out.
    name = f"housecall-{spec.stage}-{secrets.token_hex(8)}"
    output_future: Future[None] | None = None
    try:
        _create_isolated_container(api, spec, name, options)
        container_info = api.inspect_container(name)
        check_limits_applied(options, container_info)
        if ownership_archive:
            api.put_archive(name, "/", ownership_archive)
        stream = api.attach(name, stream=True)
        output_future = _run_in_background(lambda: _forward_output(stream, spec.write_output))
        spec.before_start()
        try:
            api.start(name)
        except APIError as error:
            # The start may have failed because the engine is shutting down. This delay lets the
            # shutdown finish, so that `_check_not_killed_externally` detects it and raises.
            spec.sleep_or_cancel(1)
            _check_not_killed_externally(api, container_info["Id"])
            # The submission itself can make the start fail, through files that its training left in
            # /model. The failure is therefore reported as a crash. A platform fault would be
            # retried.
            raise SubmissionError(
                FailureReason.CRASHED, f"The container did not start: {error.explanation}"
            ) from None
        yield ContainerJob(api, container_info["Id"])
        # The container has exited, but the end of its output may still be in transit.
        output_future.result(timeout=60)
    finally:
        try:
            remove_container(api, name)
        except Exception:
            # The engine is unavailable. The runner retries the removal before its next run.
            containers_pending_removal.add(name)
            raise
        if output_future:
            with suppress(TimeoutError):
                output_future.exception(timeout=5)


def _create_isolated_container(
    api: APIClient, spec: StageSpec, name: str, options: dict[str, Any]
) -> None:
    """Create the container, without letting a dry run and a hidden run overlap on this host.

    A dry run waits while a hidden run has a container, and a hidden run waits while a dry run has
    one.

    The server already schedules dry and hidden runs separately, but the site does not rely on the
    server. Each run creates its own container first, and then looks for a conflicting container. If
    two runs start simultaneously, at least one of them therefore detects the other.
    """
    other_kind = RunKind.DRY if spec.kind is RunKind.HIDDEN else RunKind.HIDDEN
    filters = {"label": f"{KIND_LABEL}={other_kind}", "status": ["created", "running", "paused"]}
    deadline = time.monotonic() + _CONFLICTING_CONTAINER_TIMEOUT_SECONDS
    while True:
        api.create_container(name=name, **options)
        conflicts = api.containers(all=True, filters=filters) if spec.kind else []
        if not conflicts:
            return
        remove_container(api, name)
        if time.monotonic() > deadline:
            raise PlatformError(
                f"The container {conflicts[0]['Id'][:12]} of a {other_kind} run is on this host, "
                "but the server has no record of it. Remove the container if it is orphaned."
            )
        spec.sleep_or_cancel(random.uniform(0.5, 1.5))


def _check_not_killed_externally(api: APIClient, container_id: str) -> None:
    """Raise PlatformError if the engine or an operator stopped the container.

    An engine kills its containers before it shuts down, and a killed container looks like a crashed
    submission. The container's events distinguish a kill from a crash. A `kill` event means that
    the engine killed the container, since a submission cannot cause that event. An empty list of
    events means that the engine has restarted.
    """
    now = datetime.fromisoformat(api.info()["SystemTime"]).timestamp()
    query = {
        "since": "1",
        "until": f"{now:.6f}",
        "filters": json.dumps({"container": [container_id]}),
    }
    response = api.get(f"{api.base_url}/events", params=query, timeout=60)
    response.raise_for_status()
    actions = [json.loads(line)["Action"] for line in response.content.splitlines()]
    if not actions or "kill" in actions:
        raise PlatformError("The Docker engine was stopped, or someone stopped the container.")


def _forward_output(stream: Any, write_output: Callable[[bytes], None]) -> None:
    try:
        for chunk in stream:
            write_output(chunk)
    finally:
        # The stream's own close() fails if the socket is already closed.
        stream._response.close()


def _run_in_background[Result](function: Callable[[], Result]) -> Future[Result]:
    future: Future[Result] = Future()

    def call_function() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call_function, daemon=True).start()
    return future


class ContainerJob:
    """The Job of a running container."""

    def __init__(self, api: APIClient, container_id: str) -> None:
        self._api = api
        self.id = container_id
        self._exit_future = _run_in_background(lambda: api.wait(container_id))
        self._sampling_future: Future[None] | None = None
        self._peak_process_count = 0
        self._failed_measurement_count = 0
        self._peak_container_memory_bytes = self._peak_process_memory_bytes = 0

    @property
    def peak_memory_bytes(self) -> int | None:
        return max(self._peak_container_memory_bytes, self._peak_process_memory_bytes) or None

    def wait(self, timeout_seconds: float) -> ExitStatus | None:
        try:
            self._exit_future.exception(timeout_seconds)
        except TimeoutError:
            self._sampling_future = self._sampling_future or _run_in_background(self._sample_stats)
            return None
        self._exit_future.result()
        state = self._api.inspect_container(self.id)["State"]
        if state["ExitCode"]:
            _check_not_killed_externally(self._api, self.id)
        return ExitStatus(state["ExitCode"], out_of_memory=state["OOMKilled"])

    def measure_usage(self) -> ResourceUsage:
        has_exited = self._exit_future.done()
        layer_bytes = self._measure_writable_layer_bytes()
        self._failed_measurement_count = (
            0 if layer_bytes is not None else self._failed_measurement_count + 1
        )
        # The engine's measurement can fail while files are being created and deleted. A directory
        # tree that makes it fail every time could hide any amount of data. Disk use is therefore
        # reported as infinite after too many consecutive failures, or after a failure on a
        # container that has exited.
        if layer_bytes is None and (
            has_exited or self._failed_measurement_count > _MAX_FAILED_MEASUREMENT_COUNT
        ):
            return ResourceUsage(disk_bytes=math.inf)
        process_directories = [] if has_exited else list_container_processes(self.id)
        self._peak_process_memory_bytes = max(
            self._peak_process_memory_bytes, measure_max_peak_rss_bytes(process_directories)
        )
        return ResourceUsage(
            disk_bytes=(layer_bytes or 0) + measure_unlinked_file_bytes(process_directories),
            process_count=self._peak_process_count,
        )

    def _measure_writable_layer_bytes(self) -> int | None:
        try:
            containers = self._api.containers(all=True, size=True, filters={"id": self.id})
        except APIError:
            # If the measurement fails, Docker's containerd image store raises APIError, whereas
            # Docker's classic image store returns a size of -1.
            return None
        layer_bytes: int = sum(container.get("SizeRw", 0) for container in containers)
        return layer_bytes if layer_bytes >= 0 else None

    def _sample_stats(self) -> None:
        with suppress(DockerException):
            for sample in self._api.stats(self.id, decode=True):
                self._peak_process_count = max(
                    self._peak_process_count, sample["pids_stats"].get("current", 0)
                )
                self._peak_container_memory_bytes = max(
                    self._peak_container_memory_bytes, _get_memory_bytes(sample)
                )


def _get_memory_bytes(sample: dict[str, Any]) -> int:
    """Return the memory use in a stats sample, excluding the page cache.

    The page cache is excluded because it grows to fill all free memory, and the kernel reclaims it
    before enforcing the memory limit.
    """
    counters: dict[str, int] = sample["memory_stats"].get("stats", {})
    # The counter is named `rss` in cgroup v1, and `anon` in cgroup v2.
    return counters.get("rss", counters.get("anon", 0)) + counters.get("shmem", 0)
