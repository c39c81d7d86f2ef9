"""The verification of a server's certificate by the command line's HTTP client."""

import socket
import ssl
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from housecall_cli.client.transport import HttpTransport
from housecall_core.errors import TransientError
from tests.support.redis_server import create_certificates


class EmptyResponseHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(204)
        self.end_headers()


@pytest.fixture
def port(tmp_path):
    create_certificates(tmp_path, host_name="localhost")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "redis.pem", tmp_path / "redis.key")
    with HTTPServer(("127.0.0.1", 0), EmptyResponseHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server.server_port
        server.shutdown()


def request_status(url):
    with HttpTransport(url) as transport:
        return transport.send_request("GET", "/").status_code


def test_private_authority_is_accepted_only_if_trusted_and_for_its_host(
    port, tmp_path, monkeypatch
):
    with pytest.raises(TransientError, match="CERTIFICATE_VERIFY_FAILED"):
        request_status(f"https://localhost:{port}")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    assert request_status(f"https://localhost:{port}") == 204
    with pytest.raises(TransientError, match="mismatch"):
        request_status(f"https://127.0.0.1:{port}")
    # Python's default context rejects this authority.
    with (
        pytest.raises(ssl.SSLCertVerificationError, match="key usage"),
        socket.create_connection(("127.0.0.1", port)) as connection,
    ):
        ssl.create_default_context().wrap_socket(connection, server_hostname="localhost")
