"""A leaderboard of 500 teams and 20,000 scored runs, against an empty route of the same app.

Needs `wrk`. Runs on SQLite, or on PostgreSQL if its first argument is `postgresql`. The server,
the load and the push are separate processes, which share this machine's cores.
"""

import hashlib
import itertools
import multiprocessing
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import httpx
import numpy as np
import uvicorn
from fastapi import Response
from sqlmodel import insert

from housecall_core.schemas.accounts import Role
from housecall_server.accounts import tokens
from housecall_server.app import create_app
from housecall_server.models import runs
from housecall_server.models.teams import Team as TeamRow
from housecall_server.settings import ServerSettings
from tests.benchmarks.claims import create_empty_database
from tests.support.server_harness import ApiClient, ServerHarness, TeamClient, WorkerClient
from tests.support.web_client import WebClient

TEAM_COUNT, RUN_COUNT, DURATION_SECONDS, ROUND_COUNT, NEW_SCORE_COUNT = 500, 20_000, 5, 2, 9
BLOCK, BLOCK_COUNT = np.random.default_rng(0).bytes(2**20), 2048
# The child processes inherit open HTTP clients, which cannot be pickled.
FORK = multiprocessing.get_context("fork")
API_PATH, PAGE_PATH = "/api/challenges/c/leaderboard", "/challenges/c"


def run_server(settings, listener):
    app = create_app(settings)

    @app.get("/empty")
    async def get_empty_response():
        return Response()

    app.router.routes.insert(0, app.router.routes.pop())  # The first route is matched fastest.
    uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False)).run([listener])


def populate_database(database):
    past, rng = datetime.now(UTC) - timedelta(days=30), np.random.default_rng(1)
    shared_noise = rng.normal(0, 0.008, 1000)

    def build_score_row(index):
        auroc = 0.55 + 0.3 * (index % TEAM_COUNT) / TEAM_COUNT + rng.normal(0, 0.01)
        resamples = ((auroc + shared_noise + rng.normal(0, 0.004, 1000)) * 1e6).astype("<i4")
        return {"run_id": index + 1, "auroc": int(auroc * 1e6), "auprc": int(auroc * 5e5)} | {
            "auroc_resamples": resamples.tobytes(),
            "auprc_low": int(resamples.min()) // 2,
            "auprc_high": int(resamples.max()) // 2,
        }

    submission = {"image": None, "description": "", "dry_run_only": False, "submitted_at": past}
    run = {"site_id": 1, "version_id": 2, "kind": "hidden", "state": "scored", "attempt": 1}
    run |= {"hold_seconds": 0, "shown_running_at": past, "shown_ended_at": past}
    teams = [
        {"challenge_id": 1, "name": f"Team {index}", "slug": f"t{index}"}
        for index in range(TEAM_COUNT)
    ]
    with database.open_write_session() as session:
        for table, rows in [
            (TeamRow, teams),
            (
                runs.Submission,
                [submission | {"team_id": index % TEAM_COUNT + 1} for index in range(RUN_COUNT)],
            ),
            (
                runs.Run,
                [
                    run | {"name": f"{index:024x}", "submission_id": index + 1}
                    for index in range(RUN_COUNT)
                ],
            ),
            (runs.Score, [build_score_row(index) for index in range(RUN_COUNT)]),
        ]:
            session.exec(insert(table), params=rows)
        session.connection().exec_driver_sql("ANALYZE" if not database.sqlite_path else "SELECT 1")


def push_repeatedly(url, team, digest, stop_event, durations):
    headers = {"Authorization": f"Bearer {team.token}"}
    with httpx.Client(base_url=url, headers=headers, timeout=600) as http:
        while not stop_event.is_set():
            location = http.post(f"{team.repository_path}/blobs/uploads/").headers["Location"]
            started, layer = time.perf_counter(), itertools.repeat(BLOCK, BLOCK_COUNT)
            http.put(location, params={"digest": digest}, content=layer).raise_for_status()
            durations.put(time.perf_counter() - started)


@contextmanager
def push_in_background(harness):
    digest = hashlib.sha256()
    for _ in range(BLOCK_COUNT):
        digest.update(BLOCK)
    stop_event, durations = FORK.Event(), FORK.Queue()
    arguments = (
        harness.url,
        TeamClient(harness, "Pusher"),
        f"sha256:{digest.hexdigest()}",
        stop_event,
        durations,
    )
    process = FORK.Process(target=push_repeatedly, args=arguments)
    process.start()
    yield
    stop_event.set()
    process.join()
    assert process.exitcode == 0
    times = [durations.get() for _ in range(durations.qsize())]
    print(f"  2 GB were pushed {len(times)} times, in a median of {statistics.median(times):.1f} s")


