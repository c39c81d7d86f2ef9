"""The demo's scenario: release three data versions, score the bundled models, and report."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from datetime import date
from functools import partial
from itertools import chain
from pathlib import Path

from housecall_cli.client.api import ApiClient
from housecall_cli.client.credentials import require_credentials
from housecall_cli.client.polling import follow_submission
from housecall_cli.output.console import print_stderr, print_stdout
from housecall_cli.output.leaderboards import print_leaderboard, print_leaderboard_history
from housecall_cli.output.submissions import format_run
from housecall_cli.sample_data import write_synthetic_export, write_synthetic_split
from housecall_cli.settings import Settings
from housecall_cli.site_context import SiteContext, open_site
from housecall_core.analysis_spec import AnalysisSpec
from housecall_core.challenge_spec import ChallengeSpec
from housecall_core.contract import ResourceLimits
from housecall_core.errors import InputError
from housecall_core.schemas.accounts import Role
from housecall_core.schemas.submissions import SubmissionCreate
from housecall_core.schemas.teams import TeamCreate
from housecall_core.states import RerunPolicy, RunState
from housecall_data.questions.loading import load_question
from housecall_worker.releases.options import ReleaseOptions
from housecall_worker.releases.service import release_version
from housecall_worker.reports.service import write_site_report
from housecall_worker.settings import RunnerName

DEMO_CHALLENGE = ChallengeSpec(
    name="demo",
    title="Admission after a positive COVID-19 test",
    description=(
        "Who is admitted to hospital within 21 days of their first positive SARS-CoV-2 test? "
        "A model sees each patient's visits, diagnoses, drugs and lab results up to the day of "
        "the test, and gives a risk from 0 to 1. People who were in hospital in the two weeks "
        "before the test are excluded.\n\n"
        "The records grow through 2020, in three data versions. The baselines train on the first "
        "and are then frozen, so the later two show how they perform as new patients arrive.\n\n"
        "The patients are synthetic, so these scores test the software, not medicine."
    ),
    terms=(
        "I will not try to identify a patient, or to extract records through scores, logs or "
        "timing.\n\n"
        "I will take part with one account and in one team, and submit only code that I may use."
        "\n\n"
        "The organizers may rerun my submissions on new data, and publish my team's name and "
        "scores."
    ),
    analysis=AnalysisSpec(threshold=0.3),
    # Each run gets one CPU, because two runs may execute concurrently on a host with two cores.
    # If the runs had more threads than the host has cores, the threads would busy-wait.
    limits=ResourceLimits(cpus=1),
)
# The fastest models come first.
_MODEL_BATCHES = (("age-sex",), ("starter", "logistic"), ("conan",))
DEMO_MODEL_NAMES = tuple(chain.from_iterable(_MODEL_BATCHES))
RELEASE_DATES = (date(2020, 8, 31), date(2020, 10, 31), date(2020, 12, 31))
_QUESTION_NAME = "covid-admission"
_GUEST_TEAM_NAME = "Guest"


def run_scenario(
    home_directory: Path, *, runner: RunnerName, keep_serving: bool, as_json: bool
) -> None:
    """Run the scenario on the server that was started with `home_directory`.

    Steps that an earlier demo completed in the same directory are skipped.
    """
    # `load_settings` would read HOUSECALL_* variables, which may describe a real server or site.
    settings = Settings(home=home_directory)
    credentials = require_credentials(settings, Role.ORGANIZER)
    with ApiClient(credentials.server_url, credentials.token) as client:
        if all(challenge.name != DEMO_CHALLENGE.name for challenge in client.list_challenges()):
            client.create_challenge(DEMO_CHALLENGE)
        with open_site(settings) as site:
            _score_all_versions(client, site, runner, print_url=keep_serving)
            print_stderr("Writing the report.")
            _, report_paths = write_site_report(
                site.store, site.server_client, DEMO_CHALLENGE.name, home_directory / "report"
            )
        _print_leaderboards(client, as_json=as_json)
        print_stderr(f"\nThe report is {report_paths[0]}")
        if keep_serving:
            print_stderr(f"The leaderboard is at {client.build_challenge_url(DEMO_CHALLENGE.name)}")
            link = client.create_organizer_invitation(challenge_name=None)
            print_stderr(f"To see it as its organizer, open {client.build_link_url(link)}")
            if runner is RunnerName.DOCKER:
                _invite_guest_team(client)


def _print_leaderboards(client: ApiClient, *, as_json: bool) -> None:
    """Print the latest leaderboard, preceded in text mode by the scores on every data version."""
    leaderboards = [
        client.get_leaderboard(DEMO_CHALLENGE.name, version_name)
        for version_name in client.get_challenge(DEMO_CHALLENGE.name).versions
    ]
    if not as_json:
        print_stdout("")
        print_leaderboard_history(leaderboards, as_json=False)
        print_stdout("")
    print_leaderboard(leaderboards[-1], as_json=as_json)


def _release_versions(client: ApiClient, site: SiteContext) -> Iterator[None]:
    """Release three successively larger exports of one population, as a hospital would in a year.

    Yields whenever the models should be scored: after each release, and at the start if an
    earlier demo in this directory has released a version.
    """
    released_count = len(client.get_challenge(DEMO_CHALLENGE.name).versions)
    if released_count:
        yield
    if released_count == len(RELEASE_DATES):
        return
    release_data = partial(
        release_version,
        store=site.store,
        server_client=site.server_client,
        challenge=DEMO_CHALLENGE.name,
        name=None,
        synthetic=True,
        log_progress=lambda _: None,
    )
    with tempfile.TemporaryDirectory(dir=site.store.root.parent) as temporary_directory:
        dry_run_directory = Path(temporary_directory) / "public"
        export_directory = Path(temporary_directory) / "hidden"
        print_stderr("Generating synthetic patients.")
        write_synthetic_split(dry_run_directory, patient_count=600, seed=1)
        dry_run_version = release_data(dry_run_directory, for_dry_runs=True)
        site.server_client.upload_synthetic_data(DEMO_CHALLENGE.name, dry_run_version)
        write_synthetic_export(
            export_directory, question_name=_QUESTION_NAME, patient_count=6000, seed=2
        )
        for as_of in RELEASE_DATES[released_count:]:
            options = ReleaseOptions(
                question=load_question(_QUESTION_NAME), as_of=as_of, rerun=RerunPolicy.FROZEN
            )
            version = release_data(export_directory, for_dry_runs=False, options=options)
            patient_count = version.metadata.training.people + version.metadata.evaluation.people
            print_stderr(
                f"Released {version.name}: {patient_count:,} patients, with records up to {as_of}."
            )
            if as_of != RELEASE_DATES[0]:
                print_stderr("The models are frozen: they were trained on the first version.")
            yield


def _score_all_versions(
    client: ApiClient, site: SiteContext, runner: RunnerName, *, print_url: bool
) -> None:
    """Score every model on each version. If `print_url`, print the URL after the first score."""
    for version_index, _ in enumerate(_release_versions(client, site)):
        # A host starts no hidden run during a dry run. If all models were submitted at once, a slow
        # model's dry run would therefore delay the scores of the fast models. Batches avoid that
        # delay. After the first version, the server queues all reruns together, with no dry runs,
        # and this loop only waits for their scores.
        for batch_index, model_names in enumerate(_MODEL_BATCHES):
            _score_models(client, runner, model_names)
            if print_url and version_index == batch_index == 0:
                print_stderr(
                    f"\nThe leaderboard is at {client.build_challenge_url(DEMO_CHALLENGE.name)}\n"
                    "Open it now: the other models appear as they are scored.\n",
                    style="bold",
                )


def _score_models(client: ApiClient, runner: RunnerName, model_names: Sequence[str]) -> None:
    """Submit each model that has no submission yet, and wait for the latest run of each."""
    submission_by_model = {
        submission.bundled_model: submission
        for submission in client.list_submissions(limit=500)
        if submission.state not in (RunState.FAILED, RunState.CANCELLED)
    }
    for model_name in model_names:
        if model_name not in submission_by_model:
            submission_by_model[model_name] = client.create_submission(
                DEMO_CHALLENGE.name, SubmissionCreate(bundled_model=model_name)
            )
            print_stderr(f"Submitted {model_name}.")
            if model_name == "conan" and runner is RunnerName.DOCKER:
                print_stderr(
                    "Its image is built on first use, and PyTorch's default build is several GB."
                )
    for model_name in model_names:
        _wait_for_score(client, runner, model_name, submission_by_model[model_name].id)


def _wait_for_score(
    client: ApiClient, runner: RunnerName, model_name: str, submission_id: int
) -> None:
    log_chunks: list[str] = []
    submission = follow_submission(
        client,
        client.get_submission(submission_id),
        log_sink=log_chunks.append,
        stop_condition=lambda submission: submission.latest_run.state.has_ended,
        # The server is a child of this process, so a lost connection means that the server exited.
        reconnect_timeout_seconds=0,
        status_prefix=f"{model_name}: ",
    )
    if submission.latest_run.state is not RunState.SCORED:
        hint = (
            " To run without Docker, add --runner process." if runner is RunnerName.DOCKER else ""
        )
        raise InputError(f"{model_name} was not scored.{hint} Its log:\n{''.join(log_chunks)}")
    print_stderr(f"{model_name}: {format_run(submission.latest_run)}")


def _invite_guest_team(client: ApiClient) -> None:
    """Issue a token for the guest team, and print the commands that submit a model with it."""
    slug_by_name = {team.name: team.slug for team in client.list_teams(DEMO_CHALLENGE.name)}
    if slug := slug_by_name.get(_GUEST_TEAM_NAME):
        guest_team = client.replace_team_token(DEMO_CHALLENGE.name, slug)
    else:
        guest_team = client.create_team(DEMO_CHALLENGE.name, TeamCreate(name=_GUEST_TEAM_NAME))
    command = sys.argv[0] if Path(sys.argv[0]).name == "housecall" else "housecall"
    print_stderr(
        "To submit a model of your own, run in another terminal:\n"
        f"  {command} login {client.server_url} --token {guest_team.token}\n"
        f"  {command} init my-model\n"
        f"  {command} submit my-model"
    )
