"""Runs a model on the participant's own machine, through the worker's pipeline and sandbox."""

import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from housecall_cli import docker_cli
from housecall_cli.bundled_models import open_local_image_source
from housecall_cli.client.credentials import find_credentials
from housecall_cli.local_archives import get_layer_cache_directory, open_archive_source
from housecall_cli.output.console import print_stderr
from housecall_cli.preloading import (
    import_scoring_libraries,
    load_in_background,
    load_scoring_kernels,
)
from housecall_cli.settings import Settings, load_settings
from housecall_core.challenge_spec import ChallengeSpec
from housecall_core.contract import Contract, ResourceLimits, Stage
from housecall_core.errors import InputError
from housecall_core.files import path_exists
from housecall_core.schemas.accounts import Role
from housecall_core.schemas.worker import StageUsage
from housecall_core.states import FailureReason
from housecall_core.temporary_directories import create_temporary_directory
from housecall_core.validation import validate_input
from housecall_worker.errors import PlatformError, SubmissionError
from housecall_worker.runners.base import LocalImage, ModelDirectory, ModelSource
from housecall_worker.runners.factory import create_runner
from housecall_worker.settings import RunnerName, SiteSettings

# The modules that are slow to import are imported where they are used (see `preloading`).
if TYPE_CHECKING:
    from housecall_stats.bootstrap.evaluation import BootstrapScores


@dataclass(frozen=True, kw_only=True)
class LocalRunRequest:
    target: str  # A model directory, an image name or an image archive.
    split_directory: Path | None  # If None, the challenge's synthetic split or a generated one.
    contract: Contract | None  # If None, the challenge's contract.
    runner_name: RunnerName | None  # If None, Docker if it is available.
    needs_gpu: bool
    build_arguments: list[str]
    limit_overrides: Mapping[str, int | None]  # By ResourceLimits field. None keeps the limit.


@dataclass(frozen=True)
class LocalRunFailure:
    reason: FailureReason
    detail: str


@dataclass(frozen=True)
class LocalRunResult:
    outcome: BootstrapScores | LocalRunFailure
    stage_usages: list[StageUsage]
    limits: ResourceLimits


class _TerminalObserver:
    """A RunObserver that prints the run's log to standard error."""

    def __init__(self) -> None:
        self.stage_usages: list[StageUsage] = []

    def write_log(self, text: str) -> None:
        _print_log(text)

    def begin_stage(self, stage: Stage) -> None:
        """Do nothing, because the log already names each stage."""

    def record_usage(self, usage: StageUsage) -> None:
        self.stage_usages.append(usage)

    def sleep_or_cancel(self, seconds: float) -> None:
        time.sleep(seconds)


def run_locally(request: LocalRunRequest) -> LocalRunResult:
    """Train, infer and score `request.target`.

    If the run fails, the result's `outcome` is a `LocalRunFailure`. An invalid `request` raises
    InputError.
    """
    runner_name = _select_runner(request)
    settings = load_settings(runner=runner_name, gpus=None if request.needs_gpu else "none")
    spec, split_directory = _resolve_spec_and_split(request, settings)
    observer = _TerminalObserver()
    outcome: BootstrapScores | LocalRunFailure
    try:
        outcome = _run_model(request, spec, split_directory, settings, observer)
    except SubmissionError as error:
        outcome = LocalRunFailure(error.reason, str(error))
    except PlatformError as error:
        outcome = LocalRunFailure(FailureReason.PLATFORM_FAULT, str(error))
    return LocalRunResult(outcome, observer.stage_usages, spec.limits)


def _select_runner(request: LocalRunRequest) -> RunnerName:
    runner_name = request.runner_name
    if runner_name is RunnerName.SLURM:
        raise InputError("On a cluster, test in a job: srun housecall test --runner apptainer FILE")
    if runner_name is None:
        target, runner_name = Path(request.target), RunnerName.DOCKER
        if target.exists() and not docker_cli.is_docker_available():
            runner_name = RunnerName.PROCESS if target.is_dir() else RunnerName.APPTAINER
    if request.needs_gpu and runner_name is RunnerName.PROCESS:
        raise InputError(
            "--gpu needs Docker. Without Docker, the scripts can use this machine's GPUs directly."
        )
    return runner_name


