"""The types of the values in a question's TOML file."""

import json
import math
from datetime import date
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer

from housecall_data.questions.tables import CRITERION_CONCEPT_COLUMNS

_MAX_DAYS = 100_000


def _validate_event_table(name: str) -> str:
    if name.lower() not in CRITERION_CONCEPT_COLUMNS:
        raise ValueError(f"use one of {', '.join(CRITERION_CONCEPT_COLUMNS)}, not {name!r}")
    return name.lower()


def _validate_window(days: tuple[float, float]) -> tuple[float, float]:
    if not all(math.isinf(day) or (day.is_integer() and abs(day) < _MAX_DAYS) for day in days):
        raise ValueError(f"use whole days under {_MAX_DAYS:,}, or -inf and inf")
    if days[0] > days[1] or days[0] == math.inf or days[1] == -math.inf:
        raise ValueError("give [first, last], the earlier day first")
    return days


def _serialize_window(days: tuple[float, float]) -> list[float | str]:
    """Return `days` with each infinite end as text, since JSON has no such number."""
    return [json.dumps(day) if math.isinf(day) else day for day in days]


def _reject_numeric_date(value: object) -> object:
    # Pydantic would interpret a number as seconds since 1970.
    if isinstance(value, int | float):
        raise ValueError(f"give a date such as 2020-03-01, not the number {value}")
    return value


EventTable = Annotated[str, AfterValidator(_validate_event_table)]
DayWindow = Annotated[
    tuple[float, float],
    AfterValidator(_validate_window),
    PlainSerializer(_serialize_window, when_used="json"),
]
NonNumericDate = Annotated[date, BeforeValidator(_reject_numeric_date)]
ConceptId = Annotated[int, Field(ge=0, lt=2**63)]
ConceptIds = Annotated[list[ConceptId], Field(min_length=1)]
FiniteFloat = Annotated[float, Field(allow_inf_nan=False)]
DayCount = Annotated[int, Field(ge=0, lt=_MAX_DAYS)]
