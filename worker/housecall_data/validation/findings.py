"""Findings, which are the errors and warnings of a validation, and their acceptance."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from housecall_core.errors import InputError
from housecall_data.questions.loading import find_builtin_path
from housecall_data.questions.schema import Question

# Pairs of a minimum count and a minimum fraction. Irregular items are an error if they reach both
# minimums of either pair. The second pair is for very small exports.
_ERROR_THRESHOLDS = ((10, 0.01), (3, 0.25))
# If an accepted id ends in a count, it also accepts the same finding with a count up to this many
# times as high, because exports grow.
_MAX_COUNT_GROWTH_FACTOR = 2


class Finding(BaseModel):
    """One error or warning. The field names are keys of `problems` in the JSON output."""

    model_config = ConfigDict(frozen=True)

    severity: Literal["error", "warning"]
    table: str | None
    message: str
    # The same input always gives the same id. A different problem gives a different id.
    id: str
    # Whether a question can accept this error with `[[accept_finding]]`.
    acceptable: bool = Field(default=False, exclude=True)
    # The size of the problem, in rows, people, files or days, if `id` ends in that number.
    count: int | None = Field(default=None, exclude=True)

    def is_covered_by(self, accepted_id: str) -> bool:
        """Return whether accepting `accepted_id` accepts this finding."""
        if self.count is None:
            return accepted_id == self.id
        match = re.fullmatch(
            f"{re.escape(self.id.rpartition(':')[0])}:([0-9]{{1,18}})", accepted_id
        )
        return match is not None and self.count <= int(match[1]) * _MAX_COUNT_GROWTH_FACTOR


class FindingsError(InputError):
    """The validation found errors. The message lists all of them."""

    def __init__(self, findings: Sequence[Finding]) -> None:
        self.findings = tuple(findings)
        messages = [finding.message for finding in list_errors(findings)]
        super().__init__("\n\nError: ".join(messages))


def build_error(
    finding_id: str,
    message: str,
    table: str | None = None,
    *,
    acceptable: bool = True,
    count: int | None = None,
) -> Finding:
    """Return an error. `message` must give the cause and the remedy. `count` is the id's suffix."""
    if count is not None:
        finding_id = f"{finding_id}:{count}"
    return Finding(
        severity="error",
        table=table,
        message=message,
        id=finding_id,
        acceptable=acceptable,
        count=count,
    )


def build_warning(finding_id: str, message: str, table: str | None = None) -> Finding:
    return Finding(severity="warning", table=table, message=message, id=finding_id)


def reaches_error_threshold(count: int, total_count: int) -> bool:
    """Return whether `count` irregular items among `total_count` are an error, not a warning."""
    return any(
        count >= min_count and count >= total_count * min_fraction
        for min_count, min_fraction in _ERROR_THRESHOLDS
    )


def list_errors(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]


def resolve_findings(findings: Iterable[Finding], question: Question | None) -> tuple[Finding, ...]:
    """Return `findings` as they are reported: in order, and without repeats.

    An error that `question` accepts becomes a warning. The message of any other error gains its id
    and, if the error is acceptable, the TOML lines that a user can add to the question to accept
    the error.
    """
    accepted_ids = question.accepted_finding_ids if question else set()
    resolved_findings = []
    for finding in dict.fromkeys(findings):
        if finding.severity == "warning":
            resolved_findings.append(finding)
        elif finding.acceptable and any(map(finding.is_covered_by, accepted_ids)):
            message = f"The question accepts the finding {finding.id}: {finding.message}"
            resolved_findings.append(build_warning(finding.id, message, finding.table))
        else:
            message = f"{finding.message}\n{_format_acceptance_advice(finding, question)}"
            resolved_findings.append(finding.model_copy(update={"message": message}))
    return tuple(resolved_findings)


def enforce_findings(findings: Iterable[Finding], question: Question | None) -> tuple[Finding, ...]:
    """Return the resolved `findings`, or raise FindingsError if any is still an error."""
    resolved_findings = resolve_findings(findings, question)
    if list_errors(resolved_findings):
        raise FindingsError(resolved_findings)
    return resolved_findings


def _format_acceptance_advice(finding: Finding, question: Question | None) -> str:
    if not finding.acceptable:
        return f"Finding: {finding.id}"
    if question is None:
        location = "the question's file, and give that file as --question"
    elif builtin_path := find_builtin_path(question):
        location = f"a copy of {builtin_path}, and give the copy as --question"
    else:
        location = "the question's file"
    # A JSON string is also a TOML string.
    return (
        f"If this is intended, add these lines at the end of {location}:\n"
        f"    [[accept_finding]]\n    id = {json.dumps(finding.id, ensure_ascii=False)}"
    )
