"""The schema of an ATLAS cohort definition.

Circe, the library that compiles a definition to SQL, ignores an unknown key and replaces an unknown
option with a default. This schema rejects both. Serializing a definition gives Circe's input, which
holds no text from the user: names are omitted, and the text of a filter is hex-encoded.
"""

import json
from collections.abc import Iterator
from datetime import date
from functools import cache
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from circe.cohortdefinition import criteria as circe_criteria
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    create_model,
    model_serializer,
    model_validator,
)
from pydantic.alias_generators import to_pascal, to_snake

from housecall_core.errors import InputError
from housecall_core.omop import PATIENT_TABLES
from housecall_core.validation import validate_input
from housecall_data.atlas.digest import unwrap_definition

# Precedes the hex-encoded LIKE pattern of a text filter in Circe's SQL.
ENCODED_TEXT_PREFIX = "encodedtext"

_EVENT_TYPES = [
    name for name in circe_criteria.NAMES_TO_CLASSES if to_snake(name) in PATIENT_TABLES
]
_Days = Annotated[int, Field(gt=-1_000_000, lt=1_000_000)]
_Count = Annotated[int, Field(ge=0, lt=2**31)]
_Label = Annotated[object, Field(exclude=True)]
# Circe treats the id 0 as no concept set in some filters, so each id is increased by 1.
ConceptSetId = Annotated[
    int, Field(ge=0, lt=2**31 - 1), PlainSerializer(lambda set_id: set_id + 1, when_used="json")
]


def to_atlas_key(field_name: str) -> str:
    """Return the JSON key of a field, such as `GenderCS` for `gender_cs`."""
    key = to_pascal(field_name)
    return f"{key[:-2]}CS" if field_name.endswith("_cs") else key


