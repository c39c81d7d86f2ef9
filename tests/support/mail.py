"""An SMTP server on loopback, and the settings of a Housecall server that sends e-mail to it."""

import email
import email.policy
import re

import pytest
from aiosmtpd.controller import Controller

from housecall_server.notifications import run_results
from housecall_server.settings import ServerSettings
from tests.support.stack import find_free_port, wait_until

PUBLIC_URL = "http://challenge.example.org"


class Inbox(list):
    """An aiosmtpd handler that collects messages. The library dictates its hooks' names."""

    is_busy = False

    async def handle_MAIL(self, _server, _session, envelope, address, _options):  # noqa: N802
        envelope.mail_from = address
        return "451 Try later" if self.is_busy else "250 OK"

    async def handle_DATA(self, _server, _session, envelope):  # noqa: N802
        self.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return "250 OK"

    def pop_emails(self, count=1):
        wait_until(lambda: len(self) >= count, timeout_seconds=20)
        return [self.pop(0) for _ in range(count)]

    def pop_link(self, recipient, path_prefix):
        """Remove the first e-mail to `recipient` that has such a link, and return its path."""

        def pop_matching_link():
            for message in list(self):
                match = re.search(rf"{PUBLIC_URL}({path_prefix}/\w+)", message.get_content())
                if match and message["To"] == recipient:
                    self.remove(message)
                    return match[1]
            return None

        return wait_until(pop_matching_link, timeout_seconds=20)


@pytest.fixture
def inbox():
    inbox = Inbox()
    inbox.port = find_free_port()
    smtp_server = Controller(
        inbox, "127.0.0.1", inbox.port, server_hostname="test", ready_timeout=60
    )
    smtp_server.start()
    yield inbox
    smtp_server.stop()


@pytest.fixture
def mail_settings(inbox, tmp_path, monkeypatch):
    # A test sends the results of runs itself, so the periodic job must not run.
    monkeypatch.setattr(run_results, "POLL_INTERVAL_SECONDS", 3600)
    return ServerSettings(
        home=tmp_path,
        smtp_url=f"smtp://127.0.0.1:{inbox.port}",
        mail_from="Housecall <housecall@example.org>",
        public_url=PUBLIC_URL,
    )
