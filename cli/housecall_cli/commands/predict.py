"""`housecall predict`: scores new patients with a stored model or an approved ensemble."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from housecall_cli.commands.data.question_options import AsOfOption
from housecall_cli.commands.encoding_option import EncodingOption
from housecall_cli.commands.source_options import SourceArgument, VocabularyOption, open_export
from housecall_cli.commands.stored_model_options import (
    ModelQuestionOption,
    ModelVersionOption,
    open_model_site,
)
from housecall_cli.output.console import ChallengeOption, JsonFlag, emit_result, print_stderr
from housecall_cli.output.predictions import print_prediction_summary, serialize_prediction_summary
from housecall_core.errors import InputError
from housecall_data.questions.loading import load_question
from housecall_data.readers.sources import is_connection_string
from housecall_worker.deployment.prediction import PredictionOptions, predict_export
from housecall_worker.deployment.predictors import load_submission_predictor
from housecall_worker.deployment.private_files import check_output_path
from housecall_worker.deployment.stored_models import resolve_question

_ENSEMBLE_ARGUMENT = "ensemble"


def predict_patients(
    submission: Annotated[
        str,
        typer.Argument(
            metavar="SUBMISSION",
            help="The submission's number, or `ensemble` for the approved one.",
        ),
    ],
    source: SourceArgument,
    output_path: Annotated[
        Path, typer.Option("--out", metavar="FILE", help="A new CSV file for the scores.")
    ],
    version_name: ModelVersionOption = None,
    question_name_or_path: ModelQuestionOption = None,
    as_of: AsOfOption = None,
    vocabulary: VocabularyOption = None,
    encoding: EncodingOption = "utf-8",
    memory_mb: Annotated[
        int | None,
        typer.Option(
            min=32, max=2**24, help="The model's memory. By default, the challenge's limit."
        ),
    ] = None,
    challenge_name: ChallengeOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Score the patients of an OMOP export with a stored model, in the sandbox."""
    if submission != _ENSEMBLE_ARGUMENT and not (submission.isascii() and submission.isdigit()):
        description = "a URL" if is_connection_string(submission) else repr(submission)
        raise InputError(f"SUBMISSION must be a number or `ensemble`, but is {description}.")
    check_output_path(output_path)
    given_question = load_question(question_name_or_path) if question_name_or_path else None
    with open_model_site() as (context, site):
        if submission == _ENSEMBLE_ARGUMENT:
            # Imported here, because scikit-learn takes about a second to load.
            from housecall_worker.deployment.approved_ensembles import load_ensemble_predictor

            challenge = context.fetch_challenge(challenge_name)
            predictor = load_ensemble_predictor(site, challenge.name, version_name)
        else:
            predictor = load_submission_predictor(site, int(submission), version_name)
        if challenge_name not in (None, predictor.version.challenge):
            raise InputError(
                f"Submission {submission} belongs to {predictor.version.challenge}, not to "
                f"{challenge_name}."
            )
        question = resolve_question(predictor.version, given_question)
        if question.index.until:
            print_stderr(
                f"Warning: the question selects no index date after {question.index.until}. To "
                "score later patients, give --question with a later index.until."
            )
        options = PredictionOptions(
            question=question, as_of=as_of, encoding=encoding, memory_mb=memory_mb
        )
        with open_export(
            source, vocabulary, site.store.root, question=question, needs_labels=False
        ) as source_path:
            summary = predict_export(
                site, predictor, source_path, output_path, options, print_stderr
            )
    emit_result(
        serialize_prediction_summary(summary, predictor, output_path),
        partial(print_prediction_summary, summary, predictor, output_path),
        as_json=as_json,
    )
