"""The cost of a claim and of other operations, with ten runs queued and with 10,000.

Runs on SQLite, and on PostgreSQL if TEST_POSTGRES_URL is set. Both databases also hold 20,000
scored runs of 1,000 teams, and are timed alternately. Each transaction is rolled back: a commit
costs the same on both, and would lower the ratio.
"""

import os
import secrets
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import psycopg
from sqlalchemy import make_url
from sqlmodel import insert, select

from housecall_core.challenge_spec import ChallengeSpec
from housecall_core.schemas.accounts import Role
from housecall_core.schemas.submissions import SubmissionCreate
from housecall_core.schemas.worker import ClaimRequest, DataVersionRegistration, WorkerRegistration
from housecall_server.accounts.principal import Principal
from housecall_server.challenges import data_versions
from housecall_server.challenges import repository as challenge_repository
from housecall_server.infrastructure.database import Database
from housecall_server.models.runs import Run, Score, Submission
from housecall_server.models.teams import Team
from housecall_server.moderation import overview
from housecall_server.phases import rotation
from housecall_server.runs import dispatch, lifecycle, queue, workers
from housecall_server.submissions import repository as submission_repository
from housecall_server.submissions import serializers
from tests.support.server_harness import START_TIME

TEAM_COUNT, SCORED_RUN_COUNT, SHORT_QUEUE_LENGTH, LONG_QUEUE_LENGTH, HELD_RUN_COUNT = (
    1000,
    20_000,
    10,
    10_000,
    4,
)
TARGET_RATIO = 2
DIGEST = f"sha256:{'0' * 64}"
ORGANIZER = Principal(role=Role.ORGANIZER, audit_label="benchmark")


@contextmanager
def create_empty_database(backend):
    with ExitStack() as stack:
        if backend == "SQLite":
            url = f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/runs.db"
        else:
            server, name = os.environ["TEST_POSTGRES_URL"], f"claims_{secrets.token_hex(6)}"
            admin = stack.enter_context(psycopg.connect(server, autocommit=True))
            admin.execute(f"CREATE DATABASE {name}")
            stack.callback(admin.execute, f"DROP DATABASE {name} WITH (FORCE)")
            url = make_url(server).set(database=name).render_as_string(hide_password=False)
        database = Database(url)
        database.apply_migrations()
        stack.callback(database.engine.dispose)
        yield database


def release_version(session, name, *, for_dry_runs=False):
    challenge = challenge_repository.get_challenge(session, "c")
    registration = DataVersionRegistration(
        challenge="c", name=name, digest=DIGEST, synthetic=for_dry_runs, for_dry_runs=for_dry_runs
    )
    data_versions.insert_data_version(
        session, challenge, challenge.site_id, registration, START_TIME
    )
    rotation.retarget_challenge_runs(session, challenge, START_TIME)
    rotation.reconcile_runs(session, challenge, START_TIME)


