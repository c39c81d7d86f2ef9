"""`housecall data release`: makes an OMOP export or a split the next data version."""

from contextlib import ExitStack
from typing import Annotated, Any

import typer
from pydantic import BaseModel

from housecall_cli.commands.data.question_options import QUESTION_HELP, AsOfOption, LabelsOption
from housecall_cli.commands.encoding_option import EncodingOption
from housecall_cli.commands.source_options import SOURCE_HELP, VocabularyOption, open_export
from housecall_cli.output import data_versions as output
from housecall_cli.output.console import ChallengeOption, JsonFlag, emit_result, print_stderr
from housecall_cli.site_context import open_site
from housecall_core.errors import InputError
from housecall_core.identifiers import ResourceName
from housecall_core.states import RerunPolicy
from housecall_core.validation import validate_input
from housecall_data.questions.loading import load_question
from housecall_data.splitting.service import SplitSummary
from housecall_worker.releases.drift import VersionComparison
from housecall_worker.releases.options import ReleaseOptions
from housecall_worker.releases.service import get_phase, release_version

_MAX_CONCEPT_ID = 2**63 - 1


class _VersionNameInput(BaseModel):
    name: ResourceName | None


def _build_concepts_option(flag: str, help_text: str) -> Any:
    return typer.Option(
        flag, metavar="CONCEPT", min=0, max=_MAX_CONCEPT_ID, help=f"{help_text} Can be repeated."
    )


SourceArgument = Annotated[
    str,
    typer.Argument(
        metavar="SOURCE", help=f"{SOURCE_HELP} Or a split with training/ and evaluation/."
    ),
]
QuestionOption = Annotated[
    str | None,
    typer.Option(
        "--question",
        metavar="FILE|NAME",
        help=f"{QUESTION_HELP} It splits an export, or checks an existing split.",
    ),
]
VersionNameOption = Annotated[
    str | None, typer.Option("--name", help="The version's name. By default v1, v2 and so on.")
]
PhaseOption = Annotated[str | None, typer.Option("--phase", help="The phase that it is for.")]
RerunOption = Annotated[
    RerunPolicy, typer.Option("--rerun", help="How to rerun the submissions on the leaderboard.")
]
HideOption = Annotated[
    list[int] | None, _build_concepts_option("--hide", "Remove a concept's records.")
]
AcceptOption = Annotated[
    list[int] | None, _build_concepts_option("--accept", "Keep a concept that reveals the label.")
]
NewQuestionFlag = Annotated[
    bool,
    typer.Option("--new-question", help="Allow a question that differs from the last version's."),
]
MovingWindowFlag = Annotated[
    bool,
    typer.Option("--moving-window", help="Allow people to change partition between versions."),
]
ReusePatientsFlag = Annotated[
    bool,
    typer.Option(
        "--reuse-patients", help="Allow a final phase to evaluate people from earlier versions."
    ),
]
NewPatientsOnlyFlag = Annotated[
    bool,
    typer.Option("--new-patients-only", help="Evaluate only people who are in no earlier version."),
]
SyntheticFlag = Annotated[
    bool, typer.Option("--synthetic", help="It contains no real patient, so do not delay results.")
]
ForDryRunsFlag = Annotated[
    bool,
    typer.Option(
        "--for-dry-runs",
        help="Use it for dry runs, whose logs participants read. Requires --synthetic.",
    ),
]
DownloadFlag = Annotated[
    bool,
    typer.Option(
        "--download/--no-download",
        help="With --for-dry-runs: also offer it to everyone as a download.",
    ),
]
CheckOnlyFlag = Annotated[
    bool, typer.Option("--dry-run", help="Check it and show the summary, but release nothing.")
]


def release_data(
    source: SourceArgument,
    question_name_or_path: QuestionOption = None,
    as_of: AsOfOption = None,
    labels: LabelsOption = None,
    vocabulary: VocabularyOption = None,
    encoding: EncodingOption = "utf-8",
    challenge_name: ChallengeOption = None,
    version_name: VersionNameOption = None,
    phase_name: PhaseOption = None,
    rerun_policy: RerunOption = RerunPolicy.RETRAIN,
    hidden_concept_ids: HideOption = None,
    accepted_concept_ids: AcceptOption = None,
    new_question: NewQuestionFlag = False,
    moving_window: MovingWindowFlag = False,
    reuse_patients: ReusePatientsFlag = False,
    new_patients_only: NewPatientsOnlyFlag = False,
    synthetic: SyntheticFlag = False,
    for_dry_runs: ForDryRunsFlag = False,
    offer_download: DownloadFlag = True,
    check_only: CheckOnlyFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Add an OMOP export or a split to the site store, as the challenge's next data version."""
    validate_input(_VersionNameInput, {"name": version_name}, source="The data version")
    question = None
    if question_name_or_path:
        question = load_question(question_name_or_path, labels_path=labels)
    elif labels:
        raise InputError("--labels needs --question.")
    review_data: dict[str, object] = {}

    with ExitStack() as stack:
        site = stack.enter_context(open_site())
        challenge = site.fetch_challenge(challenge_name)
        phase = None if phase_name is None else get_phase(challenge, phase_name)
        source_path = stack.enter_context(
            open_export(source, vocabulary, site.store.root, question=question)
        )

        def review_release(summary: SplitSummary, comparison: VersionComparison | None) -> None:
            analysis = challenge.analysis
            if as_json:
                review_data.update(output.serialize_release_review(summary, comparison, analysis))
            else:
                output.print_release_review(
                    summary, comparison, analysis, for_dry_runs=for_dry_runs
                )

        version = release_version(
            source_path,
            store=site.store,
            server_client=site.server_client,
            challenge=challenge.name,
            name=version_name,
            synthetic=synthetic,
            for_dry_runs=for_dry_runs,
            log_progress=print_stderr,
            options=ReleaseOptions(
                question=question,
                as_of=as_of,
                encoding=encoding,
                contract=challenge.contract,
                phase=phase,
                rerun=rerun_policy,
                hidden_concept_ids=hidden_concept_ids or (),
                accepted_concept_ids=accepted_concept_ids or (),
                new_question=new_question,
                moving_window=moving_window,
                reuse_patients=reuse_patients,
                new_patients_only=new_patients_only,
                offer_download=offer_download,
                check_only=check_only,
            ),
            on_review=review_release,
        )
    final_phase = challenge.final_phase
    is_after_final = final_phase and final_phase.has_closed(version.metadata.released_at)
    if is_after_final and rerun_policy is RerunPolicy.FROZEN and not (phase or for_dry_runs):
        print_stderr("Frozen reruns use the final's models, and wait until the final is unsealed.")
    emit_result(
        {
            "challenge": challenge.name,
            "dry_run": check_only,
            **review_data,
            **output.serialize_version_metadata(version),
        },
        output.format_release_result(version, challenge.name, check_only=check_only),
        as_json=as_json,
    )
