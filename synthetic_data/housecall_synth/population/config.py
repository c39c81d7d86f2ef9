"""The schema of the TOML files in `world/`. See docs/reference/synthetic-data.md."""

from datetime import date
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator


def _check_positive_total[Key](weights: dict[Key, float]) -> dict[Key, float]:
    if sum(weights.values()) <= 0:
        raise ValueError("at least one weight must be above 0")
    return weights


def _check_band_weights[Key](bands: dict[Key, float]) -> dict[Key, float]:
    """Require a positive weight for at least one interval.

    Each key starts an interval, except the last key, which only ends the last interval.
    """
    _check_positive_total(dict(sorted(bands.items())[:-1]))
    return bands


def _check_range_order[Key](bounds: tuple[Key, Key]) -> tuple[Key, Key]:
    if bounds[0] > bounds[1]:  # type: ignore[operator]
        raise ValueError(f"the lower bound {bounds[0]} exceeds the upper bound {bounds[1]}")
    return bounds


Probability = Annotated[float, Field(ge=0, le=1)]
Effect = Annotated[float, Field(ge=-10, le=10)]
Weight = Annotated[float, Field(ge=0)]
Weights = Annotated[dict[str, Weight], AfterValidator(_check_positive_total)]
DateCurve = Annotated[dict[date, Probability], Field(min_length=1)]
DayCount = Annotated[int, Field(ge=0, le=50_000)]
DayRange = Annotated[tuple[DayCount, DayCount], AfterValidator(_check_range_order)]
SourceText = Annotated[str, Field(min_length=1, max_length=50)]
FIRST_LOCAL_CONCEPT_ID = 2_100_000_000


class _ConfigModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ConceptConfig(_ConfigModel):
    id: int = Field(gt=0, lt=FIRST_LOCAL_CONCEPT_ID)
    name: str = Field(min_length=1, max_length=255)
    vocabulary: str = "Housecall"
    code: str | None = None
    parent: str | None = None


class CareConfig(_ConfigModel):
    """One visit with probability `chance`, or recurring visits at the rate `per_year`."""

    chance: Probability | None = None
    per_year: float | None = Field(default=None, ge=0, le=52)
    per_severity: float = Field(default=0, ge=-2, le=2)
    # The range of days after onset.
    days: DayRange = (0, 50_000)
    visit: Literal["outpatient", "emergency", "inpatient"] = "outpatient"
    if_diagnosed: bool = False
    # The probability that a visit records each key. A value can also be a pair: the probability at
    # severity 0, and the change in its log odds for each unit of severity.
    records: dict[str, Probability | tuple[Probability, Effect]] = {}

    @model_validator(mode="after")
    def _check_exactly_one_rate(self) -> Self:
        if (self.chance is None) == (self.per_year is None):
            raise ValueError("set either chance or per_year, but not both")
        return self


class FatalityConfig(_ConfigModel):
    chance: Probability
    per_severity: Effect = 0
    days: DayRange


class AccuracyConfig(_ConfigModel):
    sensitivity: Probability
    specificity: Probability


class ChartReviewConfig(AccuracyConfig):
    file: str = Field(pattern=r"^[a-z0-9_]+_review\.csv$")


class AssayConfig(AccuracyConfig):
    detects: str


class DiseaseConfig(_ConfigModel):
    # The probability of the disease at age 50, with no other risk factor.
    chance: Probability
    risks: dict[str, Effect] = {}
    onset: Annotated[dict[date, Weight], AfterValidator(_check_band_weights)] = {
        date(2005, 1, 1): 1,
        date(2021, 1, 1): 0,
    }
    lasts_days: DayCount = 50_000
    severity: dict[str, Effect] = {}
    severity_by_date: dict[date, Effect] = {}
    diagnosed: Probability = 1
    fatal: FatalityConfig | None = None
    shifts: dict[str, float] = {}
    shifts_per_year: dict[str, float] = {}
    care: list[CareConfig] = []
    review: ChartReviewConfig | None = None


class DemographyConfig(_ConfigModel):
    first_day: date
    last_day: date
    ages: Annotated[
        dict[Annotated[int, Field(ge=0, le=110)], Weight], AfterValidator(_check_band_weights)
    ]
    genders: Weights
    races: Weights
    ethnicities: Weights
    leaving_per_year: float = Field(gt=0, le=10)
    access: dict[str, Annotated[float, Field(ge=-2, le=2)]]
    attendance: DateCurve
    care: list[CareConfig]
    # An inpatient stay that ends with the patient's death. Its `days` count back from the death.
    final_stay: CareConfig | None = None

    @model_validator(mode="after")
    def _check_final_stay(self) -> Self:
        stay = self.final_stay
        if stay and (stay.chance is None or stay.visit != "inpatient"):
            raise ValueError('final_stay needs chance and visit = "inpatient"')
        return self

    @model_validator(mode="after")
    def _check_date_order(self) -> Self:
        if self.first_day >= self.last_day:
            raise ValueError(f"first_day {self.first_day} must be before last_day {self.last_day}")
        return self


class RecordingConfig(_ConfigModel):
    local_codes: int = Field(ge=1, le=100_000)
    local_codes_per_visit: float = Field(ge=0, le=20)
    recoded: DateCurve
    unmapped: Probability
    without_visit: Probability
    duplicated: Probability
    without_value: Probability
    condition_types: Weights


class MeasurementConfig(_ConfigModel):
    unit: str
    mean: float
    spread: Weight
    limits: Annotated[tuple[float, float], AfterValidator(_check_range_order)]
    decimals: int = Field(default=1, ge=0, le=6)


class SourceTextConfig(_ConfigModel):
    concept: str
    texts: Annotated[dict[SourceText, Weight], AfterValidator(_check_positive_total)]


class PopulationConfig(_ConfigModel):
    # The outer key is the OMOP domain. The inner key is the name by which the rest of the
    # configuration refers to the concept.
    concepts: dict[str, dict[str, ConceptConfig]]
    people: DemographyConfig
    recording: RecordingConfig
    panels: dict[str, list[str]]
    measures: dict[str, MeasurementConfig]
    assays: dict[str, AssayConfig]
    attributes: dict[str, Weights]
    usage: dict[str, DateCurve]
    wordings: dict[str, SourceTextConfig]
    diseases: dict[str, DiseaseConfig]
