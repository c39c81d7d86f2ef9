"""The server's notifier and the worker's consumer, on Redis servers with TLS and ACLs."""

import hashlib
import threading
from contextlib import closing, contextmanager, nullcontext
from unittest.mock import Mock

import pytest
import redis
from kombu import Connection
from pydantic import ValidationError

from housecall_core.broker import derive_broker_password
from housecall_core.errors import InputError
from housecall_server.infrastructure.redis_users import update_queue_users
from housecall_server.jobs.broker_users import update_broker_users
from housecall_server.settings import ServerSettings
from housecall_worker.daemon import celery_app
from housecall_worker.settings import SiteSettings
from tests.support.redis_server import JUNK_MESSAGES, create_certificates, run_redis_server
from tests.support.server_harness import ServerHarness, TeamClient
from tests.support.stack import wait_until

PASSWORD = "the-servers-password"
TIMEOUT_SECONDS = 30


@pytest.fixture(autouse=True)
def _shorten_retry_interval(monkeypatch):
    monkeypatch.setattr(celery_app, "_RETRY_INTERVAL_SECONDS", 0.01)


@contextmanager
def run_server(home, broker_url, **settings):
    with ServerHarness(
        ServerSettings(home=home, broker_url=broker_url, **settings)
    ).run_server() as server:
        server.create_default_challenge()
        update_users(server)
        yield server


def update_users(server):
    update_broker_users(server.database, server.context.unit_of_work.worker_notifier)


def is_broker_healthy(server):
    return server.anonymous_client("GET", "/health").json()["broker"]


@contextmanager
def run_consumer(site_token, **settings):
    """Yield a semaphore that is released for each message on the queue of the site `local`."""
    wake_semaphore, stop_event = threading.Semaphore(0), threading.Event()
    thread = threading.Thread(
        target=lambda: celery_app.consume_wake_messages(
            SiteSettings(**settings),
            site_name="local",
            site_token=site_token,
            on_wake=wake_semaphore.release,
            stop_event=stop_event,
        )
    )
    thread.start()
    try:
        yield wake_semaphore
    finally:
        stop_event.set()
        thread.join()


def assert_next_notification_arrives(server, wake_semaphore, queue_key="local"):
    while wake_semaphore.acquire(blocking=False):
        pass
    server.context.unit_of_work.worker_notifier.notify_workers(queue_key)
    assert wake_semaphore.acquire(timeout=TIMEOUT_SECONDS)


@pytest.fixture
def port(tmp_path):
    with run_redis_server(tmp_path, "--requirepass", PASSWORD) as port:
        yield port


@pytest.fixture
def server(tmp_path, port):
    with run_server(tmp_path, f"redis://:{PASSWORD}@127.0.0.1:{port}/1") as server:
        yield server


def connect_as_site(port, queue_name, token):
    password = derive_broker_password(hashlib.sha256(token.encode()).hexdigest())
    return closing(
        redis.Redis("127.0.0.1", port, db=1, username=queue_name, password=password, retry=None)
    )


def create_site_token(server, name, *, replace=False, **fields):
    token = server.organizer.request_json(
        "POST", "/api/sites", {"name": name, **fields}, params={"replace": replace}
    )["token"]
    update_users(server)
    return token


def test_submission_wakes_a_worker_over_tls_with_a_private_authority(tmp_path):
    create_certificates(tmp_path, host_name="localhost")
    settings = {"broker_ca_file": tmp_path / "ca.pem"}
    with (
        run_redis_server(tmp_path, "--requirepass", PASSWORD, use_tls=True) as port,
        run_server(tmp_path, f"rediss://:{PASSWORD}@localhost:{port}", **settings) as server,
        run_consumer(
            server.site.token, broker_url=f"rediss://localhost:{port}", **settings
        ) as wake_semaphore,
    ):
        assert wake_semaphore.acquire(timeout=TIMEOUT_SECONDS)  # The worker's registration.
        TeamClient(server, "A").create_submission()
        assert wake_semaphore.acquire(timeout=TIMEOUT_SECONDS)
        assert is_broker_healthy(server)


@pytest.mark.parametrize(
    ("host_name", "ca_file_name", "expected_error"),
    [("localhost", None, "local issuer"), ("other.example", "ca.pem", "Hostname mismatch")],
)
def test_server_and_worker_reject_an_unverified_certificate(
    tmp_path, monkeypatch, caplog, host_name, ca_file_name, expected_error
):
    monkeypatch.setattr(celery_app, "_OUTAGE_WARNING_SECONDS", 0)
    create_certificates(tmp_path, host_name=host_name)
    settings = {"broker_ca_file": ca_file_name and tmp_path / ca_file_name}

    def list_loggers_with_error():
        records = [record for record in caplog.records if expected_error in record.getMessage()]
        return {record.name.partition(".")[0] for record in records}

    with (
        run_redis_server(tmp_path, "--requirepass", PASSWORD, use_tls=True) as port,
        run_server(tmp_path, f"rediss://:{PASSWORD}@localhost:{port}", **settings) as server,
        run_consumer(server.site.token, broker_url=f"rediss://localhost:{port}", **settings),
    ):
        wait_until(lambda: list_loggers_with_error() >= {"housecall_server", "housecall_worker"})
        assert not is_broker_healthy(server)


@pytest.mark.parametrize("query", ["ssl_cert_reqs=none", "ssl_check_hostname=false", "ssl=0"])
def test_url_cannot_disable_verification(query):
    with pytest.raises(ValidationError, match="always verified"):
        SiteSettings(broker_url=f"rediss://localhost?{query}")


