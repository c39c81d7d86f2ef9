"""The schema of a question's TOML file."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator
from pydantic_core import from_json

from housecall_core.identifiers import LongText, ResourceName
from housecall_core.omop import PRIMARY_TABLE_COLUMNS
from housecall_data.questions.field_types import (
    ConceptId,
    ConceptIds,
    DayCount,
    DayWindow,
    EventTable,
    FiniteFloat,
    NonNumericDate,
)
from housecall_data.questions.tables import END_DATE_COLUMN_BY_TABLE, SOURCE_TABLE_BY_ERA_TABLE

# The keys that say where a filter's records come from.
_SOURCE_KEYS = ("table", "cohort", "cohort_id")
_END_DATES_REQUIREMENT = (
    f"needs index records with end dates: a cohort, or one of {', '.join(END_DATE_COLUMN_BY_TABLE)}"
)


class QuestionSection(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    def _list_changed_keys(self, *keys: str) -> list[str]:
        """Return those of `keys` whose value is not the default."""
        fields = type(self).model_fields
        return [key for key in keys if getattr(self, key) != fields[key].default]

    def _require_one_key(self, *keys: str) -> None:
        if len(self._list_changed_keys(*keys)) != 1:
            raise ValueError(f"give exactly one of {', '.join(keys)}")

    def _reject_keys(self, *keys: str, reason: str) -> None:
        if changed_keys := self._list_changed_keys(*keys):
            raise ValueError(f"{changed_keys[0]} {reason}")


class RecordFilter(QuestionSection):
    """Selects the records of one table by concept and by value, or the entries of one cohort."""

    table: EventTable | None = None
    # An ATLAS definition: the name of its file, and its JSON text, which `load_question` reads.
    cohort: Path | None = None
    cohort_definition: str | None = None
    # A `cohort_definition_id` in the export's `cohort` table.
    cohort_id: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    concepts: ConceptIds | None = None
    excluded_concepts: ConceptIds | None = None
    # Applies to both `concepts` and `excluded_concepts`.
    descendants: bool = False
    # Whether the lists of concepts may include concepts that the export does not use.
    concept_set: bool = False
    value_concepts: ConceptIds | None = None
    value_at_least: FiniteFloat | None = None
    value_at_most: FiniteFloat | None = None

    @property
    def has_value_bound(self) -> bool:
        return self.value_at_least is not None or self.value_at_most is not None

    @property
    def ancestor_concept_ids(self) -> list[int]:
        """The concepts whose descendants the filter needs."""
        concept_ids = [*(self.concepts or ()), *(self.excluded_concepts or ())]
        return concept_ids if self.descendants else []

    @property
    def is_cohort(self) -> bool:
        return self.cohort is not None or self.cohort_id is not None

    @property
    def source_name(self) -> str:
        """The name, in a message, of the table or cohort that has the records."""
        if self.cohort_id is not None:
            return f"cohort {self.cohort_id}"
        return self.cohort.name if self.cohort else self.table or "the labels file"

    @field_validator("cohort_definition")
    @classmethod
    def _validate_json(cls, text: str | None) -> str | None:
        if text is not None:
            try:
                from_json(text)
            except ValueError as error:
                raise ValueError(f"the cohort's file is not valid JSON: {error}") from None
        return text

    @model_validator(mode="after")
    def _validate_filters(self) -> Self:
        if len(source_keys := self._list_changed_keys(*_SOURCE_KEYS)) > 1:
            raise ValueError(f"give only one of {' and '.join(source_keys)}")
        filters = (self.value_concepts, self.value_at_least, self.value_at_most)
        has_values = "value_as_number" in PRIMARY_TABLE_COLUMNS.get(self.table or "", ())
        if not has_values and any(value is not None for value in filters):
            raise ValueError("only measurement and observation have values to filter on")
        if self.descendants and not (self.concepts or self.excluded_concepts):
            raise ValueError("descendants = true requires concepts")
        if self.table is None:
            self._reject_keys(
                "concepts",
                "excluded_concepts",
                reason="requires table. To remove concepts from the data, use [hide]",
            )
        if self.cohort is None:
            self._reject_keys("cohort_definition", reason="requires cohort")
        if shared_ids := set(self.concepts or ()).intersection(self.excluded_concepts or ()):
            raise ValueError(f"{min(shared_ids)} is in both concepts and excluded_concepts")
        return self


class CountedFilter(RecordFilter):
    """A filter that a sample meets if at least `min_records` records match within a window."""

    min_records: int = Field(default=1, ge=1, le=1_000_000)
    # Whether all the records of one date count as one record.
    distinct_dates: bool = False

    @model_validator(mode="after")
    def _validate_count(self) -> Self:
        if self.min_records == 1:
            self._reject_keys("distinct_dates", reason="requires min_records of 2 or more")
        if self.table == "death":
            self._reject_keys("min_records", reason="does not apply to death")
        return self


class IndexSpec(RecordFilter):
    """`[index]`: the records that set index dates, and who is eligible on those dates."""

    record: Literal["first", "last", "each"] = "first"
    anchor: Literal["start", "end"] = "start"
    offset_days: DayCount = 0
    max_per_person: int = Field(default=10, ge=1, le=1000)
    overlapping: Literal["merge", "separate"] | None = None
    earliest: NonNumericDate | None = Field(default=None, alias="from")
    until: NonNumericDate | None = None
    min_age: int | None = Field(default=None, ge=0, le=200)
    max_age: int | None = Field(default=None, ge=0, le=200)
    min_observation_days: DayCount = 0

    @property
    def has_age_limit(self) -> bool:
        return self.min_age is not None or self.max_age is not None

    @property
    def is_from_labels(self) -> bool:
        """Whether the index dates are those in the question's labels file."""
        return self.table is None and not self.is_cohort

    @property
    def has_end_dates(self) -> bool:
        return self.is_cohort or self.table in END_DATE_COLUMN_BY_TABLE

    @property
    def is_plain_start_date(self) -> bool:
        """Whether a patient has one index date, which is a record's start in a table of a split."""
        return (
            self.table is not None
            and self.table not in SOURCE_TABLE_BY_ERA_TABLE
            and self.record != "each"
            and self.overlapping != "merge"
            and not self._list_changed_keys("anchor", "offset_days")
        )

    @model_validator(mode="before")
    @classmethod
    def _default_to_each_labelled_date(cls, values: object) -> object:
        if isinstance(values, dict) and all(values.get(key) is None for key in _SOURCE_KEYS):
            return {"record": "each", **values}
        return values

    @field_validator("offset_days", mode="before")
    @classmethod
    def _reject_negative_offset(cls, value: object) -> object:
        if isinstance(value, int) and value < 0:
            raise ValueError(
                f"use 0 or more, not {value}: a record after the index date must not select the "
                "cohort. To hide the last days of each history, use last_days in [hide]"
            )
        return value

    @model_validator(mode="after")
    def _validate_index_keys(self) -> Self:
        if self.record != "each":
            self._reject_keys("max_per_person", reason='requires record = "each"')
        if not self.has_end_dates:
            self._reject_keys("anchor", "overlapping", reason=_END_DATES_REQUIREMENT)
        if self.is_from_labels:
            self._reject_keys("offset_days", reason="requires table, cohort or cohort_id")
        return self