def _resolve_spec_and_split(
    request: LocalRunRequest, settings: Settings
) -> tuple[ChallengeSpec, Path | None]:
    """Return the challenge's spec with the request's overrides, and the split to run on, if any."""
    split_directory = request.split_directory
    spec, challenge_split = _fetch_spec_and_split(settings, download_split=split_directory is None)
    if request.contract in (None, spec.contract):
        split_directory = split_directory or challenge_split
    spec.contract = request.contract or spec.contract
    overrides = {
        name: value for name, value in request.limit_overrides.items() if value is not None
    }
    spec.limits = validate_input(ResourceLimits, dict(spec.limits) | overrides, source="A limit")
    return spec, split_directory


def _fetch_spec_and_split(
    settings: Settings, *, download_split: bool
) -> tuple[ChallengeSpec, Path | None]:
    """Return the spec and synthetic split of the team's challenge, or a default spec and None."""
    if credentials := find_credentials(settings, Role.TEAM):
        from housecall_cli.client.api import ApiClient
        from housecall_cli.client.downloads import get_or_download_split

        try:
            with ApiClient(credentials.server_url, credentials.token) as client:
                if team := client.get_principal().team:
                    print_stderr(f"Using the contract and limits of {team.challenge}.")
                    challenge = client.get_challenge(team.challenge)
                    if not download_split:
                        return challenge, None
                    return challenge, get_or_download_split(client, challenge, settings.home)
        except InputError as error:
            print_stderr(f"Using the default contract, limits and data. {error}")
    return ChallengeSpec(name="local", title="Local"), None


def _run_model(
    request: LocalRunRequest,
    spec: ChallengeSpec,
    split_directory: Path | None,
    settings: Settings,
    observer: _TerminalObserver,
) -> BootstrapScores:
    if request.split_directory and not path_exists(request.split_directory):
        raise InputError(f"--data {request.split_directory} does not exist.")
    with ExitStack() as stack:
        temporary_directory = stack.enter_context(create_temporary_directory())
        uses_apptainer = settings.runner is RunnerName.APPTAINER
        layer_cache_directory = (
            get_layer_cache_directory(settings.home)
            if uses_apptainer
            else temporary_directory / "layers"
        )
        runner = create_runner(
            settings.extract_settings(SiteSettings),
            owner_id=secrets.token_hex(12),
            layer_cache_directory=layer_cache_directory,
        )
        if request.needs_gpu and not (runner.gpu_pool and runner.gpu_pool.gpus):
            raise InputError("--gpu needs an NVIDIA GPU, and `nvidia-smi` lists none here.")
        is_archive = uses_apptainer or (runner.host.is_sandboxed and Path(request.target).is_file())
        with load_in_background(import_scoring_libraries):
            source = stack.enter_context(
                open_archive_source(Path(request.target), runner, layer_cache_directory)
                if is_archive
                else _open_model_source(request, settings)
            )
            if isinstance(source, LocalImage):
                # The runner keeps the prepared image, so the pipeline's own call is immediate.
                runner.prepare_model(source, log_sink=lambda _: None)
        from housecall_cli.local_data import open_test_version
        from housecall_worker.pipeline.stages import PipelineTask, run_pipeline

        version = stack.enter_context(
            open_test_version(
                user_split=request.split_directory,
                challenge_split=split_directory,
                contract=spec.contract,
                home_directory=settings.home,
                temporary_directory=temporary_directory,
            )
        )
        task = PipelineTask(
            source=source,
            version=version,
            kind=None,
            contract=spec.contract,
            limits=spec.limits,
            auprc_method=spec.auprc,
            work_directory=temporary_directory / "run",
            needs_gpu=request.needs_gpu,
        )
        with load_in_background(load_scoring_kernels):
            return run_pipeline(task, runner, observer).evaluation


@contextmanager
def _open_model_source(request: LocalRunRequest, settings: Settings) -> Iterator[ModelSource]:
    if settings.runner is RunnerName.DOCKER:
        image_metadata = docker_cli.build_or_inspect_image(
            request.target,
            platform=None,
            network=settings.build_network,
            log_sink=_print_log,
            build_arguments=request.build_arguments,
        )
        with open_local_image_source(image_metadata) as source:
            yield source
        return
    if not (Path(request.target) / "infer.sh").is_file():
        raise InputError(
            f"Without Docker, {request.target} must be a directory that contains infer.sh."
        )
    print_stderr(
        "Running without Docker: there is no sandbox, the Dockerfile is not used, and the "
        "scripts must read their directories from DATA_DIR, MODEL_DIR and OUTPUT_DIR.",
        style="yellow",
    )
    yield ModelDirectory(Path(request.target))


def _print_log(text: str) -> None:
    print_stderr(text, end="", style="dim")
