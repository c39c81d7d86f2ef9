"""Score a submission within subgroups, and test whether its AUROC differs between them."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from math import comb
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from housecall_core.ranking import AuprcMethod
from housecall_stats.bootstrap.evaluation import (
    BootstrapPlan,
    BootstrapScores,
    evaluate_predictions,
)
from housecall_stats.patients import count_patients_by_label

# The maximum probability of flagging an AUROC difference that does not exist, for one submission
# and one attribute, whatever the number of groups.
FAMILYWISE_ERROR_RATE = 0.05
# The test uses estimated variances, so its real error rate can exceed its significance level. The
# level is therefore below FAMILYWISE_ERROR_RATE.
_SIGNIFICANCE_LEVEL = 0.04
# If an attribute has more groups than this, only the pairs that include the largest group are
# reported. Ten years of monthly groups would otherwise give 7,140 pairs for each submission.
MAX_PAIRWISE_GROUP_COUNT = 8


@dataclass(frozen=True)
class SubgroupComparison:
    evaluations_by_group: dict[str, BootstrapScores]
    # The pairs of groups whose Bayes factor is reported.
    pairs: list[tuple[str, str]]
    is_flagged: bool


def compare_subgroups(
    plan: BootstrapPlan,
    scores: NDArray[np.float64],
    groups: Mapping[str, NDArray[np.intp]],
    *,
    overall_evaluation: BootstrapScores,
    auprc_method: AuprcMethod = AuprcMethod.AVERAGE_PRECISION,
) -> SubgroupComparison:
    """Score each group, and flag a significant AUROC difference between any pair of groups.

    The test has a Bonferroni correction for the number of pairs. The Bayes factor alone is not
    enough: among five groups with the same true AUROC, some pair reaches a Bayes factor of 19 about
    half the time.
    """
    evaluations = {
        name: evaluate_predictions(
            plan, scores, sample_indexes=sample_indexes, auprc_method=auprc_method
        )
        for name, sample_indexes in groups.items()
    }
    if len(evaluations) < 2:
        return SubgroupComparison(evaluations, [], is_flagged=False)
    # A small group with a high AUROC by chance also has a low bootstrap variance. That
    # underestimate would make the difference look significant. Each group's variance therefore has
    # a lower bound: the whole cohort's variance, scaled to the group's numbers of cases and
    # non-cases. Those numbers are counted in samples and in patients, and the higher bound applies.
    unit_variances = overall_evaluation.auroc_resamples.var() / _compute_variance_factors(plan)
    variances = {
        name: max(
            evaluations[name].auroc_resamples.var(),
            *unit_variances * _compute_variance_factors(plan, sample_indexes),
        )
        for name, sample_indexes in groups.items()
    }
    critical_value = NormalDist().inv_cdf(1 - _SIGNIFICANCE_LEVEL / 2 / comb(len(evaluations), 2))
    pairs = list(combinations(evaluations, 2))
    is_flagged = any(
        (evaluations[first].auroc - evaluations[second].auroc) ** 2
        > critical_value**2 * (variances[first] + variances[second])
        for first, second in pairs
    )
    if len(groups) > MAX_PAIRWISE_GROUP_COUNT:
        largest_name = max(groups, key=lambda name: len(groups[name]))
        pairs = [pair for pair in pairs if largest_name in pair]
    return SubgroupComparison(evaluations, pairs, is_flagged)


def _compute_variance_factors(
    plan: BootstrapPlan, sample_indexes: NDArray[np.intp] | None = None
) -> NDArray[np.float64]:
    """Return 1 / cases + 1 / non-cases twice: counted in samples, and counted in patients."""
    counts = [
        count_patients_by_label(plan.labels, patient_ids, sample_indexes)
        for patient_ids in (None, plan.patient_ids)
    ]
    return np.array([1 / case_count + 1 / non_case_count for case_count, non_case_count in counts])
