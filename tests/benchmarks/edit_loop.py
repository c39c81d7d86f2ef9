"""The participant's loop, beside release 0.3.0: start-up, `test`, and `submit` after an edit.

    python -m tests.benchmarks.edit_loop BASELINE_PYTHON [--only NAME] [--sizes-mb 1200 5000]

BASELINE_PYTHON is the interpreter of an environment with release 0.3.0. Needs a Docker engine
and TEST_REDIS_URL. Each release has its own server and worker, and the two take turns. Processor
time is that of the commands, without the engine, the server and the worker.
"""

import argparse
import os
import resource
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import docker

from tests.support import stack as stack_module
from tests.support.images import BASE_IMAGE, PREDICT_SCRIPT
from tests.support.stack import CliUser, Stack

BASELINE_SPLIT_CODE = """
import pathlib, sys
from housecall_cli.samples import write_split
write_split(pathlib.Path(sys.argv[1]), patients=1000, seed=1)
"""


class Release:
    """A running server and worker of one release, and a team."""

    def __init__(self, python, directory, exit_stack, *, is_baseline):
        self._command = [python, "-P", "-m", "housecall_cli"]
        self._environment = {"PYTHONPATH": ""} if is_baseline else {}
        directory.mkdir()
        with self._activate():
            self.stack = Stack(directory, os.environ["TEST_REDIS_URL"])
            exit_stack.enter_context(
                self.stack.start_services([*self._command, "serve", "--port=0"])
            )
            self.stack.create_challenge(dry_run_split=directory.parent / "split", hidden_split=None)
            self.stack.start_worker(hold_seconds=0)
            self.team = self.stack.add_team("Timed")
        self.anonymous_user = CliUser(directory / "anonymous")

    @contextmanager
    def _activate(self):
        with (
            patch.object(stack_module, "HOUSECALL_COMMAND", self._command),
            patch.dict(os.environ, self._environment),
        ):
            yield

    def run_command(self, *arguments, user=None):
        with self._activate():
            return (user or self.team)(*arguments)


def measure_call(function):
    """Return the wall time of `function`, and the processor time of its child processes."""

    def read_clocks():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.perf_counter(), usage.ru_utime + usage.ru_stime

    time.sleep(0.2)  # Let the previous measurement's cleanup finish.
    before = read_clocks()
    function()
    return [end - start for start, end in zip(before, read_clocks(), strict=True)]


def compare_calls(name, run_baseline, run_current, *, round_count, max_ratio):
    """Print the medians after one untimed round. Return the current wall time and the verdict."""
    rounds = [
        measure_call(run_baseline) + measure_call(run_current) for _ in range(round_count + 1)
    ]
    old_wall, old_cpu, new_wall, new_cpu = map(statistics.median, zip(*rounds[1:], strict=True))
    is_met = new_wall <= max_ratio * old_wall
    print(
        f"{name:18} {old_wall:6.2f} s ({old_cpu:5.2f}) {new_wall:6.2f} s ({new_cpu:5.2f})  "
        f"{new_wall / old_wall:.2f}, at most {max_ratio:.2f}: {'met' if is_met else 'MISSED'}",
        flush=True,
    )
    return new_wall, is_met


def run_docker(*arguments, **options):
    subprocess.run(["docker", *map(str, arguments)], check=True, capture_output=True, **options)


def edit_script(entry_directory):
    (entry_directory / "infer.sh").write_text(f"# {secrets.token_hex()}{PREDICT_SCRIPT}")


def write_entry(directory, *, base_image):
    directory.mkdir()
    (directory / "Dockerfile").write_text(f"FROM {base_image}\nWORKDIR /app\nCOPY infer.sh /app/\n")
    edit_script(directory)
    return directory


def build_large_image(engine, directory, size_mb):
    """Add weights to /app until the image has `size_mb`, and return the image's tag."""
    directory.mkdir()
    weights_mb = size_mb - engine.images.get(BASE_IMAGE).attrs["Size"] // 10**6
    (directory / "Dockerfile").write_text(
        f"FROM {BASE_IMAGE}\n"
        f"RUN mkdir /app && head -c {weights_mb}000000 /dev/urandom >/app/weights.bin\n"
    )
    tag = f"housecall-benchmark:{size_mb}"
    run_docker("build", "--network=none", "--tag", tag, directory)
    return tag


