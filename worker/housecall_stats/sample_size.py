"""Closed-form sample sizes and widths of 95% confidence intervals."""

import math

# The critical value of a two-sided 95% interval, rounded as in published sample sizes.
Z_CRITICAL_95 = 1.96


def compute_required_sample_size(
    *, sensitivity: float, interval_width: float, prevalence: float
) -> int:
    """Return the number of patients needed to estimate `sensitivity` with a given precision.

    `interval_width` is the required width of the Wald interval, from its lower to its upper bound.
    """
    return math.ceil(
        Z_CRITICAL_95**2
        * sensitivity
        * (1 - sensitivity)
        / ((interval_width / 2) ** 2 * prevalence)
    )


def compute_sensitivity_interval_width(*, sensitivity: float, case_count: int) -> float:
    """Return the full width of the Wald interval."""
    return 2 * Z_CRITICAL_95 * math.sqrt(sensitivity * (1 - sensitivity) / case_count)


def compute_auroc_interval_width(*, auroc: float, case_count: int, non_case_count: int) -> float:
    """Return the full width of the AUROC's interval, using Hanley and McNeil's variance."""
    # Q1 is the probability that two cases both outrank one non-case, and Q2 is the probability
    # that one case outranks two non-cases.
    q1 = auroc / (2 - auroc)
    q2 = 2 * auroc**2 / (1 + auroc)
    variance_numerator = (
        auroc * (1 - auroc)
        + (case_count - 1) * (q1 - auroc**2)
        + (non_case_count - 1) * (q2 - auroc**2)
    )
    return 2 * Z_CRITICAL_95 * math.sqrt(variance_numerator / (case_count * non_case_count))
