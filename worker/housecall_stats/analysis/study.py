"""The inputs of an analysis: a gold standard, submissions' predictions, and settings."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from housecall_core.analysis_spec import AnalysisSpec
from housecall_core.gold_standard import GoldStandard
from housecall_core.ranking import AuprcMethod, RankingResult, compute_ranking
from housecall_core.states import RetrainReason
from housecall_stats.bootstrap.evaluation import (
    BootstrapPlan,
    BootstrapScores,
    draw_bootstrap_plan,
    evaluate_predictions,
)


@dataclass(frozen=True)
class StudySubmission:
    name: str
    # In the order of the gold standard.
    scores: NDArray[np.float64]
    # An earlier submission has a lower number. The ranking uses this number to break ties.
    submission_order: int
    # Identifies the model in the report's methods section.
    model_description: str
    is_baseline: bool = False
    # Whether the model was scored without being retrained on this data version.
    is_frozen: bool = False
    # Set if a frozen rerun had to retrain the model.
    retrain_reason: RetrainReason | None = None


@dataclass(frozen=True)
class Study:
    title: str
    # Identifies the data in the report's methods section.
    data_description: str
    gold_standard: GoldStandard
    submissions: list[StudySubmission]
    seed: int
    auprc_method: AuprcMethod = AuprcMethod.AVERAGE_PRECISION
    analysis: AnalysisSpec = field(default_factory=AnalysisSpec)
    synthetic: bool = False

    @cached_property
    def bootstrap_plan(self) -> BootstrapPlan:
        return draw_bootstrap_plan(
            self.gold_standard.labels, self.seed, patient_ids=self.gold_standard.patient_ids
        )

    @cached_property
    def evaluations(self) -> list[BootstrapScores]:
        return [
            evaluate_predictions(
                self.bootstrap_plan, submission.scores, auprc_method=self.auprc_method
            )
            for submission in self.submissions
        ]

    @cached_property
    def ranking_results(self) -> list[RankingResult]:
        pairs = zip(self.evaluations, self.submissions, strict=True)
        return compute_ranking(
            [
                evaluation.to_ranking_input(submission.submission_order)
                for evaluation, submission in pairs
            ]
        )