def populate_database(database, queue_length):
    past, indexes = (
        START_TIME - timedelta(days=30),
        range(SCORED_RUN_COUNT + HELD_RUN_COUNT + queue_length),
    )

    def build_hidden_run_row(index):
        row = {"name": f"{index:024x}", "submission_id": index + 1, "site_id": 1, "kind": "hidden"}
        row |= {"hold_seconds": 900, "turn": index // TEAM_COUNT, "version_id": 3}
        if index >= SCORED_RUN_COUNT + HELD_RUN_COUNT:
            return row
        ended = past if index < SCORED_RUN_COUNT else START_TIME + timedelta(minutes=15)
        row |= {"state": "scored", "attempt": 1, "version_id": 2 + (index >= SCORED_RUN_COUNT // 2)}
        return row | {"shown_running_at": ended, "shown_ended_at": ended}

    def build_dry_run_row(index):
        row = build_hidden_run_row(0) | {
            "name": f"d{index:023x}",
            "submission_id": index + 1,
            "turn": index // TEAM_COUNT,
        }
        return row | {"kind": "dry", "version_id": 1, "hold_seconds": 0}

    with database.open_write_session() as session:
        challenge_repository.insert_challenge(session, ChallengeSpec(name="c", title="C"))
        for name in ("dry", "v1", "v2"):
            release_version(session, name, for_dry_runs=name == "dry")
        capabilities = {
            "platform": "linux/amd64",
            "sandboxed": True,
            "hold_seconds": 900,
            "gpus": 1,
        }
        registration = WorkerRegistration(
            worker="w", host=DIGEST, slots=1, takes=["dry", "hidden"], **capabilities
        )
        dispatch.register_worker(session, 1, registration, START_TIME)
        submission = {
            "image": DIGEST,
            "description": "",
            "dry_run_only": False,
            "submitted_at": past,
        }
        vectors = {"auroc_resamples": bytes(4000), "auprc_low": 0, "auprc_high": 0}
        for table, rows in {
            Team: [
                {"challenge_id": 1, "name": str(index), "slug": str(index)}
                for index in range(TEAM_COUNT + 1)
            ],
            Submission: [submission | {"team_id": index % TEAM_COUNT + 1} for index in indexes],
            Run: [*map(build_hidden_run_row, indexes), *map(build_dry_run_row, indexes)],
            Score: [
                {"run_id": index + 1, "auroc": index, "auprc": index, **vectors}
                for index in range(SCORED_RUN_COUNT)
            ],
        }.items():
            session.exec(insert(table), params=rows)
        rotation.reconcile_runs(
            session, challenge_repository.get_challenge(session, "c"), START_TIME
        )
        session.connection().exec_driver_sql("DELETE FROM run WHERE rerun")
        if database.engine.name == "postgresql":  # as autovacuum would
            session.connection().exec_driver_sql("ANALYZE")


def claim_run(session):
    worker = workers.find_worker(session, 1, "w", takes_hidden=True)
    run = dispatch.claim_next_run(
        session, worker, ClaimRequest(worker="w", gpu_free=True), START_TIME
    )
    assert (
        dispatch.build_assignment(session, run).submission == SCORED_RUN_COUNT + HELD_RUN_COUNT + 1
    )
    assert dispatch.list_pending_queue_keys(session)


def run_sweep(session):
    lifecycle.reclaim_expired_leases(session, START_TIME)
    rotation.reconcile_runs(session, challenge_repository.get_challenge(session, "c"), START_TIME)
    dispatch.list_pending_queue_keys(session)


def create_submission(session):
    team, request = session.get_one(Team, TEAM_COUNT + 1), SubmissionCreate(image=DIGEST)
    submission = submission_repository.insert_and_enqueue_submission(
        session, team, request, image_digest=DIGEST, now=START_TIME
    )
    serializers.serialize_submission(
        session,
        submission_repository.list_submission_runs(session, ORGANIZER, submission.id),
        START_TIME,
    )


def get_last_queue_position(session):
    last = session.exec(
        select(Run).filter_by(state="queued").order_by(Run.id.desc()).limit(1)
    ).one()
    assert queue.get_queue_position(session, last, START_TIME) > SHORT_QUEUE_LENGTH


def release_and_rerun(session):
    release_version(session, "v3")
    assert len(session.exec(select(Run.id).where(Run.rerun)).all()) == TEAM_COUNT


def build_overview(session):
    overview.build_challenge_overview(
        session, challenge_repository.get_challenge(session, "c"), limit=50, now=START_TIME
    )


def measure_milliseconds(database, operation):
    with database.open_write_session() as session:
        started = time.perf_counter()
        operation(session)
        session.flush()
        elapsed_seconds = time.perf_counter() - started
        session.rollback()
    return 1000 * elapsed_seconds


def main():
    is_target_met = True
    round_counts = {
        claim_run: 200,
        create_submission: 30,
        run_sweep: 10,
        get_last_queue_position: 10,
        build_overview: 5,
        release_and_rerun: 3,
    }
    print(f"{'median ms':35}{SHORT_QUEUE_LENGTH:>8} queued{LONG_QUEUE_LENGTH:>9,} queued   ratio")
    for backend in ["SQLite", *(["PostgreSQL"] if "TEST_POSTGRES_URL" in os.environ else [])]:
        with (
            create_empty_database(backend) as short_queue_database,
            create_empty_database(backend) as long_queue_database,
        ):
            populate_database(short_queue_database, SHORT_QUEUE_LENGTH)
            populate_database(long_queue_database, LONG_QUEUE_LENGTH)
            for operation, count in round_counts.items():
                pairs = [
                    (
                        measure_milliseconds(short_queue_database, operation),
                        measure_milliseconds(long_queue_database, operation),
                    )
                    for _ in range(count)
                ]
                short, long = map(statistics.median, zip(*pairs, strict=True))
                name = operation.__name__.replace("_", " ")
                print(
                    f"{backend:11}{name:24}{short:15.1f}{long:16.1f}{long / short:8.2f}", flush=True
                )
                is_target_met &= operation is not claim_run or long <= TARGET_RATIO * short
    print(
        f"Target: a claim costs at most {TARGET_RATIO}x as much: "
        f"{'met' if is_target_met else 'MISSED'}."
    )
    sys.exit(not is_target_met)


if __name__ == "__main__":
    main()
