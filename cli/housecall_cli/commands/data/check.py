"""`housecall data check`: validate an OMOP export."""

from functools import partial
from typing import Annotated

import typer

from housecall_cli.commands.data.question_options import QUESTION_HELP, AsOfOption, LabelsOption
from housecall_cli.commands.encoding_option import EncodingOption
from housecall_cli.commands.source_options import SourceArgument, VocabularyOption, open_export
from housecall_cli.output.console import JsonFlag, emit_result, print_stderr
from housecall_cli.output.validation import print_validation_report, serialize_validation_report
from housecall_cli.settings import load_settings
from housecall_core.errors import InputError
from housecall_data.questions.loading import load_question
from housecall_data.splitting.presplit import is_split_directory
from housecall_data.validation.service import validate_export
from housecall_worker.store.site_store import SiteStore


def check_export(
    source: SourceArgument,
    question: Annotated[str | None, typer.Option(metavar="FILE|NAME", help=QUESTION_HELP)] = None,
    as_of: AsOfOption = None,
    labels: LabelsOption = None,
    vocabulary: VocabularyOption = None,
    encoding: EncodingOption = "utf-8",
    as_json: JsonFlag = False,
) -> None:
    """List an export's tables, row counts and problems. Fail if a problem would stop a split."""
    if question is None and (as_of or labels):
        raise InputError(f"{'--as-of' if as_of else '--labels'} needs --question.")
    loaded_question = None if question is None else load_question(question, labels_path=labels)
    # Extracted files are patient data, so they are written inside the site store.
    scratch_directory = SiteStore(load_settings().store_directory).root
    with open_export(source, vocabulary, scratch_directory) as source_path:
        if is_split_directory(source_path):
            raise InputError(
                f"{source_path} is a split, not an export. "
                "Check it with `housecall data release --dry-run`."
            )
        report = validate_export(
            source_path,
            scratch_directory,
            question=loaded_question,
            as_of=as_of,
            encoding=encoding,
            log_progress=print_stderr,
        )
    emit_result(
        serialize_validation_report(report),
        partial(print_validation_report, report),
        as_json=as_json,
    )
    if report.error_count:
        raise typer.Exit(1)
