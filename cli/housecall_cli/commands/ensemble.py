"""`housecall ensemble`: combines the top submissions, and can add the result to the leaderboard."""

from functools import partial
from typing import Annotated

import typer

from housecall_cli.commands import study_options
from housecall_cli.output.console import (
    ChallengeOption,
    JsonFlag,
    create_progress_bar,
    emit_result,
    print_stderr,
)
from housecall_cli.output.ensembles import format_ensemble_summary, print_ensemble
from housecall_cli.site_context import open_site
from housecall_stats.analysis.ensemble import EnsembleResult, build_ensemble
from housecall_stats.analysis.study import Study
from housecall_worker.egress.report_approval import send_ensemble
from housecall_worker.egress.report_precision import ReportRow
from housecall_worker.egress.report_tables import (
    build_ensemble_size_rows,
    summarize_ensemble,
)
from housecall_worker.reports.study_loading import load_site_study


def create_ensemble(
    predictions: study_options.PredictionsArgument = None,
    challenge_name: ChallengeOption = None,
    version_name: study_options.VersionOption = None,
    should_send: Annotated[
        bool, typer.Option("--send", help="Add it to the leaderboard, if you approve its scores.")
    ] = False,
    gold_standard_path: study_options.GoldStandardOption = None,
    max_team_count: Annotated[
        int | None,
        study_options.build_local_files_option(
            "--top", "K", "The most submissions to combine. By default 10.", min=2, max=30
        ),
    ] = None,
    spec_path: study_options.ChallengeSpecOption = None,
    auprc_method: study_options.AuprcOption = None,
    seed: study_options.SeedOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Combine the top submissions by rank averaging and logistic stacking, out of fold."""
    if gold_standard_path:
        study_options.check_site_options_unset(
            challenge=challenge_name, version=version_name, send=should_send or None
        )
        study = study_options.load_study_from_options(
            gold_standard_path,
            predictions,
            spec_path=spec_path,
            auprc_method=auprc_method,
            seed=seed,
            ensemble_teams=max_team_count,
        )
        result = _fit_and_review_ensemble(study, as_json=as_json)
    else:
        study_options.check_local_file_options_unset(
            predictions=predictions,
            top=max_team_count,
            rules=spec_path,
            auprc=auprc_method,
            seed=seed,
        )
        with open_site() as site:
            manifest, _, study = load_site_study(
                site.store,
                site.server_client,
                site.fetch_challenge(challenge_name).name,
                version_name,
            )
            result = _fit_and_review_ensemble(study, as_json=as_json)
            if should_send:
                summary = summarize_ensemble(study, result)
                confirm_send = partial(_confirm_send, summary, manifest.version)
                send_ensemble(site.server_client, manifest, result, require_approval=confirm_send)
                print_stderr("The ensemble is on the leaderboard, labelled and without a rank.")
    data = summarize_ensemble(study, result)
    data |= {"by_size": build_ensemble_size_rows(result), "sent": should_send}
    emit_result(data, lambda: None, as_json=as_json)


def _fit_and_review_ensemble(study: Study, *, as_json: bool) -> EnsembleResult:
    """Fit the ensemble, and print its scores as text before the operator is asked to send them."""
    with create_progress_bar() as progress_bar:
        task = progress_bar.add_task("Fitting", total=1)
        result = build_ensemble(study, advance_progress=partial(progress_bar.advance, task))
    if not as_json:
        print_ensemble(summarize_ensemble(study, result), build_ensemble_size_rows(result))
    return result


def _confirm_send(summary: ReportRow, version_name: str) -> None:
    print_stderr(
        f"This would leave the site: {format_ensemble_summary(summary)}, with AUROC's resamples "
        "as for any run. Anyone who can see the leaderboard would see the scores."
    )
    typer.confirm(f"Add it to the leaderboard of {version_name}?", abort=True, err=True)