def test_site_can_only_read_its_own_queue(server, port):
    with connect_as_site(port, "housecall.north", create_site_token(server, "north")) as client:
        assert client.brpop("housecall.north", timeout=0.01) is None
        for command in (
            "LPUSH housecall.local junk",
            "LPUSH housecall.north junk",
            "BRPOP housecall.local 0.01",
            "DEL housecall.local",
            "PUBLISH celery.pidbox junk",
            "KEYS *",
            "ACL LIST",
        ):
            with pytest.raises(redis.exceptions.NoPermissionError):
                client.execute_command(*command.split())


def test_dry_run_token_opens_only_the_queue_of_dry_runs(server, port):
    token = create_site_token(server, "local", dry_runs_only=True)
    with (
        connect_as_site(port, "housecall.local", token) as client,
        pytest.raises(redis.AuthenticationError),
    ):
        client.ping()
    with run_consumer(token, broker_url=f"redis://127.0.0.1:{port}/1", takes="dry") as semaphore:
        assert_next_notification_arrives(server, semaphore, "local:dry")


def test_revoked_token_loses_its_open_connection(server, port):
    with connect_as_site(port, "housecall.local", server.site.token) as client:
        assert client.ping()
        create_site_token(server, "local", replace=True)
        with pytest.raises(redis.ConnectionError):
            client.ping()


def test_worker_survives_every_junk_message_on_redis(server, port):
    with (
        run_consumer(server.site.token, broker_url=f"redis://127.0.0.1:{port}/1") as semaphore,
        closing(redis.Redis("127.0.0.1", port, db=1, password=PASSWORD)) as client,
    ):
        client.lpush("housecall.local", *JUNK_MESSAGES)
        wait_until(lambda: not client.llen("housecall.local"))
        assert_next_notification_arrives(server, semaphore)


def test_worker_survives_a_junk_message_on_the_embedded_broker(tmp_path):
    with (
        run_server(tmp_path, None) as server,
        Connection(server.context.settings.effective_broker_url) as connection,
    ):
        channel = connection.default_channel
        for message in ("text", None, {}):
            channel._put("housecall.local", message)
        with run_consumer(server.site.token, home=tmp_path) as semaphore:
            wait_until(lambda: not channel._size("housecall.local"))
            assert_next_notification_arrives(server, semaphore)


def test_users_are_recreated_after_redis_restarts(tmp_path):
    with run_redis_server(tmp_path, "--requirepass", PASSWORD) as port:
        pass
    with (
        run_server(tmp_path, f"redis://:{PASSWORD}@127.0.0.1:{port}") as server,
        run_consumer(server.site.token, broker_url=f"redis://127.0.0.1:{port}") as semaphore,
    ):
        for _ in range(2):
            with run_redis_server(tmp_path, "--requirepass", PASSWORD, port=port):
                wait_until(lambda: update_users(server) or is_broker_healthy(server))
                assert_next_notification_arrives(server, semaphore)


def test_no_worker_reads_from_a_redis_that_anyone_could_write_to(tmp_path, caplog):
    with (
        run_redis_server(tmp_path) as port,
        run_server(tmp_path, f"redis://127.0.0.1:{port}") as server,
        closing(redis.Redis("127.0.0.1", port)) as client,
    ):
        assert "housecall.local" in client.acl_users()
        client.config_set("protected-mode", "no")
        update_users(server)
        assert client.acl_users() == ["default"]
        assert not is_broker_healthy(server)
        assert "Set `requirepass`" in caplog.text


@pytest.mark.parametrize(
    ("version", "bind", "is_open"),
    [
        ("6.2.14", "0.0.0.0", True),
        ("6.2.14", "127.0.0.1 -::1", False),
        ("6.2.14", "", False),
        ("7.0.15", "* -::*", False),
    ],
)
def test_bind_directive_disables_protected_mode_only_in_redis_6(version, bind, is_open):
    config = {"protected-mode": "yes", "bind": bind}
    client = Mock(
        acl_getuser={"default": {"flags": ["on", "nopass"]}}.get,
        config_get=lambda name: {name: config[name]},
        info=lambda _section: {"redis_version": version},
    )
    with pytest.raises(InputError, match="requirepass") if is_open else nullcontext():
        update_queue_users(client, {"housecall.local": [PASSWORD]})
    assert client.execute_command.called is not is_open


def test_redis_that_forbids_acl_commands_is_reported_with_the_cause(tmp_path, caplog):
    with (
        run_redis_server(tmp_path, "--rename-command", "ACL", "") as port,
        run_server(tmp_path, f"redis://127.0.0.1:{port}") as server,
    ):
        assert not is_broker_healthy(server)
        assert caplog.text.count("a user who may run ACL commands") == 1
        TeamClient(server, "A").create_submission()
        assert server.worker.claim_run()


def test_worker_refuses_the_servers_password_and_names_the_right_url():
    settings = SiteSettings(broker_url=f"rediss://:{PASSWORD}@localhost:6380/0")
    with pytest.raises(InputError, match=r"set broker_url to rediss://localhost:6380/0\.") as error:
        celery_app.check_broker_settings(settings)
    assert PASSWORD not in str(error.value)


def test_worker_refuses_an_unreadable_authority_file(tmp_path):
    with pytest.raises(InputError, match="not a readable PEM file"):
        celery_app.check_broker_settings(SiteSettings(broker_ca_file=tmp_path / "absent.pem"))