class _Model(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, alias_generator=to_atlas_key)

    @model_validator(mode="before")
    @classmethod
    def _remove_nulls(cls, values: object) -> object:
        """Treat null as an absent key, as ATLAS does."""
        if isinstance(values, dict):
            return {key: value for key, value in values.items() if value is not None}
        return values

    def to_circe_input(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


class Concept(_Model):
    # The other keys only describe the concept.
    model_config = ConfigDict(extra="ignore")

    concept_id: int = Field(alias="CONCEPT_ID", ge=0, lt=2**63)


class ConceptSetItem(_Model):
    concept: Concept = Field(alias="concept")
    is_excluded: bool = Field(default=False, alias="isExcluded")
    include_descendants: bool = Field(default=False, alias="includeDescendants")
    include_mapped: bool = Field(default=False, alias="includeMapped")


class _ConceptSetExpression(_Model):
    items: list[ConceptSetItem] = Field(alias="items")


class ConceptSet(_Model):
    id: ConceptSetId = Field(alias="id")
    name: _Label = Field(default="", alias="name")
    expression: _ConceptSetExpression = Field(alias="expression")


class _ConceptSetSelection(_Model):
    codeset_id: ConceptSetId
    is_exclusion: bool = False


class _Range[Value](_Model):
    op: Literal["lt", "lte", "eq", "!eq", "gt", "gte", "bt", "!bt"]
    value: Value
    extent: Value | None = None

    @model_validator(mode="after")
    def _validate_extent(self) -> Self:
        if self.op.endswith("bt") and self.extent is None:
            raise ValueError(f"the operator {self.op} requires Extent")
        return self


class _TextFilter(_Model):
    op: Literal["startsWith", "contains", "endsWith", "!startsWith", "!contains", "!endsWith"]
    text: str = Field(min_length=1)

    @model_serializer
    def _encode_pattern(self) -> dict[str, str]:
        # Circe compiles only `contains` correctly when it is negated, so the wildcards of the
        # other operators are part of the encoded pattern.
        prefix = "" if self.op.endswith("startsWith") else "%"
        suffix = "" if self.op.endswith("endsWith") else "%"
        return {
            "Op": "!contains" if self.op.startswith("!") else "contains",
            "Text": ENCODED_TEXT_PREFIX + f"{prefix}{self.text}{suffix}".encode().hex(),
        }


class Period(_Model):
    start_date: date | None = None
    end_date: date | None = None


class DateAdjustment(_Model):
    start_with: Literal["START_DATE", "END_DATE"] = "START_DATE"
    start_offset: _Days = 0
    end_with: Literal["START_DATE", "END_DATE"] = "END_DATE"
    end_offset: _Days = 0


class EventQuery(_Model):
    """Selects the records of one table. Each table has a subclass, named as in the JSON."""

    codeset_id: ConceptSetId | None = None
    date_adjustment: DateAdjustment | None = None
    correlated_criteria: CriteriaGroup | None = None

    @property
    def table(self) -> str:
        return to_snake(type(self).__name__)

    @property
    def concept_set_ids(self) -> list[int]:
        """The concept sets that select the records, by their concept or their source concept."""
        return [
            set_id
            for name, set_id in self
            if (name == "codeset_id" or name.endswith("_source_concept")) and set_id is not None
        ]


_FILTER_TYPES: dict[str, object] = {
    "bool": bool,
    "int": ConceptSetId,
    "list": list[Concept],
    "ConceptSetSelection": _ConceptSetSelection,
    "DateRange": _Range[date],
    "NumericRange": _Range[Annotated[float, Field(gt=-1e15, lt=1e15)]],
    "Period": Period,
    "TextFilter": _TextFilter,
}


@cache
def _build_filter_adapter(circe_name: str, base_model: type[_Model]) -> TypeAdapter[Any]:
    """Return a validator for `{circe_name: filters}`, with the filters of Circe's class."""
    fields: dict[str, Any] = {}
    for name, field in getattr(circe_criteria, circe_name).model_fields.items():
        circe_type = next(iter(get_args(field.annotation)), field.annotation)
        type_name = getattr(get_origin(circe_type) or circe_type, "__name__", "")
        if type_name in _FILTER_TYPES and name not in base_model.model_fields:
            fields[name] = (_FILTER_TYPES[type_name] | None, None)  # type: ignore[operator]
    model = create_model(circe_name, __base__=base_model, **fields)
    return TypeAdapter(dict[str, model])


def _parse_event_query(value: object) -> object:
    names = list(value) if isinstance(value, dict) else []
    if len(names) != 1 or names[0] not in _EVENT_TYPES:
        raise ValueError(
            f"expected one of the keys {', '.join(_EVENT_TYPES)}, got {', '.join(names) or 'none'}"
        )
    return _build_filter_adapter(names[0], EventQuery).validate_python(value)[names[0]]


def _parse_demographic_filter(value: object) -> object:
    name = "DemographicCriteria"
    return _build_filter_adapter(name, _Model).validate_python({name: value})[name]


_AnyEventQuery = Annotated[
    EventQuery,
    PlainValidator(_parse_event_query),
    PlainSerializer(lambda query: {type(query).__name__: query.to_circe_input()}),
]
_DemographicFilter = Annotated[
    _Model, PlainValidator(_parse_demographic_filter), PlainSerializer(_Model.to_circe_input)
]


class WindowBound(_Model):
    # The direction from the index event: -1 is before, and 1 is after.
    coeff: Literal[-1, 1]
    # None means all days in that direction.
    days: _Days | None = None


class Window(_Model):
    start: WindowBound
    end: WindowBound
    use_index_end: bool = False
    use_event_end: bool = False


class _EndWindow(Window):
    # The default in ATLAS. Circe's own default differs.
    use_event_end: bool = True


class _Occurrence(_Model):
    # Exactly, at most or at least `count` events.
    type: Literal[0, 1, 2]
    count: _Count
    is_distinct: bool = False
    count_column: Literal[*circe_criteria.CriteriaColumn.__members__] | None = None  # type: ignore[valid-type]


class CorrelatedCriterion(_Model):
    criteria: _AnyEventQuery
    start_window: Window
    end_window: _EndWindow | None = None
    occurrence: _Occurrence
    restrict_visit: bool = False
    ignore_observation_period: bool = False

    @property
    def windows(self) -> list[Window]:
        return [window for window in (self.start_window, self.end_window) if window]


class CriteriaGroup(_Model):
    type: Literal["ALL", "ANY", "AT_LEAST", "AT_MOST"]
    count: _Count | None = None
    criteria_list: list[CorrelatedCriterion] = []
    demographic_criteria_list: list[_DemographicFilter] = []
    groups: list[CriteriaGroup] = []

    @model_validator(mode="after")
    def _validate_count(self) -> Self:
        if self.type.startswith("AT_") and self.count is None:
            raise ValueError(f"the type {self.type} requires Count")
        return self


class Limit(_Model):
    type: Literal["First", "Last", "All"] = "First"


class _ObservationWindow(_Model):
    prior_days: _Days = 0
    post_days: _Days = 0


class _PrimaryCriteria(_Model):
    criteria_list: list[_AnyEventQuery] = Field(min_length=1)
    observation_window: _ObservationWindow = _ObservationWindow()
    primary_criteria_limit: Limit = Limit()


class _InclusionRule(_Model):
    name: _Label = Field(default="", alias="name")
    description: _Label = Field(default="", alias="description")
    expression: CriteriaGroup = Field(alias="expression")


class _DateOffset(_Model):
    date_field: Literal["StartDate", "EndDate"] = "StartDate"
    offset: _Days = 0


class _CustomEra(_Model):
    drug_codeset_id: ConceptSetId
    gap_days: _Days = 0
    offset: _Days = 0
    days_supply_override: _Days | None = None


class _EndStrategy(_Model):
    date_offset: _DateOffset | None = None
    custom_era: _CustomEra | None = None

    @model_validator(mode="after")
    def _validate_choice(self) -> Self:
        if self.date_offset and self.custom_era:
            raise ValueError("give only one of DateOffset and CustomEra")
        return self


class _CollapseSettings(_Model):
    collapse_type: Literal["ERA"] = "ERA"
    era_pad: _Days = 0


class CohortDefinition(_Model):
    title: _Label = ""
    cdm_version_range: _Label = Field(default="", alias="cdmVersionRange")
    concept_sets: list[ConceptSet] = []
    primary_criteria: _PrimaryCriteria
    additional_criteria: CriteriaGroup | None = None
    qualified_limit: Limit = Limit()
    inclusion_rules: list[_InclusionRule] = []
    expression_limit: Limit = Limit()
    end_strategy: _EndStrategy = _EndStrategy()
    censoring_criteria: list[_AnyEventQuery] = []
    collapse_settings: _CollapseSettings = _CollapseSettings()
    censor_window: Period = Period()

    @model_validator(mode="after")
    def _validate_concept_set_ids(self) -> Self:
        set_ids = [concept_set.id for concept_set in self.concept_sets]
        if len(set(set_ids)) < len(set_ids):
            raise ValueError("ConceptSets: two concept sets have the same id")
        for model in iterate_models(self, BaseModel):
            for name, value in model:
                is_reference = name.endswith(("codeset_id", "_concept")) and isinstance(value, int)
                if is_reference and value not in set_ids:
                    raise ValueError(f"{to_atlas_key(name)}: ConceptSets has no id {value}")
        return self


def iterate_models[Model](value: object, model_type: type[Model]) -> Iterator[Model]:
    """Yield each instance of `model_type` in `value`, at any depth."""
    if isinstance(value, model_type):
        yield value
    if isinstance(value, BaseModel | list):
        for child in value if isinstance(value, list) else vars(value).values():
            yield from iterate_models(child, model_type)


def parse_definition(text: str, *, name: str) -> CohortDefinition:
    """Parse the JSON that ATLAS exports. Raise an InputError that begins with `name`."""
    try:
        values = json.loads(unwrap_definition(text))
        if not isinstance(values, dict):
            raise InputError(f"{name} is not an ATLAS cohort definition: expected a JSON object.")
        return validate_input(CohortDefinition, values, source=name)
    except ValueError as error:
        raise InputError(f"{name} is not valid JSON: {error}.") from None
    except RecursionError:
        raise InputError(f"{name} is nested too deeply.") from None