class CohortCriterion(CountedFilter):
    """`[[require]]` or `[[exclude]]`: records within `days` of the index date."""

    days: DayWindow = (-math.inf, 0)

    @model_validator(mode="after")
    def _validate_lookback_window(self) -> Self:
        self._require_one_key(*_SOURCE_KEYS)
        if self.days[1] > 0:
            raise ValueError(
                f"days must end at 0 or earlier, not at {self.days[1]:g}: "
                "records after the index date must not select the cohort"
            )
        return self


class OutcomeAlternative(CountedFilter):
    """`[[outcome.any_of]]`: one of several kinds of record that make a case."""

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        self._require_one_key(*_SOURCE_KEYS)
        return self


class OutcomeSpec(CountedFilter):
    """`[outcome]`: the records that make a sample a case, or a file of labels."""

    any_of: Annotated[list[OutcomeAlternative], Field(min_length=1)] | None = None
    days: DayWindow = (0, 0)
    # Whether the window also ends with the index record, such as on the day of discharge.
    until_index_end: bool = False
    already_present: Literal["history", "exclude", "case"] = "history"
    incomplete_follow_up: Literal["exclude", "non-case"] | None = None
    labels: Path | None = None
    case_finding: bool = False

    @model_validator(mode="after")
    def _validate_label_source(self) -> Self:
        self._require_one_key(*_SOURCE_KEYS, "any_of", "labels")
        if self.any_of:
            self._reject_keys(
                "concept_set", "min_records", reason="belongs in each [[outcome.any_of]]"
            )
        if self.labels:
            self._reject_keys(
                "already_present",
                "incomplete_follow_up",
                "until_index_end",
                "min_records",
                reason="does not apply to labels, which have no window",
            )
        elif "days" not in self.model_fields_set:
            raise ValueError("give days, such as [1, 90]")
        if self.days[1] <= 0:
            self._reject_keys("until_index_end", reason="requires days that end after day 0")
        return self

    @property
    def alternatives(self) -> Sequence[CountedFilter]:
        """The filters of which a case meets at least one. Empty if the labels are in a file."""
        return [] if self.labels else self.any_of or [self]

    @property
    def is_death(self) -> bool:
        return {alternative.table for alternative in self.alternatives} == {"death"}

    @property
    def case_window_days(self) -> tuple[float, float]:
        """The days, relative to the index date, on which a matching record makes a case.

        With `until_index_end`, a sample's own window can end earlier.
        """
        first_day, last_day = self.days
        return (-math.inf if self.already_present == "case" else first_day), last_day


