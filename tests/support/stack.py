"""A real server and real workers, as processes, and the `housecall` command to drive them."""

import json
import os
import secrets
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import httpx

HOUSECALL_COMMAND = [sys.executable, "-m", "housecall_cli"]


def wait_until(condition, *, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, (
            f"The condition is still false after {timeout_seconds} s."
        )
        time.sleep(0.05)
    return result


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class CliUser:
    """Runs `housecall` commands with its own home directory and settings."""

    def __init__(self, home, **settings):
        self.home = Path(home)
        self.settings = {"home": home, **settings}

    def build_environment(self, **settings):
        settings = self.settings | settings
        return os.environ | {
            f"HOUSECALL_{key.upper()}": str(value) for key, value in settings.items()
        }

    def __call__(self, *arguments, expected_exit_code=0, **options):
        result = subprocess.run(
            [*HOUSECALL_COMMAND, *map(str, arguments)],
            env=self.build_environment() | options.pop("env", {}),
            capture_output=True,
            text=True,
            timeout=600,
            **options,
        )
        assert result.returncode == expected_exit_code, result.stdout + result.stderr
        assert "Traceback" not in result.stderr or "[housecall]" in result.stderr
        return result

    def run_json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)


class Stack:
    def __init__(self, directory, broker_url=None):
        self.directory = directory
        self.shared_settings = {
            "broker_url": broker_url or f"sqla+sqlite:///{directory}/broker.db",
            "allow_shared_host": True,
        }
        self.organizer = CliUser(directory / "server", **self.shared_settings)
        self.operator = CliUser(directory / "site", **self.shared_settings)
        self.store_directory = self.operator.home / "site"
        # A random name lets several stacks share one Redis.
        self.site_name = f"site-{secrets.token_hex(4)}"
        self._processes = []
        self._challenge_options = []

    def spawn_process(self, command, environment, log_file_name):
        with (self.directory / log_file_name).open("a") as file:
            process = subprocess.Popen(
                command, env=environment, stdout=subprocess.PIPE, stderr=file, text=True
            )
        self._processes.append(process)
        return process

    def start_server(self, command):
        self.server = self.spawn_process(command, self.organizer.build_environment(), "server.log")
        self.url = self.server.stdout.readline().split()[-1]

    @contextmanager
    def start_services(self, command=(*HOUSECALL_COMMAND, "serve", "--port=0")):
        try:
            self.start_server(command)
            self.organizer("login", self.url, "--token", self.organizer.run_json("token")["token"])
            token = self.organizer.run_json("site", "add", self.site_name)["token"]
            self.operator("login", self.url, input=token)
            yield self
        finally:
            for process in reversed(self._processes):
                process.terminate()
                process.communicate(timeout=60)

    def create_challenge(self, *, dry_run_split, hidden_split, question=None, extra_spec_toml=""):
        spec_path = self.directory / "challenge.toml"
        spec_path.write_text(
            f'name = "c"\ntitle = "A challenge"\nsite = "{self.site_name}"\n{extra_spec_toml}'
        )
        self.organizer("challenge", "create", spec_path)
        # With this option, `add_team` keeps working after a test adds a second challenge.
        self._challenge_options = ["--challenge", "c"]
        self.operator("data", "release", dry_run_split, "--synthetic", "--for-dry-runs")
        if hidden_split:
            question_options = ["--question", question] if question else []
            self.operator("data", "release", hidden_split, *question_options)

    @cached_property
    def dry_run_token(self):
        return self.organizer.run_json("site", "add", self.site_name, "--dry-runs-only")["token"]

    @property
    def dry_run_settings(self):
        """The settings of a worker that takes only dry runs."""
        return {"takes": "dry", "server_url": self.url, "site_token": self.dry_run_token}

    def start_worker(self, **settings):
        if settings.get("takes") == "dry":
            settings = self.dry_run_settings | settings
        return self.spawn_process(
            [*HOUSECALL_COMMAND, "worker"],
            self.operator.build_environment(**settings),
            "worker.log",
        )

    def add_team(self, name):
        created_team = self.organizer.run_json("team", "add", name, *self._challenge_options)
        team = CliUser(
            self.directory / created_team["slug"], server_url=self.url, token=created_team["token"]
        )
        team.slug, team.token = created_team["slug"], created_team["token"]
        return team

    def create_http_client(self, team):
        return httpx.Client(base_url=self.url, headers={"Authorization": f"Bearer {team.token}"})
