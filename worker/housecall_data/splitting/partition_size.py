"""The size of one partition of a split."""

from typing import Annotated

from pydantic import BaseModel, Field

# A count that only a split with several samples for a patient has. Other splits omit the key.
_OptionalCount = Annotated[int | None, Field(exclude_if=lambda count: count is None)]


class PartitionSize(BaseModel):
    """The field names are keys in JSON output and in a data version's `version.json`."""

    # The number of patients.
    people: int
    # The number of samples that are cases.
    cases: int
    samples: _OptionalCount = None
    people_with_case: _OptionalCount = None
    # Only the evaluation partition has batches.
    batches: _OptionalCount = None

    @property
    def sample_count(self) -> int:
        return self.people if self.samples is None else self.samples

    @property
    def case_patient_count(self) -> int:
        """The number of patients who have at least one sample that is a case."""
        return self.cases if self.people_with_case is None else self.people_with_case

    @property
    def prevalence(self) -> float:
        return self.cases / self.sample_count if self.people else 0.0
