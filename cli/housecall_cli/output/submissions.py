"""Formats and prints submissions, their runs and a team's quota."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial

from housecall_cli.output.console import emit_result, format_local_time, print_stdout, print_table
from housecall_core.contract import ResourceLimits, Stage
from housecall_core.schemas.submissions import DryRunPublic, HiddenRunPublic, SubmissionPublic
from housecall_core.schemas.teams import QuotaWindow
from housecall_core.schemas.worker import StageUsage
from housecall_core.states import FAILURE_HINTS, RunState

# A dry run that has been queued for longer than this is shown with a likely cause.
_EXPECTED_QUEUE_TIME = timedelta(seconds=20)


def format_run_state(run: DryRunPublic | HiddenRunPublic) -> str:
    """Return a short phrase, such as `queued, number 2` or `failed: out of time`."""
    if run.cancelling:
        return "cancelling"
    if run.queue_position:
        return f"queued, number {run.queue_position}"
    if run.reason:
        return f"failed: {run.reason.replace('_', ' ')}"
    if isinstance(run, HiddenRunPublic) and run.withheld:
        return "score withheld"
    if isinstance(run, DryRunPublic) and run.state is RunState.SCORED:
        return "passed"
    if isinstance(run, DryRunPublic) and run.stage:
        return f"running: {run.stage}"
    return run.state


def format_run(
    run: DryRunPublic | HiddenRunPublic, submission: SubmissionPublic | None = None
) -> str:
    """Return one line with the run's state and scores.

    If `submission` is given, the line for a hidden run names the site if the submission runs at
    several sites, and the line for a dry run explains a long wait in the queue.
    """
    if isinstance(run, DryRunPublic):
        return _format_dry_run(run, submission)
    return _format_hidden_run(run, include_site=bool(submission and submission.further_runs))


def _format_dry_run(run: DryRunPublic, submission: SubmissionPublic | None) -> str:
    text = f"Dry run: {format_run_state(run)}."
    if run.scores:
        text += f" {run.scores.format_scores()} on synthetic data."
    if run.obstacle:
        text += f" {run.obstacle}"
    elif run.queue_position and submission and _is_delayed(submission):
        text += (
            " On a host that also runs hidden runs, dry runs wait until those are shown as ended."
        )
    return text


def _format_hidden_run(run: HiddenRunPublic, *, include_site: bool) -> str:
    label = "Rerun" if run.rerun else "Hidden run"
    site_suffix = f" at {run.site}" if include_site else ""
    text = f"{label} on {run.version}{site_suffix}: {format_run_state(run)}."
    if run.withheld:
        text += " In this phase a score is shown only if it clearly beats your team's best."
    if run.scores:
        text += f" {run.scores.format_scores()}."
    if run.retrain_reason:
        text += f" It was retrained, not frozen, because {run.retrain_reason.description}."
    if run.obstacle:
        text += f" {run.obstacle}"
    if result_times := run.format_result_times(timezone=None):
        text += f" {result_times}"
    return text


def _is_delayed(submission: SubmissionPublic) -> bool:
    return datetime.now(UTC) - submission.submitted_at > _EXPECTED_QUEUE_TIME


def format_stage_usage(usage: StageUsage, limits: ResourceLimits) -> str:
    """Return an indented line that compares a stage's time and memory with `limits`."""
    text = f"  {usage.stage}: {usage.seconds:,.1f} s"
    # Scoring runs outside the container, so the limits do not apply to it.
    if usage.stage is Stage.SCORE:
        return text
    text += f" of {limits.seconds:,}"
    if usage.memory_mb is not None:
        text += f", peak memory {usage.memory_mb:,} MB of {limits.memory_mb:,}"
    return text


def print_submission(submission: SubmissionPublic, *, as_json: bool) -> None:
    emit_result(submission, partial(_print_submission_details, submission), as_json=as_json)


def _print_submission_details(submission: SubmissionPublic) -> None:
    gpu_suffix = ", with a GPU" if submission.gpu else ""
    print_stdout(f"Submission {submission.id}, by {submission.team}{gpu_suffix}")
    print_stdout(format_run(submission.dry_run, submission))
    for usage in submission.dry_run.usage:
        print_stdout(format_stage_usage(usage, submission.dry_run.limits))
    for run in submission.hidden_runs:
        print_stdout(format_run(run, submission))
    if submission.chosen:
        print_stdout("It is the team's choice for the final phase.")
    reasons = [submission.reason, *(run.reason for run in submission.further_runs)]
    for reason in dict.fromkeys(filter(None, reasons)):
        print_stdout(submission.dry_run.detail or FAILURE_HINTS[reason])


def print_submissions_and_quota(
    submissions: Sequence[SubmissionPublic], quota: Mapping[str, QuotaWindow]
) -> None:
    """Print a table of `submissions`, their result times, why any run is blocked, and the quota."""
    if submissions:
        headings = ["No.", "Submitted", "Team", "Dry run", "Hidden run", "AUROC", "AUPRC"]
        print_table(headings, map(_format_submission_row, submissions))
        for submission in submissions:
            for run in submission.hidden_runs:
                if run.result_times:
                    print_stdout(f"No. {submission.id}: {format_run(run, submission)}")
        blocked_reasons = (submission.latest_run.obstacle for submission in submissions)
        for blocked_reason in dict.fromkeys(filter(None, blocked_reasons)):
            print_stdout(blocked_reason)
    else:
        print_stdout("Nothing has been submitted yet.")
    for window_name, window in quota.items():
        print_stdout(_format_quota(window_name, window))


def _format_submission_row(submission: SubmissionPublic) -> list[object]:
    # The last three cells have one line for each site.
    runs = [run for run in submission.hidden_runs if not run.rerun]
    states = [
        f"{run.site}: {format_run_state(run)}" if submission.further_runs else format_run_state(run)
        for run in runs
    ]
    return [
        f"{submission.id} (chosen)" if submission.chosen else submission.id,
        f"{submission.submitted_at.astimezone():%Y-%m-%d %H:%M}",
        submission.team,
        format_run_state(submission.dry_run),
        "\n".join(states),
        "\n".join(f"{run.scores.auroc:.3f}" if run.scores else "" for run in runs),
        "\n".join(f"{run.scores.auprc:.3f}" if run.scores else "" for run in runs),
    ]


def _format_quota(window_name: str, window: QuotaWindow) -> str:
    text = f"Quota, {window_name}: {window.left} of {window.limit} left"
    if window.renews_at:
        text += f"; one more at {format_local_time(window.renews_at)}"
    return f"{text}."
