"""Stores the question of a data version, and compares it with the question of a later release.

Submissions are rerun on each new version, and teams compare their scores across versions. A release
therefore must not change the question by accident.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from housecall_core.errors import InputError
from housecall_core.validation import validate_input
from housecall_data.atlas.digest import compute_definition_digest
from housecall_data.questions.schema import Question
from housecall_data.workspace import ProgressLogger
from housecall_worker.store.data_version import VERSION_METADATA_FILE, DataVersion

# These keys may differ between releases, because they change neither the eligibility rules nor the
# outcome. The range of index dates and the split are expected to advance from one release to the
# next. Every other key is compared.
_IGNORED_KEYS = {
    "description",
    "accept",
    "accept_finding",
    "index.from",
    "index.until",
    "split.evaluate_from",
    "split.evaluation_share",
    "split.seed",
}
# A release may add items to these lists, because a concept that leaks the label must be hidden.
_EXTENSIBLE_KEYS = {"hide.concepts", "hide.source_text"}
_MAX_LISTED_ITEM_COUNT = 10


def serialize_question(question: Question | None) -> dict[str, Any] | None:
    """Return the value of `Provenance.question`, which `read_stored_question` parses."""
    return question.model_dump(mode="json", by_alias=True, exclude_unset=True) if question else None


def read_stored_question(version: DataVersion) -> Question | None:
    """Return the question that made `version`, or None if the version records none."""
    provenance = version.metadata.provenance
    if provenance is None or provenance.question is None:
        return None
    source = version.directory / VERSION_METADATA_FILE
    return validate_input(Question, provenance.question, source=source)


def check_question_unchanged(
    question: Question | None, earlier_versions: Sequence[DataVersion], log_progress: ProgressLogger
) -> None:
    """Raise InputError unless `question` means the same as the question of the latest version.

    `earlier_versions` are oldest first. Withdrawn versions are ignored. If the latest version
    records no question, any `question` is accepted.
    """
    versions = [version for version in earlier_versions if not version.is_withdrawn]
    if not versions:
        return
    latest_version = versions[-1]
    name = latest_version.name
    if read_stored_question(latest_version) is None:
        if question:
            log_progress(f"Not checked for a changed question: {name} does not record one.")
    elif question is None:
        raise InputError(
            f"{name} was released with a question, but this release has none to compare with it. "
            f"Add --question: `housecall data show {name}` prints the earlier question. To release "
            "without a question, add --new-question."
        )
    elif changes := list_changes(latest_version, question):
        lines = [
            f"The question differs from the question of {name}:",
            *(f"  {change}" for change in changes),
            "Submissions were built for the earlier question, and scores on the two cannot be "
            f"compared. `housecall data show {name}` prints the earlier question. To change the "
            "question on purpose, add --new-question.",
        ]
        raise InputError("\n".join(lines))


def list_changes(version: DataVersion, question: Question | None) -> list[str]:
    """Describe each way in which `question` differs in meaning from the question of `version`.

    The list is empty if either question is unknown.
    """
    stored_question = read_stored_question(version)
    if stored_question is None or question is None:
        return []
    old_values, new_values = _get_compared_values(stored_question), _get_compared_values(question)
    changes = []
    for key, old_value in old_values.items():
        new_value = new_values[key]
        if isinstance(old_value, set) and isinstance(new_value, set):
            if removed_items := old_value - new_value:
                changes.append(f"{key} no longer has {_format_value(removed_items)}")
            if (added_items := new_value - old_value) and key not in _EXTENSIBLE_KEYS:
                changes.append(f"{key} also has {_format_value(added_items)}")
        elif old_value != new_value:
            changes.append(
                f"{key} was {_format_value(old_value)}, and is {_format_value(new_value)}"
            )
    return changes


def _get_compared_values(question: Question) -> dict[str, object]:
    """Return the values that define `question`, by dotted key, with defaults filled in."""
    values = _normalize_table(question.model_dump(by_alias=True))
    outcome = question.outcome
    # Each export has its own labels file, so the file's path is not compared. The question's name
    # is compared instead, because only the name says what the labels mean.
    values["outcome.labels"] = "a file" if outcome.labels else None
    values["name"] = question.name if outcome.labels else None
    values["outcome.incomplete_follow_up"] = outcome.incomplete_follow_up or "non-case"
    values["index.overlapping"] = question.index.overlapping or "separate"
    return {key: value for key, value in values.items() if key not in _IGNORED_KEYS}


def _normalize_table(table: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    """Flatten a TOML table to dotted keys. A list becomes a set, since its order has no meaning."""
    values: dict[str, object] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            values |= _normalize_table(value, f"{prefix}{key}.")
        elif isinstance(value, list):
            values[prefix + key] = set(map(_normalize_item, value))
        # A cohort is compared by its definition, and not by the name of its file.
        elif key == "cohort_definition":
            values[f"{prefix}cohort"] = (
                f"the definition {compute_definition_digest(value)}"
                if isinstance(value, str)
                else None
            )
        # `concept_set` is skipped, because it only decides whether an unmatched concept is an
        # error.
        elif key not in ("cohort", "concept_set"):
            values[prefix + key] = value
    return values


def _normalize_item(item: object) -> object:
    """Return a hashable form of a list's item. A table, such as a criterion, becomes text."""
    if not isinstance(item, dict):
        return item
    settings = (
        f"{key} = {sorted(value) if isinstance(value, set) else _format_value(value)}"
        for key, value in _normalize_table(item).items()
        if value is not None and value is not False and (key, value) != ("min_records", 1)
    )
    return f"({', '.join(settings)})"


def _format_value(value: object) -> str:
    match value:
        case None:
            return "not set"
        case bool():
            return str(value).lower()
        case float():
            return str(value).removesuffix(".0")
        case tuple():
            return f"[{', '.join(map(_format_value, value))}]"
        case set():
            items = list(map(str, sorted(value)))
            unlisted_count = len(items) - _MAX_LISTED_ITEM_COUNT
            suffix = f" and {unlisted_count:,} more" if unlisted_count > 0 else ""
            return ", ".join(items[:_MAX_LISTED_ITEM_COUNT]) + suffix
        case _:
            return str(value)
