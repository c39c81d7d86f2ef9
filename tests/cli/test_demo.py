"""`housecall demo`, with the process runner."""

import signal
import subprocess
from itertools import takewhile

import httpx
import pytest

from housecall_cli.demo.scenario import DEMO_MODEL_NAMES
from tests.support.stack import HOUSECALL_COMMAND, CliUser


def find_leaderboard_url(lines):
    return next(line for line in lines if "leaderboard is at" in line).split()[-1]


@pytest.mark.slow
def test_demo_serves_from_the_first_score_ranks_three_versions_and_can_be_run_again(tmp_path):
    options = ["--runner", "process", "--dir", tmp_path / "demo"]
    user = CliUser(tmp_path / "home", database_url=f"sqlite:///{tmp_path}/real.db")
    with subprocess.Popen(
        [*HOUSECALL_COMMAND, "demo", "--port=0", *options],
        env=user.build_environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            url = find_leaderboard_url(process.stdout)
            api_url = url.replace("/challenges/", "/api/challenges/") + "/leaderboard"
            assert [entry["name"] for entry in httpx.get(api_url).json()["entries"]] == ["age-sex"]
            assert "age-sex" in httpx.get(url).text

            stripped_lines = map(str.strip, process.stdout)
            lines = list(takewhile(lambda line: "Ctrl-C" not in line, stripped_lines))
            assert "conan" in httpx.get(find_leaderboard_url(lines)).text
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=60) == 0
        finally:
            process.terminate()

    entries = user.run_json("demo", "--no-serve", *options)["entries"]
    assert [entry["rank"] for entry in entries] == list(range(1, len(DEMO_MODEL_NAMES) + 1))
    assert {entry["name"] for entry in entries} == set(DEMO_MODEL_NAMES)
    history_lines = lines[lines.index("AUROC on each data version") :]
    assert history_lines[1].split() == ["Name", "v1", "v2", "v3"]
    rows = [line.split() for line in history_lines[3 : 3 + len(DEMO_MODEL_NAMES)]]
    assert [(row[0], float(row[3])) for row in rows] == [
        (entry["name"], entry["auroc"]) for entry in entries
    ]
    assert not (tmp_path / "real.db").exists()
