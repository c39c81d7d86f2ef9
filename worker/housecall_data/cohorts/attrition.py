"""One row of a cohort's attrition table."""

from pydantic import BaseModel, Field

# The rule in the first row of a ready split's attrition table. Data versions store this text.
PRESPLIT_RULE = "in the split"


class AttritionStep(BaseModel):
    """A rule, and the people, samples and cases that remain after it.

    The field names are keys in JSON output and in a data version's `version.json`. The defaults
    describe a cohort with one sample for each person.
    """

    rule: str
    people: int
    # The number of samples that are cases.
    cases: int
    samples: int = Field(default_factory=lambda fields: fields["people"])
    people_with_case: int = Field(default_factory=lambda fields: fields["cases"])
