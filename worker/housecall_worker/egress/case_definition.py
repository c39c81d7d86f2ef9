"""Exports the rule that a case definition model learned, after checking that it is safe to share.

Housecall never sends a rule to the server. The operator reviews the rule, and shares the exported
file.

A participant's container wrote the rule file while it could read patient data, so the file is
untrusted. It may contain only:

- values from fixed lists;
- the numbers of true and false positives, which are rounded for the export;
- words and codes that are common, meaning that they occur in the records of at least
  `MIN_CELL_COUNT` patients in the site's training partition.
"""

import json
import os
import stat
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import polars as pl
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from housecall_core.contract import GOLD_STANDARD_FILE, TRAINING_PARTITION
from housecall_core.disclosure import COUNT_ROUNDING_MULTIPLE, MIN_CELL_COUNT, MIN_LOCAL_CONCEPT_ID
from housecall_core.errors import InputError
from housecall_core.omop import CONCEPT_COLUMN_BY_TABLE
from housecall_core.split_layout import INDEX_DATES_FILE
from housecall_data.readers.omop_export import OmopExport
from housecall_data.workspace import open_workspace
from housecall_stats.analysis.suppression import compute_min_sample_count
from housecall_worker.egress.audit_log import check_export_path_unused, export_audited_file
from housecall_worker.store import run_results
from housecall_worker.store.data_version import DataVersion
from housecall_worker.store.site_store import SiteStore

RULE_FILE = "rule.json"
MAX_RULE_FILE_BYTES = 4096

# Describes a validated rule in a sentence. The second argument maps concept ids to their names.
RuleFormatter = Callable[[Mapping[str, Any], Mapping[str, str]], str]

_WORD_PATTERN = r"[\p{L}\p{N}]+"
_CONDITION_TABLE = "condition_occurrence"


class _StrictModel(BaseModel):
    """The base of the Pydantic models that parse `RULE_FILE`. Field names are its JSON keys."""

    model_config = ConfigDict(strict=True, extra="forbid")


class _Criterion(_StrictModel):
    seen: Literal["once", "twice", "twice within 24 months", "twice within 12 months"]


class _TextCriterion(_Criterion):
    """A term of one or two words, in the text of a condition."""

    place: Literal["diagnoses", "problem_list"]
    term: Annotated[str, Field(pattern=f"^{_WORD_PATTERN}( {_WORD_PATTERN})?$", max_length=80)]


class _CodeCriterion(_Criterion):
    """A concept id (`term`) in an OMOP table (`place`)."""

    place: Literal[
        "visit_occurrence",
        "condition_occurrence",
        "drug_exposure",
        "procedure_occurrence",
        "measurement",
        "observation",
        "device_exposure",
    ]
    term: Annotated[str, Field(pattern="^[1-9][0-9]{0,17}$")]


class _UntrustedRule(_StrictModel):
    criteria: Annotated[list[_TextCriterion | _CodeCriterion], Field(min_length=1, max_length=2)]
    joined_by: Literal["and", "or"]
    # The text that a `_TextCriterion` searches: `condition_source_value`, or the name of the
    # condition's concept.
    text: Literal["source", "names"]
    true_positives: NonNegativeInt
    false_positives: NonNegativeInt


@dataclass(frozen=True)
class StoredModel:
    """The /model directory of a scored hidden run, and the data version that it was trained on."""

    directory: Path
    version: DataVersion

    @classmethod
    def from_submission(
        cls, store: SiteStore, submission_id: int, *, version_name: str | None
    ) -> Self:
        """Find a submission's model on the data version `version_name`.

        If `version_name` is None, use the newest version on which the submission stored a model.
        Withdrawn versions are ignored.
        """
        for version in reversed(store.list_versions()):
            if version.is_withdrawn or version_name not in (None, version.name):
                continue
            if directory := run_results.find_model_directory(store, version, submission_id):
                return cls(directory, version)
        location = f"the version {version_name} in {store.root}" if version_name else store.root
        raise InputError(
            f"No scored hidden run of submission {submission_id} stored a model in {location}. "
            "Withdrawn versions do not count."
        )


def export_rule(
    store: SiteStore,
    submission_id: int,
    output_path: Path,
    *,
    version_name: str | None,
    format_rule: RuleFormatter,
    require_approval: Callable[[DataVersion, str], object],
) -> dict[str, Any]:
    """Write a submission's rule to a new file, audit the export, and return the rule.

    `require_approval` receives the data version and the file's text before anything is written, and
    must raise if the operator declines.
    """
    check_export_path_unused(output_path)
    model = StoredModel.from_submission(store, submission_id, version_name=version_name)
    rule = build_exportable_rule(store, model, format_rule=format_rule)
    # JSON escapes all non-ASCII characters, so none can be invisible to the operator.
    text = json.dumps(rule, indent=2)
    require_approval(model.version, text)
    export_audited_file(
        store,
        "exported a rule",
        f"{text}\n",
        output_path=output_path,
        submission=submission_id,
        rule=rule,
    )
    return rule


