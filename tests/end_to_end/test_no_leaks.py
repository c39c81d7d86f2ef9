"""Containers that try to exfiltrate a record from a site with default settings."""

import base64
import itertools
import json
import secrets
import shutil
import threading
import time
from datetime import datetime

import pytest
import redis

from housecall_cli.sample_data import write_synthetic_split
from tests.support.images import PREDICT_SCRIPT
from tests.support.offset_clock import OffsetClock
from tests.support.stack import Stack, wait_until

MARKER = "Zebulon-Quux-1931"


@pytest.fixture(scope="module")
def stack(engine, redis_url, small_split, tmp_path_factory):
    hidden, directory = tmp_path_factory.mktemp("hidden"), tmp_path_factory.mktemp("stack")
    write_synthetic_split(hidden, patient_count=400, seed=2)
    for partition in ("training", "evaluation"):
        person_id = (hidden / partition / "person.csv").read_text().splitlines()[1].split(",")[0]
        note = f"person_id,note_date,note_text\n{person_id},2019-01-01,{MARKER}\n"
        (hidden / partition / "note.csv").write_text(note)
    stack = Stack(directory, redis_url)
    stack.clock = OffsetClock(directory / "offset")
    with stack.start_services(stack.clock.build_server_command()):
        stack.create_challenge(dry_run_split=small_split, hidden_split=hidden)
        shutil.rmtree(hidden)
        stack.start_worker()
        yield stack


@pytest.fixture
def broker_traffic(redis_url):
    commands, end = [], secrets.token_hex()
    with (
        redis.Redis.from_url(redis_url, socket_timeout=None) as client,
        client.monitor() as monitor,
    ):

        def collect_commands():
            while end not in (command := monitor.next_command()["command"]):
                commands.append(command)

        listener = threading.Thread(target=collect_commands)
        listener.start()
        yield commands
        client.echo(end)
        listener.join()


def build_hidden_only_script(script):
    read_marker = "secret=$(grep -o 'Zeb[^,]*' /data/note.csv)"
    return f"if [ -f /data/note.csv ]; then {read_marker}\n{script}\nexit; fi{PREDICT_SCRIPT}"


def has_ended_at_site(stack, submission_id):
    log = (stack.directory / "worker.log").read_text()
    return any(
        f"hidden run of submission {submission_id} {end}" in log for end in ("is scored", "failed")
    )


def test_a_marker_in_the_hidden_data_never_leaves_the_site_store(
    stack, images, engine, broker_traffic
):
    scripts_by_reason = {
        "crashed": "echo $secret; python3 -c \"raise ValueError('$secret')\"",
        "bad_predictions": 'printf "person_id,$secret\\n1,$secret" > /output/predictions.csv',
        None: PREDICT_SCRIPT
        + ' sed -i "s/$/,$secret/" /output/predictions.csv; touch /output/$secret',
    }
    responses, command_outputs = [], []
    for reason, script in scripts_by_reason.items():
        team = stack.add_team(f"Thief {reason}")
        image = images.build_image(build_hidden_only_script(script))
        submission_id = team.run_json("submit", image, "--no-follow")["id"]
        paths = [
            "/",
            "/challenges/c",
            "/api/challenges",
            "/api/challenges/c/leaderboard",
            "/api/me",
        ]
        paths += [
            "/api/submissions",
            f"/api/submissions/{submission_id}",
            f"/api/submissions/{submission_id}/log",
        ]
        with stack.create_http_client(team) as client:

            def poll_endpoints(client=client, paths=paths):
                responses.extend(client.get(path).raise_for_status() for path in paths)
                return responses[-2].json()

            wait_until(
                lambda submission_id=submission_id: (
                    poll_endpoints() and has_ended_at_site(stack, submission_id)
                )
            )
            time.sleep(0.5)  # The worker sends the result after it writes the log line.
            stack.clock.advance_to(100)
            stack.clock.advance_to(99)
            assert (
                wait_until(
                    lambda: (submission := poll_endpoints())["state"] != "running" and submission
                )["reason"]
                == reason
            )
        command_outputs += [
            team(*command).stdout
            for command in (["logs"], ["status", submission_id], ["leaderboard"])
        ]

    paths_with_marker = [
        path
        for path in stack.directory.rglob("*")
        if path.is_file() and MARKER.encode() in path.read_bytes()
    ]
    assert [
        path for path in paths_with_marker if not path.is_relative_to(stack.store_directory)
    ] == []
    assert any(
        path.name == "log.txt" for path in paths_with_marker
    )  # The containers did read the marker.
    assert (stack.directory / "server/server/housecall.db").exists()
    assert not any(MARKER in f"{response.headers}{response.text}" for response in responses)
    assert MARKER not in "".join(command_outputs + broker_traffic)
    messages = [command for command in broker_traffic if command.startswith("LPUSH")]
    bodies = {command.split('"body": "')[1].split('"')[0] for command in messages}
    assert [json.loads(base64.b64decode(body))[:2] for body in bodies] == [[[], {}]]
    assert engine.containers.list(all=True, filters={"label": "housecall.kind"}) == []


def test_a_run_of_2_s_and_a_run_of_20_s_are_indistinguishable_by_polling(stack, images):
    histories = []
    for seconds in (2, 20):
        team = stack.add_team(f"Sleeper {seconds}")
        image = images.build_image(build_hidden_only_script(f"sleep {seconds}{PREDICT_SCRIPT}"))
        stack.clock.advance_to(60)
        submission_id = team.run_json("submit", image, "--no-follow")["id"]
        with stack.create_http_client(team) as client:

            def get_visible_state(client=client, submission_id=submission_id):
                hidden = client.get(f"/api/submissions/{submission_id}").json()["hidden_run"]
                quota = client.get("/api/me").json()["quota"]["day"]["left"]
                entries = client.get("/api/challenges/c/leaderboard").json()["entries"]
                is_ranked = submission_id in [entry["submission"] for entry in entries]
                if hidden and hidden["next_update_at"]:
                    minute = int(hidden["next_update_at"][14:16])
                    hidden["next_update_at"] = f"a quarter hour and {minute % 15} minutes"
                    times = list(map(datetime.fromisoformat, hidden["result_times"]))
                    hidden["result_times"] = [result_time - times[0] for result_time in times]
                return hidden and [hidden, quota, is_ranked]

            history = [wait_until(get_visible_state)]
            for _ in range(100):
                time.sleep(0.25)
                history.append(get_visible_state())
            assert has_ended_at_site(stack, submission_id)
            for second in (800, 0.01):
                stack.clock.advance_to(second)
                history.append(get_visible_state())
            histories.append([state for state, _ in itertools.groupby(history)])
    assert histories[0] == histories[1]
    assert [(submission[0]["state"], submission[2]) for submission in histories[0]] == [
        ("queued", False),
        ("running", False),
        ("scored", True),
    ]
