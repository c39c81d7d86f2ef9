"""`housecall report`: writes a challenge's analysis as one page, or sends an approved page."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from housecall_cli.commands import study_options
from housecall_cli.commands.study_options import build_local_files_option
from housecall_cli.output.console import (
    ChallengeOption,
    JsonFlag,
    create_progress_bar,
    emit_result,
    print_stderr,
)
from housecall_cli.site_context import open_site
from housecall_worker.egress.report_approval import ReportPage
from housecall_worker.reports import service
from housecall_worker.reports.html import check_report_directory

# The analysis advances the progress bar by a total of 1. The other 0.2 is for rendering the
# figures.
_PROGRESS_TOTAL = 1.2

OutputDirectoryOption = Annotated[
    Path | None,
    typer.Option(
        "--out",
        metavar="DIR",
        help="A new directory, or an earlier report's. By default report, or report-exact.",
    ),
]
ExactFlag = Annotated[
    bool,
    typer.Option(
        "--exact", help="Write a copy with no suppression, noise or rounding. It cannot be sent."
    ),
]
WeightsOption = Annotated[
    Path | None,
    typer.Option(
        "--weights", metavar="FILE", help="A CSV file with person_id and a sampling weight."
    ),
]
SendOption = Annotated[
    Path | None,
    typer.Option(
        "--send", metavar="DIR", help="Approve the report in this directory, and send its page."
    ),
]
TablesOption = Annotated[
    Path | None,
    build_local_files_option(
        "--tables", "DIR", "The evaluation tables. By default, those beside --gold."
    ),
]
GroupsOption = Annotated[
    Path | None,
    build_local_files_option(
        "--groups", "FILE", "A CSV file with person_id and a column for each attribute."
    ),
]
ThresholdOption = Annotated[
    float | None,
    build_local_files_option(
        "--threshold", "SCORE", "The lowest score that flags a patient. By default 0.5."
    ),
]


def create_report(
    predictions: study_options.PredictionsArgument = None,
    output_directory: OutputDirectoryOption = None,
    challenge_name: ChallengeOption = None,
    version_name: study_options.VersionOption = None,
    weights_path: WeightsOption = None,
    is_exact: ExactFlag = False,
    send_path: SendOption = None,
    gold_standard_path: study_options.GoldStandardOption = None,
    tables_directory: TablesOption = None,
    groups_path: GroupsOption = None,
    threshold: ThresholdOption = None,
    spec_path: study_options.ChallengeSpecOption = None,
    auprc_method: study_options.AuprcOption = None,
    seed: study_options.SeedOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a challenge's cohort, ranking, calibration and subgroups as one page, CSV and SVG."""
    if gold_standard_path:
        study_options.check_site_options_unset(
            challenge=challenge_name, version=version_name, send=send_path
        )
    else:
        study_options.check_local_file_options_unset(
            predictions=predictions,
            tables=tables_directory,
            groups=groups_path,
            rules=spec_path,
            auprc=auprc_method,
            seed=seed,
            threshold=threshold,
        )
    if send_path:
        study_options.check_options_unset(
            "cannot be used with --send",
            version=version_name,
            weights=weights_path,
            exact=is_exact or None,
        )
        _send_report(send_path, as_json=as_json)
        return

    output_directory = output_directory or Path("report-exact" if is_exact else "report")
    # The code that writes the report also checks `output_directory`, but only after the analysis,
    # which can take minutes. Checking here reports an unusable directory immediately.
    check_report_directory(output_directory)
    with create_progress_bar() as progress_bar:
        task = progress_bar.add_task("Analysing", total=_PROGRESS_TOTAL)
        advance_progress = partial(progress_bar.advance, task)
        if gold_standard_path:
            study = study_options.load_study_from_options(
                gold_standard_path,
                predictions,
                spec_path=spec_path,
                auprc_method=auprc_method,
                seed=seed,
                threshold=threshold,
            )
            written_report = service.write_local_report(
                study,
                output_directory,
                gold_standard_path=gold_standard_path,
                tables_directory=tables_directory,
                groups_path=groups_path,
                weights_path=weights_path,
                is_exact=is_exact,
                advance_progress=advance_progress,
            )
        else:
            with open_site() as site:
                written_report = service.write_site_report(
                    site.store,
                    site.server_client,
                    site.fetch_challenge(challenge_name).name,
                    output_directory,
                    version_name=version_name,
                    weights_path=weights_path,
                    is_exact=is_exact,
                    advance_progress=advance_progress,
                )
    _emit_written_report(written_report, is_local=gold_standard_path is not None, as_json=as_json)


def _emit_written_report(
    written_report: service.WrittenReport, *, is_local: bool, as_json: bool
) -> None:
    content, page_path = written_report.content, written_report.page_path
    lines = [f"The report is {page_path}, with its tables and figures beside it."]
    if content.is_exact:
        lines.append(
            "It is an exact copy, which can identify patients. Keep it at the site. "
            "It cannot be sent."
        )
    elif not is_local:
        lines.append(
            "Nothing was sent. Read the report, and to approve it run: "
            f"housecall report --send {page_path.parent}"
        )
    if is_local and not content.has_groupings:
        lines.append("For subgroups, add --tables or --groups.")
    data = {
        "page": str(page_path),
        "files": [str(path) for path in written_report.file_paths],
        "size": content.cohort_size,
        "ensemble": content.ensemble,
        "tables": content.tables,
        "question": content.question,
        "exact": content.is_exact,
    }
    emit_result(data, "\n".join(lines), as_json=as_json)


def _send_report(report_path: Path, *, as_json: bool) -> None:
    with open_site() as site:
        page = service.send_site_report(
            site.store, site.server_client, report_path, require_approval=_confirm_send
        )
    emit_result(
        page.draft.subject.model_dump(exclude={"state"}) | {"digest": page.digest, "sent": True},
        "The report was sent.",
        as_json=as_json,
    )


def _confirm_send(page: ReportPage) -> None:
    subject = page.draft.subject
    print_stderr(
        f"{page.path} is the report on {subject.challenge}/{subject.version}, {page.digest}.\n"
        "Only that page, with its embedded tables and figures, would leave the site. Organizers "
        "will see it immediately. Participants will see it after the challenge closes, if "
        f"{subject.version} is then this site's last data version."
    )
    typer.confirm("Have you read it, and may it leave the site?", abort=True, err=True)
