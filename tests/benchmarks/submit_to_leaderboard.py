"""The time that Housecall adds to each container, from submission to leaderboard.

Needs a Docker engine and TEST_REDIS_URL. The baseline makes the same containers with the same
options through bare SDK calls, and alternates with the platform.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import docker

from housecall_cli.client.api import ApiClient
from housecall_cli.sample_data import write_synthetic_split
from housecall_core.contract import Contract, ResourceLimits, Stage, list_stage_mounts
from housecall_core.schemas.submissions import SubmissionCreate, SubmissionPublic
from housecall_worker.runners.base import StageSpec
from housecall_worker.runners.docker.image_inspection import inspect_image
from housecall_worker.runners.docker.sandbox import build_container_options
from tests.support.images import ImageFactory
from tests.support.stack import Stack

TARGET_SECONDS = 0.045
ROUND_COUNT = 25


def run_bare_containers(api, image, stages, split, directory, ownership_archive):
    for stage in stages * 2:  # a dry run and a hidden run
        paths = {
            mount: (split if mount.read_only else directory) / mount.directory_name
            for mount in list_stage_mounts(Contract.COVID, stage)
        }
        for mount, path in paths.items():
            if not mount.read_only:
                path.mkdir(exist_ok=True)
                path.chmod(0o777)
        limits = ResourceLimits(cpus=min(4, os.cpu_count()))
        spec = StageSpec(stage, None, directory, paths, limits, None, None, None)
        options = build_container_options(api, spec, image=image, owner="bare", as_image_user=False)
        container = api.create_container(**options)
        api.put_archive(container, "/", ownership_archive)
        api.start(container)
        assert api.wait(container)["StatusCode"] == 0
        api.remove_container(container, v=True)


def run_submission(client, digest):
    submission = client.request_json(
        SubmissionPublic, "POST", "/challenges/c/submissions", SubmissionCreate(image=digest)
    )
    while not submission.state.has_ended:
        submission = client.wait_for_submission_change(submission)
    assert submission.state == "scored"
    assert client.get_leaderboard("c").entries


def measure_seconds(function, *arguments):
    time.sleep(0.2)  # Let the previous measurement's cleanup finish.
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def main():
    engine = docker.from_env()
    is_target_met = True
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        images = ImageFactory(engine, directory)
        write_synthetic_split(directory / "dry", patient_count=1000, seed=1)
        write_synthetic_split(directory / "hidden", patient_count=3000, seed=2)
        with Stack(directory, os.environ["TEST_REDIS_URL"]).start_services() as stack:
            quota_toml = "[quota]\nday = 999\nweek = 999\ntotal = 999"
            stack.create_challenge(
                dry_run_split=directory / "dry",
                hidden_split=directory / "hidden",
                extra_spec_toml=quota_toml,
            )
            stack.start_worker(hold_seconds=0)
            team = stack.add_team("Timed")
            print("containers  bare SDK  Housecall  added per container (median, quartiles)")
            for stages, train_script in (
                ([Stage.INFER], None),
                ([Stage.TRAIN, Stage.INFER], "true"),
            ):
                image = images.build_image(train_script=train_script)
                digest = team.run_json("submit", image)["image"]
                ownership_archive = inspect_image(
                    engine.api,
                    image,
                    working_directory="/app",
                    owner="bare",
                    temporary_directory=directory,
                ).ownership_archive
                baseline = (
                    engine.api,
                    image,
                    stages,
                    directory / "hidden",
                    directory,
                    ownership_archive,
                )
                with ApiClient(stack.url, team.token) as client:
                    pairs = [
                        (
                            measure_seconds(run_bare_containers, *baseline),
                            measure_seconds(run_submission, client, digest),
                        )
                        for _ in range(ROUND_COUNT)
                    ]
                count = 2 * len(stages)
                low, added, high = statistics.quantiles((b - a) / count for a, b in pairs)
                bare_seconds, housecall_seconds = map(statistics.median, zip(*pairs, strict=True))
                print(
                    f"{count:10}  {bare_seconds:6.3f} s  {housecall_seconds:7.3f} s  "
                    f"{added:.3f} s ({low:.3f}-{high:.3f})"
                )
                is_target_met &= added <= TARGET_SECONDS
                engine.images.remove(f"housecall-entry:{digest[7:]}")
        images.remove_images()
    print(
        f"Target: at most {TARGET_SECONDS} s per container: {'met' if is_target_met else 'MISSED'}."
    )
    sys.exit(not is_target_met)


if __name__ == "__main__":
    main()
