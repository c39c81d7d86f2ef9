"""`housecall model`: the commands for the trained models that a site stores."""

from pathlib import Path
from typing import Annotated

import typer

from housecall_cli.commands.stored_model_options import (
    ModelQuestionOption,
    ModelVersionOption,
    open_model_site,
)
from housecall_cli.output.console import JsonFlag, emit_result, print_stderr
from housecall_data.questions.loading import load_question
from housecall_worker.deployment.export import export_model
from housecall_worker.deployment.stored_models import find_stored_model, resolve_question

app = typer.Typer()


@app.command("export")
def export_stored_model(
    submission_id: Annotated[
        int, typer.Argument(metavar="SUBMISSION", min=1, help="The submission's number.")
    ],
    output_path: Annotated[
        Path | None,
        typer.Option("--out", metavar="FILE", help="A new file. By default, submission-N.tar."),
    ] = None,
    version_name: ModelVersionOption = None,
    question_name_or_path: ModelQuestionOption = None,
    is_confirmed: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write a model's image, trained files and model card as an archive that Docker can run."""
    archive_path = output_path or Path(f"submission-{submission_id}.tar")
    given_question = load_question(question_name_or_path) if question_name_or_path else None
    with open_model_site() as (_, site):
        model = find_stored_model(site.store, site.server_client, submission_id, version_name)

        def confirm_export() -> None:
            print_stderr(
                f"The archive would hold the image of submission {submission_id}, and the model "
                f"that it trained on {model.training_version.name}. A model can contain the "
                "records that trained it, so the archive is patient data. Check that the terms "
                "which the team accepted allow an export."
            )
            if not is_confirmed:
                typer.confirm(f"Write it to {archive_path}?", abort=True, err=True)

        export_model(
            site,
            model,
            resolve_question(model.version, given_question),
            archive_path,
            require_approval=confirm_export,
            log_progress=print_stderr,
        )
    emit_result(
        {"file": str(archive_path), **model.audit_details},
        f"Written to {archive_path}, which only you can read. Nothing was sent. Extract it with "
        "`tar -xf`, and read MODEL_CARD.md.",
        as_json=as_json,
    )