class HideSpec(QuestionSection):
    """`[hide]`: the records to remove from both partitions."""

    concepts: list[ConceptId] = []
    descendants: bool = False
    # Whether `concepts` and `source_text` may include entries that match no record.
    concept_set: bool = False
    source_text: list[Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]] = []
    last_days: DayCount = 0


class PartitionSpec(QuestionSection):
    """`[split]`: assigns people to partitions, by index date or at random."""

    evaluate_from: NonNumericDate | None = None
    evaluation_share: float = Field(default=0.3, gt=0, lt=1)
    seed: int = 0

    @model_validator(mode="after")
    def _validate_partition_method(self) -> Self:
        if self.evaluate_from and self.model_fields_set != {"evaluate_from"}:
            raise ValueError("give either evaluate_from, or evaluation_share and seed")
        return self


class AcceptedFinding(QuestionSection):
    """`[[accept_finding]]`: one validation error that the question's author accepts as intended."""

    id: Annotated[str, Field(min_length=1)]
    reason: LongText = ""


class Question(QuestionSection):
    """Defines a cohort, its index dates and the outcome to predict."""

    name: ResourceName
    description: LongText = ""
    accept: list[ConceptId] = []
    index: IndexSpec = IndexSpec()
    require: list[CohortCriterion] = []
    exclude: list[CohortCriterion] = []
    outcome: OutcomeSpec
    hide: HideSpec = HideSpec()
    split: PartitionSpec = PartitionSpec()
    accept_finding: list[AcceptedFinding] = []

    @model_validator(mode="after")
    def _validate_index_against_outcome(self) -> Self:
        index, outcome = self.index, self.outcome
        if index.is_from_labels and not outcome.labels:
            raise ValueError("index: give table, cohort or cohort_id")
        if outcome.labels and index.record == "each" and not index.is_from_labels:
            raise ValueError(
                'index: record = "each" needs a label for each index date. Remove table, cohort '
                "and cohort_id from [index], and give the labels file an index_date column"
            )
        if outcome.until_index_end and index.anchor == "end":
            raise ValueError(
                'outcome: until_index_end leaves no window after anchor = "end". '
                'Use anchor = "start" in [index]'
            )
        if outcome.until_index_end and not index.has_end_dates:
            raise ValueError(f"outcome: until_index_end {_END_DATES_REQUIREMENT}")
        return self

    @property
    def has_several_samples(self) -> bool:
        """Whether a patient can have more than one sample."""
        return self.index.record == "each"

    @property
    def uses_index_end_dates(self) -> bool:
        """Whether an index date or a label depends on the end date of an index record."""
        index = self.index
        return index.anchor == "end" or index.overlapping == "merge" or self.outcome.until_index_end

    @property
    def accepted_finding_ids(self) -> set[str]:
        return {entry.id for entry in self.accept_finding}

    def with_hidden_concepts(self, concept_ids: Sequence[int]) -> Self:
        """Return a copy whose `[hide]` also has `concept_ids`."""
        if not concept_ids:
            return self
        hide = self.hide.model_copy(update={"concepts": [*self.hide.concepts, *concept_ids]})
        return self.model_copy(update={"hide": hide})