def build_exportable_rule(
    store: SiteStore, model: StoredModel, *, format_rule: RuleFormatter
) -> dict[str, Any]:
    """Validate the rule in `model`, and return the whole content of the exported file."""
    untrusted_rule = _read_rule_file(model.directory / RULE_FILE)
    # `_check_terms_are_common` counts patients in the version's tables, so those tables must be
    # unmodified.
    model.version.require_integrity()
    samples = _read_training_samples(model.version)
    confusion_counts = _build_confusion_counts(untrusted_rule, model.version, samples)
    with open_workspace(store.root) as workspace:
        training_tables = OmopExport(model.version.directory / TRAINING_PARTITION, workspace)
        training_tables.load_table("data_dictionary")
        _check_terms_are_common(untrusted_rule, training_tables, samples)
        # The name of a local concept is free text that the site wrote, so it is omitted.
        concept_names = workspace.db.execute(
            "SELECT concept_id::VARCHAR, min(concept_name) FROM data_dictionary "
            "WHERE concept_id < ? AND concept_name IS NOT NULL GROUP BY ALL",
            [MIN_LOCAL_CONCEPT_ID],
        ).fetchall()
    rule = untrusted_rule.model_dump(include={"criteria", "joined_by", "text"})
    description = format_rule(rule, dict(concept_names))
    return {"in_words": description, **rule, "training": confusion_counts}


def _read_rule_file(path: Path) -> _UntrustedRule:
    """Parse the rule at `path`. No error message quotes the file's content."""
    try:
        file_status = os.lstat(path)
        if (
            not stat.S_ISREG(file_status.st_mode)
            or file_status.st_nlink != 1
            or file_status.st_size > MAX_RULE_FILE_BYTES
        ):
            raise InputError(
                f"{path} must be a regular file of at most {MAX_RULE_FILE_BYTES:,} bytes, "
                "and not a link."
            )
        # The container has exited, so it cannot replace the file between the check and the read.
        return _UntrustedRule.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        raise InputError(
            f"The run wrote no {RULE_FILE}. A model based on case-definition writes one."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except ValidationError as error:
        # Pydantic's own message would quote the keys and values that the container wrote.
        first_error = error.errors()[0]
        field_prefix = next(
            (f"{name}: " for name in _UntrustedRule.model_fields if name in first_error["loc"]), ""
        )
        raise InputError(f"{path} is not a rule. {field_prefix}{first_error['msg']}.") from None


def _read_training_samples(version: DataVersion) -> pl.DataFrame | None:
    """Return the person_id, patient_id and status of each training sample.

    Return None if each patient has one sample.
    """
    if not version.has_batches:
        return None
    index_dates, labels = (
        pl.read_csv(version.directory / TRAINING_PARTITION / name, glob=False)
        for name in (INDEX_DATES_FILE, GOLD_STANDARD_FILE)
    )
    return index_dates.join(labels, on="person_id")


def _build_confusion_counts(
    rule: _UntrustedRule, version: DataVersion, samples: pl.DataFrame | None
) -> dict[str, int | None]:
    """Return the rule's confusion matrix, with counts rounded and small counts replaced by None.

    `rule` supplies the true and false positives. The true and false negatives are computed from
    those counts and the site's own totals. All four count samples. A count is small if fewer than
    MIN_CELL_COUNT patients could have that many samples.
    """
    training_size = version.metadata.training
    exact_counts = {
        "true_positives": rule.true_positives,
        "false_positives": rule.false_positives,
        "false_negatives": training_size.cases - rule.true_positives,
        "true_negatives": training_size.sample_count - training_size.cases - rule.false_positives,
    }
    if min(exact_counts.values()) < 0:
        raise InputError("The rule claims to match more people than the training partition has.")
    min_cases = min_non_cases = MIN_CELL_COUNT
    if samples is not None:
        labels, patient_ids = (samples["status"] == 1).to_numpy(), samples["patient_id"].to_numpy()
        min_cases = compute_min_sample_count(labels, patient_ids)
        min_non_cases = compute_min_sample_count(~labels, patient_ids)
    return {
        name: _round_or_suppress_count(
            count, min_cases if name in ("true_positives", "false_negatives") else min_non_cases
        )
        for name, count in exact_counts.items()
    }


def _round_or_suppress_count(count: int, min_count: int) -> int | None:
    if count < min_count:
        return None
    return COUNT_ROUNDING_MULTIPLE * round(count / COUNT_ROUNDING_MULTIPLE)


def _check_terms_are_common(
    rule: _UntrustedRule, training_tables: OmopExport, samples: pl.DataFrame | None
) -> None:
    """Raise InputError if a criterion's term is rare. The message does not quote the term."""
    for number, criterion in enumerate(rule.criteria, start=1):
        person_ids = _find_matching_person_ids(criterion, training_tables, text_source=rule.text)
        patient_count = len(person_ids)
        if samples is not None:
            is_match = pl.col("person_id").is_in(person_ids)
            patient_count = samples.filter(is_match)["patient_id"].n_unique()
        if patient_count < MIN_CELL_COUNT:
            raise InputError(
                f"The rule cannot be exported: fewer than {MIN_CELL_COUNT} people in the training "
                f"partition have the word or code of its criterion {number}."
            )


def _find_matching_person_ids(
    criterion: _TextCriterion | _CodeCriterion, training_tables: OmopExport, *, text_source: str
) -> list[int]:
    from_sql, table = "@rows", _CONDITION_TABLE
    if isinstance(criterion, _CodeCriterion):
        table = criterion.place
        predicate_sql = f"{CONCEPT_COLUMN_BY_TABLE[table]} = $term::BIGINT"
    else:
        column = "condition_source_value"
        if text_source == "names":
            from_sql += " JOIN data_dictionary ON concept_id = condition_concept_id"
            column = "concept_name"
        words_sql = f"array_to_string(regexp_extract_all(lower({column}), '{_WORD_PATTERN}'), ' ')"
        predicate_sql = f"contains(' ' || {words_sql} || ' ', ' ' || $term || ' ')"
    query = f"SELECT DISTINCT person_id FROM {from_sql} WHERE {predicate_sql}"
    rows = training_tables.query_table(table, query, {"term": criterion.term}).fetchall()
    return [person_id for (person_id,) in rows]
