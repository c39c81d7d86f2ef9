"""Prints one-time links, which invite a user or reset a password."""

from datetime import datetime

from housecall_cli.output.console import emit_result, format_local_time, print_stderr, print_stdout


def print_one_time_link(url: str, expires_at: datetime, *, as_json: bool) -> None:
    def print_text() -> None:
        print_stderr(f"This link works once, until {format_local_time(expires_at)}:")
        print_stdout(url)

    emit_result({"url": url, "expires_at": expires_at.isoformat()}, print_text, as_json=as_json)