def start_wrk(url, seconds, *headers):
    options = [word for header in headers for word in ("-H", header)]
    command = ["wrk", "-t1", "-c16", f"-d{seconds}s", *options, url]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def measure_request_rate(url, *headers):
    output = start_wrk(url, DURATION_SECONDS, *headers).communicate()[0]
    assert "Non-2xx" not in output, output
    return float(re.search(r"Requests/sec:\s*([\d.]+)", output)[1])


def time_new_score(harness, path, numbers):
    """Time a new score, from the worker's result to the end of a response that ranks it first."""
    number = next(numbers)
    TeamClient(harness, f"New {number}").create_submission()
    harness.worker.pass_dry_run()
    run = harness.worker.start_run("hidden")
    harness.anonymous_client("GET", path)
    started = time.perf_counter()
    harness.worker.report_scores(run, 0.9 + number / 1000, 0.6 + number / 1000, spread=0.0001)
    text = harness.anonymous_client("GET", path).text
    elapsed_seconds = time.perf_counter() - started
    assert re.search(r"New \d+", text)[0] == f"New {number}"
    return elapsed_seconds


def print_measurements(harness, cookie, numbers):
    gzip = "Accept-Encoding: gzip"
    targets = {
        "empty route": ["/empty"],
        "API": [API_PATH, gzip],
        "API, not compressed": [API_PATH],
        "page": [PAGE_PATH, gzip],
        "page, signed in": [PAGE_PATH, gzip, f"Cookie: housecall={cookie}"],
    }
    rates = {name: [] for name in targets}
    for _, (name, (path, *headers)) in itertools.product(range(ROUND_COUNT), targets.items()):
        rates[name].append(measure_request_rate(harness.url + path, *headers))
    for name, samples in rates.items():
        ratio = sum(samples) / sum(rates["empty route"])
        print(f"  {name:22}{statistics.mean(samples):8,.0f} a second  {ratio:.2f} (target 0.5)")
    for name, path in [("API", API_PATH), ("page", PAGE_PATH)]:
        times = [1000 * time_new_score(harness, path, numbers) for _ in range(NEW_SCORE_COUNT)]
        median_ms = statistics.median(times)
        print(f"  a new score, {name:9}{median_ms:8.0f} ms, at most {max(times):.0f} (target 200)")


def main(backend):
    with (
        tempfile.TemporaryDirectory() as home,
        create_empty_database(backend) as database,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        url = database.engine.url.render_as_string(hide_password=False)
        settings = ServerSettings(home=home, database_url=url)
        server = FORK.Process(target=run_server, args=(settings, listener))
        server.start()
        harness = SimpleNamespace(url=f"http://127.0.0.1:{listener.getsockname()[1]}")
        try:
            with httpx.Client(base_url=harness.url, timeout=60) as harness.http_client:
                run_benchmark(harness, database)
        finally:
            server.terminate()
            server.join()


def run_benchmark(harness, database):
    with database.open_write_session() as session:
        harness.organizer = ApiClient(harness, tokens.issue_token(session, Role.ORGANIZER))
    harness.anonymous_client, harness.site = (
        ApiClient(harness),
        ServerHarness.add_site(harness, "local"),
    )
    harness.organizer.request_json("POST", "/api/challenges", {"name": "c", "title": "C"})
    ServerHarness.release_data_version(harness, "dry", synthetic=True, for_dry_runs=True)
    ServerHarness.release_data_version(harness, "v1")
    populate_database(database)
    harness.worker = WorkerClient(harness, hold_seconds=0)
    cookie, numbers = WebClient(harness, "reader").cookies["housecall"], itertools.count()
    assert len(ServerHarness.list_leaderboard_entries(harness)) == TEAM_COUNT
    for title, background_load in [
        ("Alone", nullcontext()),
        ("During a push", push_in_background(harness)),
    ]:
        print(title)
        with background_load:
            print_measurements(harness, cookie, numbers)


if __name__ == "__main__":
    main("PostgreSQL" if sys.argv[1:] == ["postgresql"] else "SQLite")
