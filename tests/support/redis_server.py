"""Private Redis servers on loopback, their TLS certificates, and messages that no server sends."""

import base64
import json
import shutil
import socket
import subprocess
from contextlib import contextmanager

import pytest

from tests.support.stack import find_free_port, wait_until


def _encode_task_message(task_name, **headers):
    return json.dumps(
        {
            "body": base64.b64encode(b"[[], {}, {}]").decode(),
            "content-type": "application/json",
            "content-encoding": "utf-8",
            "headers": {"task": task_name, "id": "1", **headers},
            "properties": {"body_encoding": "base64", "delivery_tag": "1", "delivery_info": {}},
        }
    ).encode()


JUNK_MESSAGES = [
    b"not JSON",
    b"\xff\xfe\x00",
    b"",
    b"null",
    b"{}",
    b"[" * 100_000,
    b'{"body": 1, "properties": {"delivery_tag": []}, "headers": 2}',
    _encode_task_message("celery.chord_unlock"),
    _encode_task_message("housecall.wake", eta="never", compression="application/x-gzip"),
]


def create_certificates(directory, *, host_name):
    """Write the authority ca.pem, and the redis.pem and redis.key for `host_name`.

    Like many private authorities, the authority lacks the key usage that RFC 5280 requires.
    """
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    for options in (
        "-subj /CN=authority -keyout ca.key -out ca.pem",
        "-subj /CN=redis -keyout redis.key -out redis.pem -CA ca.pem -CAkey ca.key "
        f"-addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:{host_name}",
    ):
        command = f"{request} {options}".split()
        subprocess.run(command, cwd=directory, check=True, capture_output=True)


def _is_listening(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_redis_server(directory, *options, use_tls=False, port=None):
    """Yield the port of a new Redis. With `use_tls`, `directory` must hold its certificate."""
    if not shutil.which("redis-server"):
        pytest.skip("Redis tests: redis-server is not on PATH")
    port = port or find_free_port()
    port_options = f"--port {port}"
    if use_tls:
        port_options = (
            f"--port 0 --tls-port {port} --tls-cert-file redis.pem --tls-key-file redis.key "
            "--tls-auth-clients no"
        )
    command = ["redis-server", "--bind", "127.0.0.1", "--save", "", *port_options.split(), *options]
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: _is_listening(port))
            yield port
        finally:
            process.kill()
