"""Estimates, before a release, how precisely its evaluation partition can measure a model."""

import math
from dataclasses import dataclass

from housecall_core.analysis_spec import AnalysisSpec
from housecall_data.splitting.partition_size import PartitionSize
from housecall_stats.sample_size import (
    compute_auroc_interval_width,
    compute_required_sample_size,
    compute_sensitivity_interval_width,
)

TYPICAL_AUROC = 0.8


@dataclass(frozen=True)
class PrecisionEstimate:
    # The width of the 95% interval of an AUROC of TYPICAL_AUROC.
    auroc_interval_width: float
    # The width of the 95% interval of a sensitivity of `analysis.expected_sensitivity`.
    sensitivity_interval_width: float
    # The number of patients at which `sensitivity_interval_width` equals `analysis.interval_width`.
    required_sample_size: int


def estimate_precision(evaluation_size: PartitionSize, analysis: AnalysisSpec) -> PrecisionEstimate:
    """Estimate the precision as if each patient had one sample.

    That assumption is conservative: a patient's further samples add information, but how much
    depends on their correlation, which is unknown before a model is scored.
    """
    case_count = evaluation_size.case_patient_count
    # A lower bound on the patients with a non-case. A batch has at most one sample of a patient.
    non_case_sample_count = evaluation_size.sample_count - evaluation_size.cases
    non_case_count = max(
        evaluation_size.people - case_count,
        math.ceil(non_case_sample_count / (evaluation_size.batches or 1)),
    )
    return PrecisionEstimate(
        auroc_interval_width=compute_auroc_interval_width(
            auroc=TYPICAL_AUROC, case_count=case_count, non_case_count=non_case_count
        ),
        sensitivity_interval_width=compute_sensitivity_interval_width(
            sensitivity=analysis.expected_sensitivity, case_count=case_count
        ),
        required_sample_size=compute_required_sample_size(
            sensitivity=analysis.expected_sensitivity,
            interval_width=analysis.interval_width,
            prevalence=case_count / evaluation_size.people,
        ),
    )
