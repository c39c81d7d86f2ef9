"""The real compose.yaml. `.ci/check-compose` runs this, since it needs images and the plugin."""

import json
import os
import secrets
import subprocess

import httpx
import pytest

from tests.support.paths import ROOT
from tests.support.stack import CliUser, find_free_port


class Compose:
    def __init__(self):
        port = find_free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.environment = os.environ | {
            "COMPOSE_PROJECT_NAME": f"housecall-test-{secrets.token_hex(3)}",
            "DOCKER_SOCKET": os.environ["DOCKER_HOST"].removeprefix("unix://"),
            "HOUSECALL_BUILD_NETWORK": "host",
            "PORT": str(port),
        }

    def __call__(self, *arguments):
        result = subprocess.run(
            ["docker", "compose", *map(str, arguments)],
            cwd=ROOT,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=1500,
        )
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
        return result.stdout

    def run_housecall(self, service, *arguments, mount):
        return self("run", "--rm", f"--volume={mount}", service, "housecall", *arguments)

    def list_leaderboard_entries(self):
        return httpx.get(f"{self.url}/api/challenges/c/leaderboard").json()["entries"]


@pytest.fixture(scope="module")
def compose():
    compose = Compose()
    try:
        compose("up", "--build", "--wait")
        yield compose
    finally:
        print(compose("logs", "--tail=40"))
        compose("down", "--volumes")
        project = compose.environment["COMPOSE_PROJECT_NAME"]
        images = [f"{project}-server", f"{project}-worker"]
        subprocess.run(["docker", "rmi", *images], capture_output=True, check=False)


def test_each_service_has_only_what_it_needs(compose, engine):
    def inspect_container(service):
        return engine.containers.get(compose("ps", "--quiet", service).strip()).attrs

    server, worker = inspect_container("server"), inspect_container("worker")
    assert {mount["Destination"] for mount in server["Mounts"]} == {
        "/var/lib/housecall",
        "/secrets",
    }
    assert not {mount["Source"] for mount in server["Mounts"]} & {
        mount["Source"] for mount in worker["Mounts"]
    }
    assert server["Config"]["User"] == "10001:10001"
    networks = [
        attributes["NetworkSettings"]["Networks"].keys()
        for attributes in (worker, inspect_container("postgres"))
    ]
    assert not networks[0] & networks[1]
    password = compose("exec", "postgres", "cat", "/secrets/password")
    assert len(password) == 48
    assert password not in compose("exec", "worker", "sh", "-c", "env; cat /secrets/*")
    assert password not in compose("logs") + compose("config")
    assert "housecall-test" in compose("exec", "worker", "docker", "ps")
    assert "NOAUTH" in compose("exec", "redis", "redis-cli", "ping")


def test_health_metrics_and_logs_are_machine_readable(compose):
    assert httpx.get(f"{compose.url}/health").json()["status"] == "ok"
    assert httpx.get(f"{compose.url}/metrics").status_code == 401
    token = compose("exec", "server", "cat", "/secrets/metrics-token")
    metrics = httpx.get(f"{compose.url}/metrics", headers={"Authorization": f"Bearer {token}"})
    assert 'housecall_healthy{check="broker"} 1.0' in metrics.text
    lines = compose("logs", "--no-log-prefix", "worker").splitlines()
    assert any("is ready" in json.loads(line)["event"] for line in lines)


def test_the_gpu_profile_adds_a_worker_that_is_given_the_gpus(compose):
    default_services = json.loads(compose("config", "--format=json"))["services"]
    services = json.loads(compose("--profile=gpu", "config", "--format=json"))["services"]
    assert services.keys() - default_services.keys() == {"gpu-worker"}
    (device,) = services["gpu-worker"]["deploy"]["resources"]["reservations"]["devices"]
    assert (device["driver"], services["gpu-worker"]["image"]) == (
        "nvidia",
        default_services["worker"]["image"],
    )


def test_a_submission_is_ranked_and_backups_survive_the_loss_of_every_volume(
    compose, images, small_split, tmp_path
):
    organizer, team = CliUser(tmp_path / "organizer"), CliUser(tmp_path / "team")
    organizer("login", compose.url, input=compose("exec", "server", "housecall", "token"))
    (tmp_path / "challenge.toml").write_text('name = "c"\ntitle = "A challenge"\n')
    organizer("challenge", "create", tmp_path / "challenge.toml")
    release = ("worker", "data", "release", "/split", "--synthetic")
    compose.run_housecall(*release, "--for-dry-runs", mount=f"{small_split}:/split:ro")
    compose.run_housecall(*release, mount=f"{small_split}:/split:ro")
    team("login", compose.url, input=organizer.run_json("team", "add", "A")["token"])
    first = team.run_json("submit", images.build_image())
    assert first["state"] == "scored"
    entries = compose.list_leaderboard_entries()
    assert [entry["name"] for entry in entries] == ["A"]
    assert "auroc-plot" in httpx.get(f"{compose.url}/challenges/c").raise_for_status().text

    backups = tmp_path / "backups"
    backups.mkdir(mode=0o700)
    os.chown(backups, 10001, 10001)
    mount = f"{backups}:/backups"
    compose.run_housecall("server", "backup", "/backups/server", mount=mount)
    compose.run_housecall("worker", "backup", "/backups/site", "--site", mount=mount)
    compose("down", "--volumes")
    compose.run_housecall("server", "restore", "/backups/server", mount=mount)
    compose.run_housecall("worker", "restore", "/backups/site", mount=mount)
    compose("up", "--wait")
    assert compose.list_leaderboard_entries() == entries
    assert team.run_json("submit", "--pushed", first["image"])["state"] == "scored"
    assert "is intact" in compose("exec", "server", "housecall", "audit", "verify")
