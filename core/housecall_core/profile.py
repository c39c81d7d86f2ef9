"""The profile format: aggregates that a site may export, and from which a twin is generated."""

import json
from itertools import batched, pairwise
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from housecall_core.omop import PRIMARY_TABLE_COLUMNS

PROFILED_TABLES = tuple(
    table
    for table in PRIMARY_TABLE_COLUMNS
    if table not in ("person", "observation_period", "death")
)
# Written to every profile as `about`.
PROFILE_NOTES = (
    "Aggregates only. Each concept was seen in more than 100 people.",
    "Counts have noise added, and are rounded to a multiple of 20.",
    "A band is [from, up to but not including, people]. Outliers count in the nearest band.",
    "Bands of values and years take one record from each person.",
    "'missing' and 'without' give the share of records that are blank.",
)
_MAX_LINE_CHARS = 100
_BINS_PER_LINE = 4

PositiveCount = Annotated[int, Field(ge=1, le=10**12)]
ConceptId = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Proportion = Annotated[float, Field(ge=0, le=1)]
BinEdge = Annotated[int | float, Field(ge=-1e16, le=1e16)]


class HistogramBin(NamedTuple):
    """The number of people whose value is at least `low` and less than `high`."""

    low: BinEdge
    high: BinEdge
    person_count: PositiveCount


def _build_histogram_validator(low: float, high: float) -> AfterValidator:
    def validate_bins(bins: list[HistogramBin]) -> list[HistogramBin]:
        edges = [low, *(edge for histogram_bin in bins for edge in histogram_bin[:2]), high]
        if any(left > right for left, right in pairwise(edges)):
            raise ValueError(f"the bands must rise without overlap, from {low:g} to {high:g}")
        return bins

    return AfterValidator(validate_bins)


MIN_YEAR, MAX_YEAR = 1800, 2200
MAX_ROWS_PER_PERSON = 1_000_000
MAX_SAMPLES_PER_PERSON = 2000
ValueHistogram = Annotated[list[HistogramBin], _build_histogram_validator(-1e16, 1e16)]
YearHistogram = Annotated[list[HistogramBin], _build_histogram_validator(MIN_YEAR, MAX_YEAR)]
RowCountHistogram = Annotated[
    list[HistogramBin], _build_histogram_validator(0, MAX_ROWS_PER_PERSON)
]
SampleCountHistogram = Annotated[
    list[HistogramBin], _build_histogram_validator(1, MAX_SAMPLES_PER_PERSON)
]
PersonCountByConcept = dict[ConceptId, PositiveCount]


class _ProfileModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ConceptProfile(_ProfileModel):
    id: ConceptId
    name: str | None = Field(default=None, max_length=255)
    people: PositiveCount
    records: PositiveCount
    without_value: Proportion = 1
    values: ValueHistogram = []
    units: PersonCountByConcept = {}
    without_answer: Proportion = 1
    # The keys are values of the column value_as_concept_id.
    answers: PersonCountByConcept = {}


class TableProfile(_ProfileModel):
    """The aggregates of one table. All fields are empty if too few people have records in it."""

    rows_per_person: RowCountHistogram = []
    years: YearHistogram = []
    types: PersonCountByConcept = {}
    missing: dict[str, Proportion] = {}
    concepts: list[ConceptProfile] = []

    @model_validator(mode="after")
    def _validate_completeness(self) -> Self:
        if bool(self.rows_per_person) != bool(self.years) or (self.concepts and not self.years):
            raise ValueError("a table with records needs both rows_per_person and years")
        if len({concept.id for concept in self.concepts}) < len(self.concepts):
            raise ValueError("a concept is listed twice")
        return self


class PartitionProfile(_ProfileModel):
    people: PositiveCount
    cases: PositiveCount
    # None if the partition has no death table.
    deaths: PositiveCount | Literal[0] | None = None

    @model_validator(mode="after")
    def _validate_counts(self) -> Self:
        if self.cases >= self.people or (self.deaths or 0) > self.people:
            raise ValueError("there must be more people than cases or deaths")
        return self


class SplitProfile(_ProfileModel):
    training: PartitionProfile
    evaluation: PartitionProfile


class Profile(_ProfileModel):
    # The version of this file format.
    housecall_profile: Literal[1]
    about: tuple[str, ...] = ()
    people: PositiveCount
    # None if the data has no death table. Also None for a split, whose deaths are counted in
    # `split`.
    deaths: PositiveCount | Literal[0] | None = None
    split: SplitProfile | None = None
    born: Annotated[YearHistogram, Field(min_length=1)]
    genders: PersonCountByConcept = {}
    races: PersonCountByConcept = {}
    ethnicities: PersonCountByConcept = {}
    missing: dict[str, Proportion] = {}
    # A person's row count is the total across all of `tables`.
    rows_per_person: Annotated[RowCountHistogram, Field(min_length=1)]
    tables: dict[str, TableProfile]
    # Only for a split in which a patient can have several samples. The other fields then describe
    # each patient's last sample, and `cases` counts the patients with any case.
    samples_per_person: SampleCountHistogram = []

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if unknown_tables := sorted(set(self.tables) - set(PROFILED_TABLES)):
            raise ValueError(
                f"tables: '{unknown_tables[0]}' is not one of {', '.join(PROFILED_TABLES)}"
            )
        missing_by_table = {"person": self.missing} | {
            table_name: table.missing for table_name, table in self.tables.items()
        }
        for table_name, missing in missing_by_table.items():
            if unknown_columns := sorted(set(missing) - set(PRIMARY_TABLE_COLUMNS[table_name])):
                raise ValueError(f"missing: {table_name} has no column '{unknown_columns[0]}'")
        for table_name, table in self.tables.items():
            for concept in table.concepts:
                if concept.people > min(self.people, concept.records):
                    raise ValueError(
                        f"{table_name}: concept {concept.id} has more people than records, "
                        "or than the whole profile"
                    )
        if self.samples_per_person and not self.split:
            raise ValueError("samples_per_person: the key requires `split`")
        if (self.deaths or 0) > self.people:
            raise ValueError("deaths: the count must not exceed `people`")
        return self

    def to_formatted_json(self) -> str:
        """Return JSON that is indented for the operator who reviews it."""
        return _format_json(self.model_dump(mode="json", exclude_defaults=True), "") + "\n"


def _format_json(value: object, indent: str) -> str:
    """Format `value` on one line if it fits, and otherwise with one member on each line."""
    single_line = json.dumps(value, ensure_ascii=False)
    if len(single_line) <= _MAX_LINE_CHARS or not isinstance(value, dict | list):
        return single_line
    inner_indent = indent + "  "
    if isinstance(value, dict):
        lines = [f'"{key}": {_format_json(item, inner_indent)}' for key, item in value.items()]
    elif isinstance(value[0], list):
        # The only lists of lists are histograms.
        lines = [json.dumps(bins)[1:-1] for bins in batched(value, _BINS_PER_LINE, strict=False)]
    else:
        lines = [_format_json(item, inner_indent) for item in value]
    body = ",\n".join(inner_indent + line for line in lines)
    return f"{single_line[0]}\n{body}\n{indent}{single_line[-1]}"
