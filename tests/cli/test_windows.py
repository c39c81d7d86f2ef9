"""The commands in a process that lacks the modules and names that Windows lacks."""

import json
import subprocess
import sys

from housecall_cli.main import COMMANDS
from tests.support.server_fixtures import on_sqlite
from tests.support.server_harness import TeamClient
from tests.support.stack import CliUser

# Runs each command line of its argument through `main`, and prints the exit codes and the output.
WINDOWS_SCRIPT = """
import contextlib, io, json, os, signal, sys

# These choose their implementation by `sys.platform`, which stays Linux.
import asyncio, billiard.compat, multiprocessing.connection, shutil, subprocess

for name in ("fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"):
    sys.modules[name] = None
for name in "SIGALRM SIGHUP SIGKILL SIGQUIT SIGXFSZ alarm pthread_sigmask siginterrupt".split():
    delattr(signal, name)
for name in '''O_DIRECTORY O_NOFOLLOW chown fdatasync fork getegid geteuid getgid getuid killpg
        pread pwrite setsid statvfs'''.split():
    delattr(os, name)

from housecall_cli.main import main

results = []
for sys.argv[1:] in json.loads(sys.argv[1]):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        try:
            main()
        except SystemExit as error:
            results.append([error.code, output.getvalue()])
print(json.dumps(results))
"""
WSL_COMMANDS = {"test", "demo", "serve", "backup", "restore"} | {
    name for name, spec in COMMANDS.items() if spec.audience == "Site operators"
}


@on_sqlite
def test_each_command_works_or_says_to_use_wsl(server, tmp_path):
    team = TeamClient(server, "A")
    (tmp_path / "gold.csv").write_text("person_id,status\n1,0\n2,1\n3,0\n4,1\n")
    (tmp_path / "scores.csv").write_text("person_id,score\n1,0.1\n2,0.9\n3,0.2\n4,0.8\n")
    working_commands = [
        ["--version"],
        ["login", server.url, "--token", team.token],
        ["init", "model"],
        ["submit", "--pushed", team.push_image().digest, "--no-follow"],
        ["status"],
        ["logs"],
        ["cancel", "1"],
        ["storage", "--prune"],
        ["leaderboard"],
        ["score", "scores.csv", "--gold", "gold.csv"],
        ["synth", "synthetic", "--patients", "50"],
        ["token"],
        ["audit", "verify"],
        *([name, "--help"] for name in COMMANDS.keys() - WSL_COMMANDS),
    ]
    command_lines = working_commands + [[name] for name in WSL_COMMANDS]
    process = subprocess.run(
        [sys.executable, "-c", WINDOWS_SCRIPT, json.dumps(command_lines)],
        env=CliUser(tmp_path).build_environment(),
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    assert process.returncode == 0, process.stderr
    for arguments, (exit_code, output) in zip(
        command_lines, json.loads(process.stdout), strict=True
    ):
        expected = (0, False) if arguments in working_commands else (1, True)
        assert (exit_code, "Run it in WSL" in output) == expected, (arguments, output)
