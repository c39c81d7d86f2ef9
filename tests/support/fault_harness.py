"""A server and three workers with dedicated services and disk, and faults to inject."""

import errno
import os
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import docker
import pytest
import redis

from housecall_core.broker import get_queue_name
from housecall_server.jobs.sweeper import SWEEP_INTERVAL_SECONDS
from tests.support.offset_clock import OffsetClock
from tests.support.paths import ROOT
from tests.support.redis_server import JUNK_MESSAGES
from tests.support.stack import Stack, find_free_port

SERVICES_SCRIPT_PATH = ROOT / ".ci" / "services"
FAULT_KINDS = [
    "worker",
    "server",
    "redis",
    "postgres",
    "docker",
    "docker gracefully",
    "disk",
    "clock ahead",
    "clock behind",
    "junk messages",
]
CLOCK_STEP_SECONDS = [3600, 30 * 86_400, 400 * 86_400]
WORKER_NAMES = ["one", "two", "three"]


class FaultInjectionHarness:
    def __init__(self, log_directory, exit_stack):
        """Start the services. The server's files and the site store share a 512 MB tmpfs."""
        self._state_directory = Path(tempfile.mkdtemp(prefix="housecall-faults-", dir="/var/tmp"))
        exit_stack.callback(self._remove_state_directory)
        self.disk_directory, self.scratch_directory = (
            self._state_directory / "disk",
            self._state_directory / "tmp",
        )
        self.engine_directory = self._state_directory / "docker"
        for path in (self.disk_directory, self.scratch_directory):
            path.mkdir()
        subprocess.run(
            ["mount", "-t", "tmpfs", "-o", "size=512m", "none", self.disk_directory], check=True
        )
        exit_stack.callback(self._run_services_script, "stop", "--minimal")
        exports = self._run_services_script("start", "--minimal").replace("export ", "").split()
        variables = dict(line.split("=", 1) for line in exports)
        self.database_url = variables["TEST_POSTGRES_URL"]
        self.engine = exit_stack.enter_context(closing(docker.APIClient(variables["DOCKER_HOST"])))
        patch = exit_stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("DOCKER_HOST", variables["DOCKER_HOST"])
        patch.setenv("TMPDIR", str(self.scratch_directory))

        stack = self.stack = Stack(log_directory, variables["TEST_REDIS_URL"])
        stack.store_directory = self.disk_directory / "site"
        stack.organizer.settings |= {
            "home": self.disk_directory / "server",
            "database_url": self.database_url,
            "min_free_disk_mb": 300,
        }
        stack.operator.settings |= {
            "site_store": stack.store_directory,
            "min_free_disk_mb": 300,
            "hold_seconds": 0,
            "hidden_runs_per_day": 10_000,
        }
        self._redis_url = variables["TEST_REDIS_URL"]
        self._clock = OffsetClock(log_directory / "offset")
        # Clock steps overlap other faults, but not each other, since two steps could cancel out.
        self._clock_executor = exit_stack.enter_context(ThreadPoolExecutor(1))
        self._serve_command = self._clock.build_server_command(find_free_port())
        exit_stack.enter_context(stack.start_services(self._serve_command))
        self.workers = {}
        self.worker_exit_codes = []

    @classmethod
    @contextmanager
    def start_services(cls, log_directory):
        with ExitStack() as exit_stack:
            yield cls(log_directory, exit_stack)

    def _remove_state_directory(self):
        """Unmount the tmpfs and any mounts left by a killed engine, then delete the state."""
        for line in reversed(Path("/proc/mounts").read_text().splitlines()):
            if Path(mount_point := line.split()[1]).is_relative_to(self._state_directory):
                subprocess.run(["umount", mount_point], check=True)
        shutil.rmtree(self._state_directory)

    def _run_services_script(self, *arguments):
        environment = os.environ | {"SERVICES_DIR": str(self._state_directory)}
        return subprocess.run(
            [SERVICES_SCRIPT_PATH, *arguments],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        ).stdout

    def ensure_workers_running(self):
        for name in WORKER_NAMES:
            if name in self.workers and self.workers[name].poll() is not None:
                self.worker_exit_codes.append(self.workers.pop(name).returncode)
            if name not in self.workers:
                self.workers[name] = self.stack.start_worker(worker_name=name)

    def inject_fault(self, fault_kind, duration_seconds, rng):
        if fault_kind == "worker":
            busy_worker_names = [
                name
                for name in WORKER_NAMES
                if any((self.stack.store_directory / "work" / name).glob("*"))
            ]
            self.workers[rng.choice(busy_worker_names or WORKER_NAMES)].kill()
            time.sleep(duration_seconds)
        elif fault_kind == "server":
            self.stack.server.kill()
            time.sleep(duration_seconds)
            self.stack.start_server(self._serve_command)
        elif fault_kind == "disk":
            with self._fill_disk():
                time.sleep(duration_seconds)
        elif fault_kind.startswith("clock"):
            sign = 1 if fault_kind == "clock ahead" else -1
            step_seconds = sign * rng.choice(CLOCK_STEP_SECONDS)
            self._clock_executor.submit(self._step_clock, step_seconds, duration_seconds)
        elif fault_kind == "junk messages":
            with closing(redis.Redis.from_url(self._redis_url)) as client:
                queue_name = get_queue_name(self.stack.site_name)
                client.lpush(queue_name, *rng.sample(JUNK_MESSAGES, len(JUNK_MESSAGES)))
        else:
            service, _, gracefully = fault_kind.partition(" ")
            self._run_services_script("end", service, "INT" if gracefully else "KILL")
            time.sleep(duration_seconds)
            self._run_services_script("revive", service)

    def _step_clock(self, step_seconds, duration_seconds):
        """Step the server's clock, and undo the step after at least one sweep."""
        self._clock.step(step_seconds)
        time.sleep(SWEEP_INTERVAL_SECONDS + duration_seconds)
        self._clock.step(-step_seconds)

    def wait_for_correct_clock(self):
        self._clock_executor.shutdown()

    @contextmanager
    def _fill_disk(self):
        with tempfile.TemporaryFile(dir=self.disk_directory, buffering=0) as padding_file:
            try:
                while True:
                    padding_file.write(bytes(2**20))
            except OSError as error:
                assert error.errno == errno.ENOSPC
            yield
