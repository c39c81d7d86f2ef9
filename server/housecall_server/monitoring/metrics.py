"""The Prometheus metrics. Each run is counted under the state that participants see."""

import secrets
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from sqlalchemy import case
from sqlmodel import Session, col, func, select

from housecall_core.states import FailureReason, RunState
from housecall_server.audit import log as audit_log
from housecall_server.errors import UnauthorizedError
from housecall_server.infrastructure.unit_of_work import Transaction, UnitOfWork
from housecall_server.models.challenges import DataVersion, Site
from housecall_server.models.registry import Blob
from housecall_server.models.runs import Run, Submission
from housecall_server.monitoring.health import run_health_checks
from housecall_server.registry.blob_store import BlobStore
from housecall_server.settings import ServerSettings
from housecall_server.visibility import build_visible_state_column

_LATENCY_BUCKETS_SECONDS = (0.005, 0.025, 0.1, 0.5, 2.5, 10, 60)


class ServerMetrics:
    """The metrics of one application instance. `settings.metrics_token` must be set."""

    def __init__(
        self, unit_of_work: UnitOfWork, blob_store: BlobStore, settings: ServerSettings
    ) -> None:
        self._expected_authorization = f"Bearer {settings.metrics_token}".encode()
        self._registry = CollectorRegistry()
        self._registry.register(_GaugeCollector(unit_of_work, blob_store, settings))
        self.request_seconds = Histogram(
            "housecall_request_seconds",
            "The duration of requests, except those of workers.",
            ["method", "route", "status"],
            buckets=_LATENCY_BUCKETS_SECONDS,
            registry=self._registry,
        )

    def export_metrics(self, authorization_header: str) -> bytes:
        """Return the metrics in Prometheus's text format, if the header has the metrics token."""
        if not secrets.compare_digest(authorization_header.encode(), self._expected_authorization):
            raise UnauthorizedError("Send the server's metrics_token as a bearer token.")
        return generate_latest(self._registry)


class _GaugeCollector(Collector):
    def __init__(
        self, unit_of_work: UnitOfWork, blob_store: BlobStore, settings: ServerSettings
    ) -> None:
        self._unit_of_work = unit_of_work
        self._blob_store = blob_store
        self._settings = settings

    def collect(self) -> Iterator[Metric]:
        check_results = run_health_checks(self._unit_of_work, self._blob_store, self._settings)
        health_gauge = GaugeMetricFamily(
            "housecall_healthy", "1 if the check passes.", labels=["check"]
        )
        for check_name, has_passed in check_results.items():
            health_gauge.add_metric([check_name], has_passed)
        yield health_gauge
        if check_results["database"]:
            with self._unit_of_work.begin_read() as transaction:
                gauges = _build_run_gauges(transaction) + _build_size_gauges(transaction.session)
            yield from gauges


def _build_run_gauges(transaction: Transaction) -> list[Metric]:
    visible_state = build_visible_state_column(transaction.now)
    is_platform_fault = (visible_state == RunState.FAILED.value) & (
        col(Run.reason) == FailureReason.PLATFORM_FAULT
    )
    state_label = case((is_platform_fault, FailureReason.PLATFORM_FAULT.value), else_=visible_state)
    submitted_at = case((~col(Run.rerun), col(Submission.submitted_at)))
    runs = (
        select(Site.name, Run.kind, state_label.label("state"), submitted_at.label("submitted_at"))
        .select_from(Run)
        .join(Site, col(Site.id) == Run.site_id)
        .join(Submission, col(Submission.id) == Run.submission_id)
        .join(DataVersion, col(DataVersion.id) == Run.version_id)
        .where(~col(DataVersion.sealed))
        .subquery()
    )
    label_columns = runs.c.name, runs.c.kind, runs.c.state
    query = (
        runs.select()
        .with_only_columns(*label_columns, func.count(), func.min(runs.c.submitted_at))
        .group_by(*label_columns)
        .order_by(*label_columns)
    )
    count_gauge = GaugeMetricFamily(
        "housecall_runs", "Runs, as participants see them.", labels=["site", "kind", "state"]
    )
    age_gauge = GaugeMetricFamily(
        "housecall_oldest_queued_seconds",
        "The age of the oldest submission that is queued.",
        labels=["site", "kind"],
    )
    rows = transaction.session.connection().execute(query)
    for site_name, run_kind, state, run_count, oldest_submitted_at in rows:
        count_gauge.add_metric([site_name, run_kind, state], run_count)
        if state == RunState.QUEUED and oldest_submitted_at:
            age_seconds = (transaction.now - oldest_submitted_at).total_seconds()
            age_gauge.add_metric([site_name, run_kind], age_seconds)
    return [count_gauge, age_gauge]


def _build_size_gauges(session: Session) -> list[Metric]:
    blobs = select(Blob.digest, Blob.size).distinct().subquery()
    stored_bytes = int(session.exec(select(func.coalesce(func.sum(blobs.c.size), 0))).one())
    record_count = audit_log.get_audit_head(session).number
    return [
        GaugeMetricFamily("housecall_image_bytes", "The size of all images.", stored_bytes),
        GaugeMetricFamily("housecall_audit_entries", "The audit log's length.", record_count),
    ]
