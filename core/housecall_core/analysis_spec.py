"""The analysis of a challenge's results, as declared in advance in challenge.toml."""

from enum import StrEnum
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, field_validator

OpenProportion = Annotated[float, Field(gt=0, lt=1)]


class SubgroupAttribute(StrEnum):
    AGE = "age"
    SEX = "sex"
    RACE = "race"
    ETHNICITY = "ethnicity"
    INDEX_DATE = "index-date"


class CalendarPeriod(StrEnum):
    MONTH = "month"
    QUARTER = "quarter"
    YEAR = "year"


class AnalysisSpec(BaseModel):
    model_config = ConfigDict(extra="forbid")

    subgroups: list[SubgroupAttribute] = list(SubgroupAttribute)
    # The first age band begins at 0. These are the lower bounds of the other bands.
    age_bands: list[Annotated[int, Field(ge=1, le=90)]] = Field(
        default=[18, 25, 50, 65], min_length=1, max_length=20
    )
    period: CalendarPeriod = CalendarPeriod.QUARTER
    # A patient whose score is at least `threshold` is predicted positive.
    threshold: OpenProportion = 0.5
    # The outcome's prevalence in the population. Set it if the cohort was sampled to have a higher
    # proportion of cases than the population has.
    prevalence: OpenProportion | None = None
    ensemble_teams: int = Field(default=10, ge=2, le=30)
    expected_sensitivity: OpenProportion = 0.8
    interval_width: float = Field(default=0.1, ge=0.001, lt=1)

    @field_validator("subgroups")
    @classmethod
    def _deduplicate_subgroups(cls, attributes: list[SubgroupAttribute]) -> list[SubgroupAttribute]:
        return list(dict.fromkeys(attributes))

    @field_validator("age_bands")
    @classmethod
    def _validate_age_bands(cls, ages: list[int]) -> list[int]:
        if ages != sorted(set(ages)):
            raise ValueError("each age must be above the one before")
        return ages
