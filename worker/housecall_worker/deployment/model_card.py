"""Writes the model card of an exported model: what it predicts, how well, and from which inputs."""

import re

import jinja2

from housecall_core.contract import ResourceLimits
from housecall_core.formatting import format_score
from housecall_core.question_description import describe_question
from housecall_core.ranking import compute_percentile_interval
from housecall_core.schemas.stored_models import RunDescription
from housecall_data.questions.schema import Question
from housecall_data.splitting.partition_size import PartitionSize
from housecall_stats.bootstrap.evaluation import evaluate_predictions
from housecall_worker.deployment.stored_models import (
    StoredModel,
    read_concept_names,
    read_run_predictions,
)
from housecall_worker.pipeline.version_cache import load_scoring_inputs
from housecall_worker.releases.question_changes import serialize_question
from housecall_worker.store.version_question import is_presplit

_MARKDOWN_SYNTAX_PATTERN = re.compile(r"[\\`*\[\]<>|&]")


def render_model_card(
    model: StoredModel,
    question: Question,
    run_description: RunDescription | None,
    *,
    limits: ResourceLimits,
    platform: str,
) -> str:
    """Return the card as Markdown.

    `run_description` is None if the server did not describe `model.scored_run`. The card then omits
    the performance on a final version, because the final may still be sealed.
    """
    is_score_public = (
        run_description.is_score_public if run_description else not model.version.metadata.final
    )
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("housecall_worker.deployment"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
        autoescape=False,
    )
    environment.filters["quote_text"] = _quote_text
    scores = evaluate_predictions(
        load_scoring_inputs(model.version).plan,
        read_run_predictions(model.scored_run, model.version),
        auprc_method=model.settings.auprc,
    )
    return environment.get_template("MODEL_CARD.md").render(
        model=model,
        run_description=run_description,
        is_score_public=is_score_public,
        limits=limits,
        platform=platform,
        question=question,
        question_description=describe_question(
            serialize_question(question) or {},
            read_concept_names(model.version),
            is_presplit=is_presplit(model.version),
        ),
        auroc=format_score(scores.auroc, compute_percentile_interval(scores.auroc_resamples)),
        auprc=format_score(scores.auprc, compute_percentile_interval(scores.auprc_resamples)),
        table_headers=_read_table_headers(model),
        format_size=_format_size,
    )


def _read_table_headers(model: StoredModel) -> dict[str, str]:
    """Return the header of each table that inference mounted, by file name."""
    headers = {}
    for path in sorted(model.version.batch_directories[0].glob("*.csv")):
        if path.name != "data_dictionary.csv":
            with path.open(encoding="utf-8") as file:
                headers[path.name] = file.readline().strip()
    return headers


def _format_size(size: PartitionSize) -> str:
    return f"{size.sample_count:,} samples of {size.people:,} patients, with {size.cases:,} cases"


def _quote_text(text: str) -> str:
    """Return `text` as one line in which Markdown interprets no link, image or HTML."""
    return _MARKDOWN_SYNTAX_PATTERN.sub(r"\\\g<0>", " ".join(text.split()))
