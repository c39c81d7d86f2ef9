"""The case definition's options."""

from dataclasses import dataclass
from typing import Literal

from housecall_models.case_definition.criteria_matrix import TextSource
from housecall_models.case_definition.metrics import Metric
from housecall_models.shared.options import Options

Definition = Literal["learned-rule", "classifier", "published-abstract", "published-conclusion"]


@dataclass(frozen=True)
class CaseDefinitionOptions(Options):
    # A site exports a rule only if at least 11 patients have each of the rule's words and codes.
    fewest_people: int = 11
    definition: Definition = "learned-rule"
    text: TextSource = "source"
    metric: Metric = "mcc"
    outer_folds: int = 3
    inner_folds: int = 3
    # In the shortlist's ranking, criteria with at least this sensitivity come before all others.
    least_sensitivity: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_option("outer_folds", self.outer_folds > 1, "2 or more")
        self.check_option("inner_folds", self.inner_folds > 1, "2 or more")
        self.check_option("least_sensitivity", self.least_sensitivity <= 1, "at most 1")
