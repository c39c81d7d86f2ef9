"""Case definition rules, and their descriptions as sentences.

This module uses only the standard library, because the CLI imports it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

# The values of `Criterion.source` for a word or a bigram. For a code, `source` is the name of the
# code's table.
DIAGNOSES, PROBLEM_LIST = "diagnoses", "problem_list"
_WORD_SOURCE_LABELS = {DIAGNOSES: "any diagnosis", PROBLEM_LIST: "the problem list"}

# Ordered from simplest to strictest. A patient who meets a frequency also meets all earlier
# frequencies.
FREQUENCIES = ("once", "twice", "twice within 24 months", "twice within 12 months")


class Criterion(NamedTuple):
    """The condition that `term` occurs in `source` with at least `frequency`."""

    source: str
    term: str  # A word, a bigram, or a concept id.
    frequency: str

    @classmethod
    def from_json(cls, fields: Mapping[str, str]) -> Self:
        return cls(fields["place"], fields["term"], fields["seen"])

    def to_json(self) -> dict[str, str]:
        """Return the criterion as it is stored in rule.json. The worker validates these keys."""
        return {"place": self.source, "term": self.term, "seen": self.frequency}

    def format_clause(self, concept_names: Mapping[str, str]) -> str:
        if source_label := _WORD_SOURCE_LABELS.get(self.source):
            return f'the text "{self.term}" is in {source_label} at least {self.frequency}'
        name = f" ({concept_names[self.term]})" if self.term in concept_names else ""
        return f"concept {self.term}{name} is in {self.source} at least {self.frequency}"


@dataclass(frozen=True)
class Rule:
    """A case definition: criteria joined by AND or by OR."""

    criteria: tuple[Criterion, ...]
    joined_by: Literal["and", "or"] = "and"

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        return cls(tuple(map(Criterion.from_json, fields["criteria"])), fields["joined_by"])

    def to_json(self) -> dict[str, Any]:
        criteria = [criterion.to_json() for criterion in self.criteria]
        return {"criteria": criteria, "joined_by": self.joined_by}

    def format_description(self, concept_names: Mapping[str, str]) -> str:
        """Return the rule as a sentence. `concept_names` maps concept ids to names."""
        clauses = f", {self.joined_by} ".join(
            criterion.format_clause(concept_names) for criterion in self.criteria
        )
        return f"A person is a case if {clauses}."


# The paper (doi:10.1186/s12911-024-02776-w) gives one final definition in its abstract and results,
# and another in its conclusion.
PUBLISHED_RULES = {
    "published-abstract": Rule((Criterion(DIAGNOSES, "rheumatoid", "twice"),)),
    "published-conclusion": Rule(
        (
            Criterion(DIAGNOSES, "rheumatoid arthritis", "twice within 24 months"),
            Criterion(PROBLEM_LIST, "rheumatoid arthritis", "once"),
        ),
        joined_by="or",
    ),
}