def compare_startup(baseline, current, round_count):
    return [
        compare_calls(
            command,
            lambda command=command: baseline.run_command(command),
            lambda command=command: current.run_command(command),
            round_count=3 * round_count,
            max_ratio=1 / 2,
        )[1]
        for command in ("status", "storage")
    ]


def compare_test(baseline, current, directory, round_count):
    entry_directory = write_entry(directory / "trivial", base_image=BASE_IMAGE)
    calls = [
        lambda release=release: release.run_command(
            "test", entry_directory, user=release.anonymous_user
        )
        for release in (baseline, current)
    ]
    return [compare_calls("test", *calls, round_count=round_count, max_ratio=1 / 3)[1]]


def compare_submit(engine, baseline, current, directory, size_mb, round_count):
    base_image = build_large_image(engine, directory / f"base-{size_mb}", size_mb)
    entry_directory = write_entry(directory / f"entry-{size_mb}", base_image=base_image)
    host = baseline.stack.url.removeprefix("http://")
    name = f"{host}/{baseline.team.slug}/model:latest"
    run_docker(
        "login", host, "--username=team", "--password-stdin", input=baseline.team.token.encode()
    )

    def push_and_submit():
        edit_script(entry_directory)
        run_docker("build", "--tag", name, entry_directory)
        run_docker("push", name)
        baseline.run_command("submit", "--pushed", name, "--dry-run-only")

    def submit_directory():
        edit_script(entry_directory)
        current.run_command("submit", entry_directory, "--dry-run-only")

    return compare_calls(
        f"submit, {size_mb} MB",
        push_and_submit,
        submit_directory,
        round_count=round_count,
        max_ratio=1 / 2,
    )


def remove_large_images(engine):
    """Remove every image that has the weights of `build_large_image`."""
    weight_layers = {
        image.attrs["RootFS"]["Layers"][-1] for image in engine.images.list("housecall-benchmark")
    }
    for image in engine.images.list():
        if weight_layers.intersection(image.attrs["RootFS"].get("Layers", [])):
            subprocess.run(["docker", "rmi", "--force", image.id], capture_output=True, check=False)
    for image in engine.images.list("housecall-benchmark"):
        image.remove(force=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("baseline_python")
    parser.add_argument("--only", choices=["startup", "test", "submit"])
    parser.add_argument("--sizes-mb", type=int, nargs="+", default=[1200, 5000])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    engine, verdicts = docker.from_env(timeout=600), []
    with tempfile.TemporaryDirectory() as name, ExitStack() as exit_stack:
        directory = Path(name)
        os.environ["DOCKER_CONFIG"] = str(directory / "docker")
        exit_stack.callback(remove_large_images, engine)
        subprocess.run(
            [arguments.baseline_python, "-I", "-c", BASELINE_SPLIT_CODE, directory / "split"],
            check=True,
        )
        baseline = Release(
            arguments.baseline_python, directory / "baseline", exit_stack, is_baseline=True
        )
        current = Release(sys.executable, directory / "current", exit_stack, is_baseline=False)
        print("Median wall time (processor time): baseline, current, and their ratio")
        if arguments.only in (None, "startup"):
            verdicts += compare_startup(baseline, current, arguments.rounds)
        if arguments.only in (None, "test"):
            verdicts += compare_test(baseline, current, directory, arguments.rounds)
        if arguments.only in (None, "submit"):
            results = [
                compare_submit(engine, baseline, current, directory, size_mb, arguments.rounds)
                for size_mb in arguments.sizes_mb
            ]
            verdicts += [is_met for _, is_met in results]
            if len(results) > 1:
                growth = results[-1][0] / results[0][0]
                print(f"The largest image takes {growth:.2f}x the smallest's time; at most 1.5x.")
                verdicts.append(growth <= 1.5)
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
