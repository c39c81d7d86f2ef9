"""The SOURCE argument and the `--vocabulary` option of the commands that read an OMOP export."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from housecall_cli.output.console import print_stderr
from housecall_cli.settings import load_settings
from housecall_core.errors import InputError
from housecall_core.files import path_exists
from housecall_data.questions.schema import Question
from housecall_data.readers.sources import is_connection_string, open_source
from housecall_data.splitting.presplit import is_split_directory
from housecall_data.validation.external_cohorts import check_atlas_definitions
from housecall_data.validation.labels import build_missing_labels_error
from housecall_worker.store.site_store import SiteStore

SOURCE_HELP = "An OMOP export: a directory, a zip, or postgresql://USER@HOST/DATABASE?schema=NAME."
SourceArgument = Annotated[str, typer.Argument(metavar="SOURCE", help=SOURCE_HELP)]
VocabularyOption = Annotated[
    str | None,
    typer.Option(
        "--vocabulary",
        metavar="DIR|ZIP",
        help="A vocabulary outside the export, such as a download from Athena.",
    ),
]


@contextmanager
def open_export(
    source: str,
    vocabulary: str | None,
    scratch_directory: Path | None = None,
    *,
    question: Question | None = None,
    needs_labels: bool = True,
) -> Iterator[Path]:
    """Yield the path of the export that SOURCE names.

    A database's copy is patient data, so `scratch_directory` defaults to the site store. The
    copy can take hours, so `question` and `vocabulary` are checked before it starts.
    """
    if vocabulary and is_connection_string(vocabulary):
        raise InputError(
            "--vocabulary must be a directory or a zip. For a vocabulary in the database of "
            "SOURCE, add &vocabulary_schema=NAME to that URL."
        )
    if vocabulary and not path_exists(Path(vocabulary)):
        raise InputError(f"--vocabulary: {vocabulary} does not exist.")
    if is_connection_string(source):
        if question:
            _check_question(question, needs_labels=needs_labels)
        scratch_directory = scratch_directory or SiteStore(load_settings().store_directory).root
    elif vocabulary and is_split_directory(Path(source)):
        raise InputError(
            f"{source} is already split, so --vocabulary does not apply. Put concept_ancestor in "
            "the split's directory vocabulary/."
        )
    with open_source(
        source,
        scratch_directory or Path(),
        vocabulary_path=Path(vocabulary) if vocabulary else None,
        log_progress=print_stderr,
    ) as source_path:
        yield source_path


def _check_question(question: Question, *, needs_labels: bool) -> None:
    """Raise InputError if `question` would fail on any database."""
    labels_path = question.outcome.labels
    # A relative path refers to the export's directory, which a database does not have.
    if (
        needs_labels
        and labels_path
        and not (labels_path.is_absolute() and path_exists(labels_path))
    ):
        raise build_missing_labels_error(labels_path)
    check_atlas_definitions(question)
