"""Rounds the numbers of a report, and adds noise to its counts.

A submission chooses its own predictions, so it could encode patient data in any number of a report.
To limit that leak, no number has more decimals than the leaderboard's scores have:

- A score or a net benefit has three decimals. A score within a subgroup has two.
- A proportion on a curve has two decimals, or three if it is below 0.1.
- An interval, a calibration slope and a calibration intercept have two decimals.
- A Bayes factor is one of three ranges. After the last phase, each entry's Bayes factor against the
  best entry has two significant digits.
- A count has noise added, and is rounded.

An exact copy of a report stays at the site, and has none of these limits.
"""

import hashlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from housecall_core import disclosure
from housecall_core.gold_standard import GoldStandard
from housecall_core.ranking import (
    compute_percentile_interval,
    round_interval_outward,
    round_score,
    to_millionths,
)
from housecall_stats.analysis.calibration import Calibration
from housecall_stats.analysis.threshold_metrics import Estimate
from housecall_stats.bootstrap.evaluation import BootstrapScores

# The keys of a row are the column names of the report's CSV files.
ReportRow = dict[str, Any]
METRICS = ("auroc", "auprc")
# Slopes, intercepts and net benefits are unbounded, so a submission could put any number of digits
# in them. They are clipped to these limits.
MAX_CALIBRATION_MAGNITUDE = 10
MIN_NET_BENEFIT = -1


@dataclass(frozen=True)
class ReportPrecision:
    is_exact: bool = False

    def build_estimate_columns(
        self, name: str, estimate: Estimate | None, decimals: int = 3
    ) -> ReportRow:
        """Return a value and its interval as three columns, all None if `estimate` is None."""
        columns = name, f"{name}_low", f"{name}_high"
        if estimate is None:
            return dict.fromkeys(columns)
        if not self.is_exact:
            value, low, high = to_millionths(estimate).tolist()
            estimate = Estimate(round_score(value, decimals), *round_interval_outward(low, high))
        return dict(zip(columns, estimate, strict=True))

    def build_score_columns(self, scores: BootstrapScores, decimals: int = 3) -> ReportRow:
        columns: ReportRow = {}
        for metric in METRICS:
            resamples = getattr(scores, f"{metric}_resamples")
            # The interval must equal the leaderboard's, which is rounded outward from the exact
            # percentiles. A percentile can be a fraction of a millionth, and
            # `build_estimate_columns` rounds to whole millionths. The interval is therefore rounded
            # outward here, before that call.
            low, high = (
                compute_percentile_interval(resamples)
                if self.is_exact
                else round_interval_outward(*compute_percentile_interval(to_millionths(resamples)))
            )
            estimate = Estimate(getattr(scores, metric), low, high)
            columns |= self.build_estimate_columns(metric, estimate, decimals)
        return columns

    def build_calibration_columns(
        self, calibration: Calibration | None, bin_count: int = 0
    ) -> ReportRow:
        """Return the slope and intercept of a model whose curves have `bin_count` bins.

        With one bin, the slope is suppressed: it could depend on the labels of only a few patients.
        """
        columns: ReportRow = {}
        for name in ("slope", "intercept"):
            estimate = getattr(calibration, name, None)
            if estimate and not self.is_exact:
                limit = MAX_CALIBRATION_MAGNITUDE
                is_suppressed = name == "slope" and bin_count < 2
                estimate = None if is_suppressed else Estimate(*np.clip(estimate, -limit, limit))
            columns |= self.build_estimate_columns(name, estimate, decimals=2)
        return columns

    def round_proportion(self, proportion: float) -> float | None:
        if math.isnan(proportion):
            return None
        if self.is_exact:
            return float(proportion)
        return round(float(proportion), 2 if proportion >= 0.1 else 3)

    def round_net_benefit(self, net_benefit: float) -> float:
        if self.is_exact:
            return net_benefit
        return round_score(int(to_millionths(max(net_benefit, MIN_NET_BENEFIT))))

    def round_bayes_factor(self, bayes_factor: float) -> float | str:
        """Return two significant digits. JSON has no infinite number, so infinity is "inf"."""
        if math.isinf(bayes_factor):
            return "inf"
        return bayes_factor if self.is_exact else float(f"{bayes_factor:.2g}")

    def round_count(self, count: int, noise_key: bytes, *, sensitivity: int = 1) -> int:
        """Add noise to `count`, and round it. `sensitivity` is the most that one patient adds.

        `noise_key` seeds the noise, and must be unknown outside the site. The same key always gives
        the same noise, so the noise cannot be averaged out over many reports.
        """
        if self.is_exact:
            return count
        rng = np.random.default_rng(list(hashlib.sha256(noise_key).digest()))
        return disclosure.add_noise_and_round(count, rng, sensitivity=sensitivity)

    def count_by_label(
        self, gold_standard: GoldStandard, indices: NDArray[np.intp] | None = None
    ) -> ReportRow:
        """Count the cases and non-cases among the samples at `indices`, or among all samples."""
        indices = np.arange(len(gold_standard.labels)) if indices is None else indices
        labels, counts = gold_standard.labels[indices], {}
        for name, class_indices in (("cases", indices[labels]), ("non_cases", indices[~labels])):
            sensitivity = 1
            if gold_standard.patient_ids is not None:
                sample_counts = np.unique_counts(gold_standard.patient_ids[class_indices]).counts
                sensitivity = int(sample_counts.max(initial=1))
            person_ids = np.sort(gold_standard.person_ids[class_indices])
            counts[name] = self.round_count(
                len(person_ids), person_ids.tobytes(), sensitivity=sensitivity
            )
        return counts


PUBLISHED_PRECISION = ReportPrecision()
