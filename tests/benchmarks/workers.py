"""Whether four workers finish jobs that mostly wait 3.6 times as fast as one.

Needs a Docker engine and TEST_REDIS_URL. Each job is a dry run whose container sleeps, timed from
the first submission to the last result. Every worker has run the image once before.
"""

import os
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from housecall_cli.sample_data import write_synthetic_split
from tests.support.minimal_images import build_minimal_image, push_fake_image
from tests.support.stack import Stack, wait_until

TARGET_RATIO = 3.6
JOB_COUNT = 16
SLEEP_SECONDS = 3


def time_jobs(job_count, clients, image):
    start, submissions = time.perf_counter(), []
    for job in range(job_count):
        client = clients[job % len(clients)]
        body = {"image": image.digest, "dry_run_only": True}
        submissions.append((client, client.post("/api/challenges/c/submissions", json=body).json()))
    for client, submission in submissions:
        while submission["state"] in ("queued", "running"):
            query = {"seen": submission["revision"], "wait": 4}
            submission = client.get(f"/api/submissions/{submission['id']}", params=query).json()
        assert submission["state"] == "scored", submission
    return time.perf_counter() - start


def main():
    with ExitStack() as exit_stack:
        directory = Path(exit_stack.enter_context(tempfile.TemporaryDirectory()))
        write_synthetic_split(directory / "split", patient_count=400, seed=1)
        stack = exit_stack.enter_context(
            Stack(directory, os.environ["TEST_REDIS_URL"]).start_services()
        )
        stack.create_challenge(dry_run_split=directory / "split", hidden_split=None)
        image, clients = build_minimal_image(sleep_seconds=SLEEP_SECONDS), []
        for team in map(stack.add_team, "AB"):
            clients.append(exit_stack.enter_context(stack.create_http_client(team)))
            push_fake_image(clients[-1], team.slug, image)
        seconds, log = {}, directory / "worker.log"
        for names in (["a"], ["b", "c", "d"]):
            for name in names:
                stack.start_worker(worker_name=name)
            worker_count = len(names) + len(seconds)
            wait_until(
                lambda worker_count=worker_count: log.read_text().count("is ready") == worker_count
            )
            time_jobs(worker_count, clients, image)
            seconds[worker_count] = time_jobs(JOB_COUNT, clients, image)
            print(
                f"{worker_count} workers: {JOB_COUNT} jobs of {SLEEP_SECONDS} s "
                f"in {seconds[worker_count]:.1f} s"
            )
    ratio = seconds[1] / seconds[4]
    print(f"Four are {ratio:.2f} times as fast as one. The target is {TARGET_RATIO}.")
    return ratio >= TARGET_RATIO


if __name__ == "__main__":
    sys.exit(not main())
