"""Sends plain-text e-mail over SMTP."""

import logging
import smtplib
import ssl
from dataclasses import dataclass
from email.message import EmailMessage
from email.utils import formatdate, make_msgid
from urllib.parse import unquote, urlsplit

from housecall_core.identifiers import LOOPBACK_HOSTS
from housecall_core.tls import allow_nonconforming_certificates
from housecall_server.settings import ServerSettings

_SMTP_TIMEOUT_SECONDS = 20

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OutgoingEmail:
    recipient: str
    subject: str  # User-supplied text goes in `body`, never in this header.
    body: str


class SmtpMailer:
    def __init__(self, settings: ServerSettings) -> None:
        self.is_configured = settings.smtp_url is not None
        self.public_url = (settings.public_url or "").rstrip("/")
        self._smtp_url = urlsplit(settings.smtp_url or "")
        self._sender = settings.mail_from

    def send_emails(self, *emails: OutgoingEmail) -> bool:
        """Send `emails`, and return False if the attempt failed and should be retried.

        If the SMTP server rejects an individual e-mail, the rejection is logged, and does not make
        the result False.
        """
        if not (self.is_configured and emails):
            return True
        try:
            with self._open_connection() as connection:
                self._start_tls_and_authenticate(connection)
                for email in emails:
                    self._send_email(connection, email)
        except OSError as error:
            log.warning("E-mail could not be sent through %s: %s", self._smtp_url.hostname, error)
            return False
        return True

    def _open_connection(self) -> smtplib.SMTP:
        host, port = self._smtp_url.hostname or "", self._smtp_url.port or 0
        local_hostname = urlsplit(self.public_url).hostname
        if self._smtp_url.scheme == "smtps":
            context = _create_tls_context()
            return smtplib.SMTP_SSL(
                host, port, local_hostname, timeout=_SMTP_TIMEOUT_SECONDS, context=context
            )
        return smtplib.SMTP(host, port, local_hostname, timeout=_SMTP_TIMEOUT_SECONDS)

    def _start_tls_and_authenticate(self, connection: smtplib.SMTP) -> None:
        # An e-mail can contain a password reset link, which is equivalent to a password. TLS is
        # therefore required unless the SMTP server is on a loopback address.
        if self._smtp_url.scheme == "smtp" and self._smtp_url.hostname not in LOOPBACK_HOSTS:
            connection.starttls(context=_create_tls_context())
        if self._smtp_url.username:
            connection.login(
                unquote(self._smtp_url.username), unquote(self._smtp_url.password or "")
            )

    def _send_email(self, connection: smtplib.SMTP, email: OutgoingEmail) -> None:
        message = EmailMessage()
        message["From"] = self._sender
        message["To"] = email.recipient
        message["Subject"] = email.subject
        message["Date"] = formatdate(usegmt=True)
        message["Message-ID"] = make_msgid(domain=urlsplit(self.public_url).hostname)
        message["Auto-Submitted"] = "auto-generated"
        message.set_content(email.body, cte="quoted-printable")
        try:
            connection.send_message(message, to_addrs=[email.recipient])
        except (smtplib.SMTPRecipientsRefused, smtplib.SMTPDataError) as error:
            log.warning("The mail server rejected an e-mail: %s", error)


def _create_tls_context() -> ssl.SSLContext:
    return allow_nonconforming_certificates(ssl.create_default_context())
