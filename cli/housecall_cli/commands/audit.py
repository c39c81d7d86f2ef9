"""`housecall audit`: verifies and exports the audit log of the server or a site."""

import codecs
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from housecall_cli.options import SiteFlag, require_server_extra
from housecall_cli.output.console import JsonFlag, create_progress_bar, emit_result, print_json
from housecall_cli.settings import load_settings
from housecall_core import audit_chain
from housecall_core.errors import InputError
from housecall_worker.egress import audit_log as site_audit_log
from housecall_worker.store.backup import open_existing_store

app = typer.Typer()

# A log's records, and the checkpoints that are stored with the log.
type AuditLogContents = tuple[Iterable[audit_chain.AuditRecord], list[audit_chain.AuditCheckpoint]]


@contextmanager
def _open_server_audit_log() -> Iterator[AuditLogContents]:
    # Imported here, because a site does not install the server's dependencies.
    with require_server_extra():
        from housecall_server.audit import log as server_audit_log
        from housecall_server.infrastructure.database import Database
    with Database.open_existing(load_settings().resolved_database_url) as database:
        checkpoint = server_audit_log.read_audit_checkpoint(database)
        yield server_audit_log.iterate_audit_records(database), [checkpoint]


def _detect_encoding(path: Path) -> str:
    """Return the encoding that the file's byte order mark indicates, or UTF-8 if it has none.

    PowerShell's `>` operator writes UTF-16 with a byte order mark.
    """
    with path.open("rb") as file:
        prefix = file.read(len(codecs.BOM_UTF32))
    # UTF-32 is tested first, because BOM_UTF32_LE begins with the bytes of BOM_UTF16_LE.
    if prefix.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if prefix.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-8-sig"


def _read_exported_lines(export_path: Path) -> Iterator[bytes]:
    with export_path.open(encoding=_detect_encoding(export_path), errors="replace") as file:
        first_line = next(filter(str.strip, file), None)
        if first_line is None:
            raise InputError(f"{export_path} is empty, so there is nothing to verify.")
        if first_line.lstrip().startswith("["):
            raise InputError(f"{export_path} is one array. Export the log again, without --json.")
        file.seek(0)
        yield from map(str.encode, file)


@contextmanager
def _open_audit_log(export_path: Path | None, *, use_site: bool) -> Iterator[AuditLogContents]:
    if export_path and use_site:
        raise InputError("Give either an exported file or --site, not both.")
    if export_path:
        yield audit_chain.parse_audit_records(_read_exported_lines(export_path)), []
    elif use_site:
        store = open_existing_store(load_settings().store_directory)
        # The checkpoints are read before the records, because workers may be appending to the log.
        # In the opposite order, a checkpoint could refer to a record that was appended after the
        # records were read.
        checkpoints = site_audit_log.read_audit_checkpoints(store)
        yield site_audit_log.read_audit_records(store), checkpoints
    else:
        with _open_server_audit_log() as contents:
            yield contents


@app.command("verify")
def verify_audit_log(
    export_path: Annotated[
        Path | None,
        typer.Argument(metavar="FILE", help="An exported log to verify instead of the live log."),
    ] = None,
    anchors: Annotated[
        list[str] | None,
        typer.Option("--anchor", help="An anchor from an earlier verification. Can be repeated."),
    ] = None,
    use_site: SiteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Check that no entry was edited, moved or removed. Run it on the machine that has the log."""
    external_checkpoints = list(map(audit_chain.AuditCheckpoint.parse, anchors or []))
    try:
        with (
            _open_audit_log(export_path, use_site=use_site) as (records, stored_checkpoints),
            create_progress_bar() as progress,
        ):
            head = audit_chain.verify_audit_chain(
                progress.track(records, description="Checking"),
                stored_checkpoints + external_checkpoints,
            )
    except audit_chain.AuditChainError as error:
        if as_json:
            print_json({"intact": False, "problem": str(error)})
        raise InputError(f"The audit log is not intact. {error}") from None
    emit_result(
        {"intact": True, "entries": head.number, "anchor": str(head)},
        f"The audit log is intact. Entries: {head.number:,}.\n"
        f"Store this anchor on another machine, and pass it to --anchor next time:\n{head}",
        as_json=as_json,
    )


@app.command("export")
def export_audit_log(
    use_site: SiteFlag = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON array instead.")] = False,
) -> None:
    """Print the audit log, with one JSON object on each line."""
    with _open_audit_log(None, use_site=use_site) as (records, _):
        # `emit_result` would need every record in memory, whereas lines can be streamed.
        if as_json:
            print_json([record.model_dump() for record in records])
        else:
            sys.stdout.writelines(record.to_json_line() for record in records)
