"""`housecall score`: rank prediction files, or the stored predictions of a site's leaderboard."""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import typer
from numpy.typing import NDArray

from housecall_cli.commands.encoding_option import EncodingOption
from housecall_cli.commands.study_options import (
    VersionOption,
    check_local_file_options_unset,
    check_site_options_unset,
)
from housecall_cli.output.console import ChallengeOption, JsonFlag, create_progress_bar, emit_result
from housecall_cli.output.scores import print_scores, serialize_ranked_predictions
from housecall_core.errors import InputError
from housecall_core.gold_standard import GoldStandard
from housecall_core.ranking import AuprcMethod
from housecall_stats.analysis.prediction_ranking import rank_predictions

_LEADERBOARD_FIELDS = {"name", "submission", "baseline", "frozen", "trained_on"}


class _ScoringInputs(NamedTuple):
    gold_standard: GoldStandard
    names: list[str]
    load_scores: Callable[[str], NDArray[np.float64]]
    seed: int
    auprc_method: AuprcMethod
    prevalence: float | None = None
    # For each of `names`, the keys to add to its entry in the output.
    entry_fields: Mapping[str, dict[str, object]] = {}


def score_prediction_files(
    # The file names must be printed as the user typed them. The type Path would normalize them.
    predictions: Annotated[
        list[str] | None,
        typer.Argument(help="With --gold: CSV files with person_id and score, one for each model."),
    ] = None,
    gold: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A CSV file with person_id and status. Without it, score the stored predictions "
            "of a leaderboard at this site.",
        ),
    ] = None,
    challenge_name: ChallengeOption = None,
    version_name: VersionOption = None,
    auprc: Annotated[
        AuprcMethod | None,
        typer.Option(help="With --gold: prroc is the integral that the DREAM challenges used."),
    ] = None,
    seed: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=2**63 - 1,
            metavar="N",
            help="With --gold: the seed of the resamples. By default 0.",
        ),
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(
            metavar="SCORE",
            help="Add clinical measures and net benefit, counting this score or more as positive.",
        ),
    ] = None,
    weights: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Sampling weights for calibration and the clinical measures: a CSV file with "
            "person_id and weight.",
        ),
    ] = None,
    encoding: EncodingOption = "utf-8",
    as_json: JsonFlag = False,
) -> None:
    """Score and rank prediction files against a gold standard, or a site's stored predictions."""
    if threshold is not None and not 0 <= threshold <= 1:
        raise InputError(f"--threshold must be a score from 0 to 1, not {threshold}.")
    with _suspend_garbage_collection():
        # DuckDB and Polars are imported here, with garbage collection disabled, to start faster.
        from housecall_data.readers import person_files

        if gold:
            check_site_options_unset(challenge=challenge_name, version=version_name)
            if not predictions:
                raise InputError("--gold requires at least one file of predictions.")
            gold_standard = person_files.read_gold_standard(gold, encoding=encoding)
            inputs = _ScoringInputs(
                gold_standard,
                predictions,
                lambda name: person_files.read_predictions(
                    Path(name), gold_standard.person_ids, name=name, encoding=encoding
                ),
                seed or 0,
                auprc or AuprcMethod.AVERAGE_PRECISION,
            )
        else:
            check_local_file_options_unset(predictions=predictions, auprc=auprc, seed=seed)
            inputs = _load_site_inputs(challenge_name, version_name)
            gold_standard = inputs.gold_standard
        person_ids = gold_standard.person_ids
        sampling_weights = (
            person_files.read_weights(weights, person_ids, encoding=encoding) if weights else None
        )
        with create_progress_bar() as progress:
            results = rank_predictions(
                gold_standard.labels,
                inputs.names,
                inputs.load_scores,
                seed=inputs.seed,
                patient_ids=gold_standard.patient_ids,
                auprc_method=inputs.auprc_method,
                threshold=threshold,
                sampling_weights=sampling_weights,
                prevalence=inputs.prevalence,
                advance_progress=partial(progress.advance, progress.add_task("Scoring", total=1)),
            )
    entries = [
        serialize_ranked_predictions(result) | inputs.entry_fields.get(result.name, {})
        for result in results
    ]
    emit_result(
        {"entries": entries},
        partial(print_scores, entries, gold_standard, threshold=threshold),
        as_json=as_json,
    )


def _load_site_inputs(challenge_name: str | None, version_name: str | None) -> _ScoringInputs:
    """Load the predictions of a leaderboard's entries, with the data version's own resamples."""
    # These imports load Numba, which scoring of files loads later, while it reads the files.
    from housecall_cli.site_context import open_site
    from housecall_worker.reports.study_loading import load_site_study

    with open_site() as site:
        manifest, _, study = load_site_study(
            site.store, site.server_client, site.fetch_challenge(challenge_name).name, version_name
        )
    # The earlier submission wins a tie. Ids are the keys, since names need not be unique.
    submissions = sorted(study.submissions, key=lambda submission: submission.submission_order)
    scores_by_id = {
        str(submission.submission_order): submission.scores for submission in submissions
    }
    return _ScoringInputs(
        study.gold_standard,
        list(scores_by_id),
        scores_by_id.__getitem__,
        study.seed,
        study.auprc_method,
        study.analysis.prevalence,
        {
            str(entry.submission): entry.model_dump(include=_LEADERBOARD_FIELDS)
            for entry in manifest.board.entries
        },
    )


@contextmanager
def _suspend_garbage_collection() -> Iterator[None]:
    """Disable garbage collection in the block, and exempt new objects from later collections.

    Importing Numba creates many objects, and none of them is garbage. The collector would scan them
    during the import and again at exit, and those scans would take a fifth of the command's time.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
