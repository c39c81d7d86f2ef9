"""Drives Housecall through its command and its files, without importing it."""

import json
import os
import sqlite3
import subprocess
import sys
import tarfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

FIXTURE_DIRECTORY = Path(__file__).parent / "v0_3_0"
ARCHIVE_PATH = FIXTURE_DIRECTORY / "installation.tar.xz"
COMMAND = (sys.executable, "-P", "-m", "housecall_cli")
TIMEOUT_SECONDS = 300


def extract_archive(directory):
    """Extract `home`, `server-backup`, `site-backup` and `draft-report` into `directory`."""
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(directory, filter="fully_trusted")  # keeps the modes exactly
    return directory


def load_expected(name):
    return json.loads((FIXTURE_DIRECTORY / f"{name}.json").read_text(encoding="utf-8"))


class Installation:
    """A server and a site that share `directory/home`. Commands run in `directory`."""

    def __init__(self, directory):
        self.directory = directory
        self.home = directory / "home"
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith("HOUSECALL_")
        } | {
            "HOUSECALL_HOME": str(self.home),
            "HOUSECALL_WORKER_NAME": "worker-a",
            "HOUSECALL_MIN_FREE_DISK_MB": "0",
            "LOGNAME": "operator",  # the actor in the site's audit log
        }

    def run_command(self, command_line, *, check=True, **variables):
        """Run `housecall COMMAND_LINE` with extra environment `variables`, confirming prompts."""
        result = subprocess.run(
            [*COMMAND, *command_line.split()],
            cwd=self.directory,
            env=self.environment | variables,
            input="y\n",
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
        assert not (check and result.returncode), f"{command_line}: {result.stdout}{result.stderr}"
        return result

    def run_json(self, command_line, **options):
        output = self.run_command(f"{command_line} --json", **options).stdout
        return json.loads(output.lstrip())

    def query_database(self, statement, *parameters):
        with closing(sqlite3.connect(self.home / "server/housecall.db")) as connection, connection:
            return connection.execute(statement, parameters).fetchall()

    def wait_until_idle(self):
        """Wait until every run has ended and the server's audit log has recorded its end."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while self.query_database(
            "SELECT 1 FROM run WHERE state IN ('queued', 'running') UNION SELECT 1 FROM audit_due"
        ):
            assert time.monotonic() < deadline, f"Runs are pending after {TIMEOUT_SECONDS} s."
            time.sleep(0.2)

    @contextmanager
    def run_server(self, *options):
        """Run `housecall serve` on a free port, and yield its URL."""
        log_path = self.directory / "serve.log"
        with (
            log_path.open("w") as log,
            subprocess.Popen(
                [*COMMAND, "serve", "--port=0", *options],
                env=self.environment,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            ) as process,
        ):
            try:
                first_line = process.stdout.readline()
                assert "http://" in first_line, log_path.read_text()
                url = first_line.split()[-1]
                self._update_login_urls(url)
                yield url
            finally:
                process.terminate()

    def _update_login_urls(self, url):
        path = self.home / "logins.json"
        logins = json.loads(path.read_text())
        path.write_text(json.dumps({role: logins[role] | {"server_url": url} for role in logins}))
