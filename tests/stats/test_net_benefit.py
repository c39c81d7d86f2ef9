import json
import subprocess

import numpy as np
import pytest
from scipy.special import expit
from uv import find_uv_bin

from housecall_stats.analysis.curves import compute_bin_ends, compute_binned_curves
from housecall_stats.analysis.net_benefit import compute_decision_curve, estimate_net_benefit
from housecall_stats.bootstrap.evaluation import draw_bootstrap_plan
from tests.support.paths import ROOT

RNG = np.random.default_rng(0)
LABELS = RNG.random(2000) < 0.2
# Rounding makes some scores equal a threshold. Both classes have scores of exactly 0 and 1.
SCORES = expit(3 * RNG.normal(size=2000) + 3 * LABELS - 2).round(2)
PLAN = draw_bootstrap_plan(LABELS, 0)


def test_net_benefit_and_the_decision_curve_equal_those_of_dcurves():
    assert all({0, 1} <= set(SCORES[selection]) for selection in (LABELS, ~LABELS))
    curves = compute_binned_curves(LABELS, SCORES, None)
    points = compute_decision_curve(curves, curves.lowest_score)
    assert len(points) > 8
    thresholds = [0, 0.01, 0.2, 0.5, 0.99]
    estimates = [estimate_net_benefit(PLAN, SCORES, threshold=value) for value in thresholds]
    inputs = {
        "labels": LABELS.astype(int).tolist(),
        "scores": SCORES.tolist(),
        "thresholds": thresholds + [point.threshold for point in points],
    }
    command = [find_uv_bin(), "run", "--quiet", "--script", "tests/support/dcurves_oracle.py"]
    expected = json.loads(
        subprocess.check_output(command, input=json.dumps(inputs), text=True, cwd=ROOT)
    )
    assert [estimate.model.value for estimate in estimates] + [
        point.net_benefit for point in points
    ] == pytest.approx(expected["score"], abs=1e-9)
    assert [result.treat_all for result in (*estimates, *points)] == pytest.approx(
        expected["all"], abs=1e-9
    )


def test_net_benefit_is_undefined_at_a_threshold_of_1():
    assert estimate_net_benefit(PLAN, SCORES, threshold=1) is None


def test_a_weight_counts_like_repeated_rows():
    repeats = np.random.default_rng(1).integers(1, 4, len(LABELS))
    labels, scores = LABELS.repeat(repeats), SCORES.repeat(repeats)
    repeated_plan, weights = draw_bootstrap_plan(labels, 0), repeats.astype(float)
    curves = compute_binned_curves(LABELS, SCORES, weights)
    for point in compute_decision_curve(curves, curves.lowest_score):
        expected = estimate_net_benefit(repeated_plan, scores, threshold=point.threshold)
        weighted = estimate_net_benefit(PLAN, SCORES, threshold=point.threshold, weights=weights)
        assert [point.net_benefit, weighted.model.value] == pytest.approx(
            [expected.model.value] * 2
        )


def test_there_is_no_decision_curve_if_one_patients_samples_dominate_a_bin():
    patient_ids, weights = np.arange(len(LABELS)), np.ones(len(LABELS))
    top_indexes = np.argsort(-SCORES)[:10]
    weights[top_indexes] = 8
    curves = compute_binned_curves(LABELS, SCORES, weights, patient_ids=patient_ids)
    assert compute_decision_curve(curves, curves.lowest_score)
    patient_ids[top_indexes] = -1
    curves = compute_binned_curves(LABELS, SCORES, weights, patient_ids=patient_ids)
    assert compute_decision_curve(curves, curves.lowest_score) == []


def test_every_bin_has_11_patients_of_each_class_when_patients_have_several_samples():
    patient_ids = np.arange(len(LABELS)) // 10
    descending_scores = np.linspace(1, 0, len(LABELS))
    ends = compute_bin_ends(LABELS, descending_scores, patient_ids)
    assert len(ends) > 5
    for rows in np.split(np.arange(len(LABELS)), ends[:-1]):
        for class_rows in (rows[LABELS[rows]], rows[~LABELS[rows]]):
            assert len(set(patient_ids[class_rows])) >= 11
    assert len(compute_bin_ends(LABELS, descending_scores, patient_ids // 10)) == 1
