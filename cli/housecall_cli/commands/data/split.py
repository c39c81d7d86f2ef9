"""`housecall data split`: write a training and an evaluation partition for a question."""

from pathlib import Path
from typing import Annotated

import typer

from housecall_cli.commands.data.question_options import QUESTION_HELP, AsOfOption, LabelsOption
from housecall_cli.commands.encoding_option import EncodingOption
from housecall_cli.commands.source_options import SourceArgument, VocabularyOption, open_export
from housecall_cli.output.console import JsonFlag, emit_result, print_stderr, print_stdout
from housecall_cli.output.splits import print_split_summary, serialize_split_summary
from housecall_core.contract import Contract
from housecall_core.files import check_absent_or_empty
from housecall_core.temporary_directories import remove_abandoned_directories
from housecall_data.questions.loading import load_question
from housecall_data.splitting.service import split_export


def create_split(
    source: SourceArgument,
    question: Annotated[str, typer.Option(metavar="FILE|NAME", help=QUESTION_HELP)],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty directory.")],
    as_of: AsOfOption = None,
    labels: LabelsOption = None,
    contract: Annotated[
        Contract, typer.Option(help="With mortality, the training partition includes death.csv.")
    ] = Contract.COVID,
    vocabulary: VocabularyOption = None,
    encoding: EncodingOption = "utf-8",
    as_json: JsonFlag = False,
) -> None:
    """Build a question's cohort, and censor every table at each person's index date."""
    loaded_question = load_question(question, labels_path=labels)
    # `split_export` makes the same check, but only after a database has been copied.
    remove_abandoned_directories(out)
    check_absent_or_empty(out)
    with open_export(source, vocabulary, question=loaded_question) as source_path:
        summary = split_export(
            source_path,
            loaded_question,
            out,
            as_of=as_of,
            contract=contract,
            encoding=encoding,
            log_progress=print_stderr,
        )

    def print_summary() -> None:
        print_stdout(f"The split for {loaded_question.name} is in {out}.")
        print_split_summary(summary)

    emit_result(
        {"question": loaded_question.name, "out": str(out), **serialize_split_summary(summary)},
        print_summary,
        as_json=as_json,
    )
