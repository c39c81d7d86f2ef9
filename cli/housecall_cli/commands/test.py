"""The `housecall test` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from housecall_cli.docker_cli import BuildArgumentsOption
from housecall_cli.local_run import LocalRunFailure, LocalRunRequest, LocalRunResult, run_locally
from housecall_cli.output.console import JsonFlag, emit_result
from housecall_cli.output.submissions import format_stage_usage
from housecall_core.contract import Contract
from housecall_core.ranking import compute_percentile_interval
from housecall_core.schemas.submissions import RoundedScores
from housecall_core.states import RunState
from housecall_worker.settings import RunnerName

if TYPE_CHECKING:
    from housecall_stats.bootstrap.evaluation import BootstrapScores

LimitOption = Annotated[int | None, typer.Option(help="By default, the challenge's limit.")]


def run_local_test(
    target: Annotated[
        str,
        typer.Argument(
            metavar="DIR|IMAGE", help="A directory to build, an image, or an image archive."
        ),
    ],
    data: Annotated[
        Path | None,
        typer.Option(metavar="SPLIT", help="By default, the challenge's synthetic split."),
    ] = None,
    contract: Annotated[
        Contract | None, typer.Option(help="By default, the challenge's contract.")
    ] = None,
    runner: Annotated[
        RunnerName | None, typer.Option(help="By default, Docker if an engine is running.")
    ] = None,
    gpu: Annotated[
        bool, typer.Option("--gpu", help="Give the model one of this machine's GPUs.")
    ] = False,
    build_arguments: BuildArgumentsOption = None,
    memory_mb: LimitOption = None,
    seconds: LimitOption = None,
    disk_mb: LimitOption = None,
    processes: LimitOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Train, infer and score on this machine, with the worker's own pipeline and sandbox."""
    request = LocalRunRequest(
        target=target,
        split_directory=data,
        contract=contract,
        runner_name=runner,
        needs_gpu=gpu,
        build_arguments=build_arguments or [],
        limit_overrides={
            "memory_mb": memory_mb,
            "seconds": seconds,
            "disk_mb": disk_mb,
            "processes": processes,
        },
    )
    result = run_locally(request)
    emit_result(_serialize_result(result), _format_result(result), as_json=as_json)
    if isinstance(result.outcome, LocalRunFailure):
        raise typer.Exit(1)


def _serialize_scores(scores: BootstrapScores) -> dict[str, Any]:
    return {
        "auroc": scores.auroc,
        "auroc_ci": compute_percentile_interval(scores.auroc_resamples),
        "auprc": scores.auprc,
        "auprc_ci": compute_percentile_interval(scores.auprc_resamples),
    }


def _serialize_result(result: LocalRunResult) -> dict[str, Any]:
    outcome = result.outcome
    fields: dict[str, Any]
    if isinstance(outcome, LocalRunFailure):
        fields = {
            "state": RunState.FAILED,
            "reason": outcome.reason,
            "auroc": None,
            "auprc": None,
            "detail": outcome.detail,
        }
    else:
        fields = {"state": RunState.SCORED, "reason": None, **_serialize_scores(outcome)}
    return fields | {"usage": result.stage_usages, "limits": result.limits}


def _format_result(result: LocalRunResult) -> str:
    lines = [format_stage_usage(usage, result.limits).strip() for usage in result.stage_usages]
    outcome = result.outcome
    if isinstance(outcome, LocalRunFailure):
        lines.append(f"Failed: {outcome.reason.replace('_', ' ')}. {outcome.detail}")
    else:
        scores = RoundedScores.model_validate(_serialize_scores(outcome))
        lines.append(f"Passed. {scores.format_scores()}")
    return "\n".join(lines)
