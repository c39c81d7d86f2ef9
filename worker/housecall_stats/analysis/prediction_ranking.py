"""Score and rank several models' predictions, loading them concurrently.

Importing this module does not load Numba, so that `rank_predictions` can import Numba while it
reads the predictions.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from housecall_core.ranking import AuprcMethod, RankingResult, compute_ranking

if TYPE_CHECKING:
    from housecall_stats.analysis.calibration import Calibration
    from housecall_stats.analysis.net_benefit import NetBenefit
    from housecall_stats.analysis.threshold_metrics import ClinicalMetrics
    from housecall_stats.bootstrap.evaluation import BootstrapScores

_LOADER_THREAD_COUNT = 2


@dataclass(frozen=True)
class RankedPredictions:
    name: str
    ranking: RankingResult
    evaluation: BootstrapScores
    calibration: Calibration
    # None unless a threshold was given.
    clinical_metrics: ClinicalMetrics | None
    # None unless a threshold below 1 was given.
    net_benefit: NetBenefit | None


def rank_predictions(
    labels: NDArray[np.bool_],
    names: Sequence[str],
    load_scores: Callable[[str], NDArray[np.float64]],
    *,
    seed: int,
    patient_ids: NDArray[np.int64] | None = None,
    auprc_method: AuprcMethod = AuprcMethod.AVERAGE_PRECISION,
    threshold: float | None = None,
    sampling_weights: NDArray[np.float64] | None = None,
    prevalence: float | None = None,
    advance_progress: Callable[[float], None] = lambda _: None,
) -> list[RankedPredictions]:
    """Score each of `names` on one bootstrap plan, and return the results in rank order.

    `load_scores(name)` returns scores in the order of `labels`, and is called from several threads.
    If it raises, the pending loads are cancelled. If two models are tied on AUROC and have equal
    AUPRCs, the model that is earlier in `names` ranks first.
    The clinical measures and net benefit are computed only if `threshold` is given. Those results
    and calibration are weighted by `sampling_weights` and to `prevalence`.
    `advance_progress` is called with fractions of the work, which add up to 1.
    """
    evaluations, calibration_futures = [], []
    clinical_metrics: list[ClinicalMetrics | None] = []
    net_benefits: list[NetBenefit | None] = []
    pool = ThreadPoolExecutor(_LOADER_THREAD_COUNT)
    try:
        score_vectors = pool.map(load_scores, names)
        # Importing Numba takes about as long as reading typical prediction files, so these imports
        # run while the pool reads the files.
        from housecall_stats.analysis.calibration import fit_calibration
        from housecall_stats.analysis.net_benefit import estimate_net_benefit
        from housecall_stats.analysis.threshold_metrics import (
            compute_clinical_metrics,
            compute_population_weights,
        )
        from housecall_stats.bootstrap.evaluation import draw_bootstrap_plan, evaluate_predictions

        weights = compute_population_weights(
            labels, sampling_weights=sampling_weights, prevalence=prevalence
        )
        plan = draw_bootstrap_plan(labels, seed, patient_ids=patient_ids)
        for scores in score_vectors:
            evaluations.append(evaluate_predictions(plan, scores, auprc_method=auprc_method))
            calibration_futures.append(
                pool.submit(
                    fit_calibration, labels, scores, weights=weights, patient_ids=patient_ids
                )
            )
            if threshold is None:
                clinical_metrics.append(None)
                net_benefits.append(None)
            else:
                clinical_metrics.append(
                    compute_clinical_metrics(plan, scores, threshold=threshold, weights=weights)
                )
                net_benefits.append(
                    estimate_net_benefit(plan, scores, threshold=threshold, weights=weights)
                )
            advance_progress(1 / len(names))
        calibrations = [future.result() for future in calibration_futures]
    finally:
        pool.shutdown(cancel_futures=True)
    rankings = compute_ranking(
        [evaluation.to_ranking_input(order) for order, evaluation in enumerate(evaluations)]
    )
    return [
        RankedPredictions(
            name=names[ranking.input_index],
            ranking=ranking,
            evaluation=evaluations[ranking.input_index],
            calibration=calibrations[ranking.input_index],
            clinical_metrics=clinical_metrics[ranking.input_index],
            net_benefit=net_benefits[ranking.input_index],
        )
        for ranking in rankings
    ]
