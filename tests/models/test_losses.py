"""The expected values were calculated from the papers' equations, independently of the code."""

import pytest
import torch

from housecall_models.conan.augmentation import compute_entropy, compute_generator_loss
from housecall_models.conan.options import ConanOptions
from housecall_models.neural.losses import compute_focal_loss
from housecall_models.nnpu.model import compute_nnpu_loss


def to_logits(*probabilities):
    return torch.tensor(probabilities, dtype=torch.float64).logit()


def to_labels(*values):
    return torch.tensor(values).bool()


@pytest.mark.parametrize("averaging", ["pooled", "by-class"])
@pytest.mark.parametrize(
    ("probability", "label", "expected"),
    [(0.5, 1, 0.0433217), (0.5, 0, 0.1299651), (0.9, 1, 0.000263401), (0.9, 0, 1.398820)],
)
def test_focal_loss_of_one_person(probability, label, expected, averaging):
    assert compute_focal_loss(to_logits(probability), to_labels(label), averaging) == pytest.approx(
        expected, 2e-6
    )


@pytest.mark.parametrize(("averaging", "expected"), [("by-class", 0.404384), ("pooled", 0.262325)])
def test_focal_loss_averages_by_class_or_pooled(averaging, expected):
    actual = compute_focal_loss(
        to_logits(0.9, 0.5, 0.1, 0.1, 0.5, 0.9), to_labels(1, 1, 0, 0, 0, 0), averaging
    )
    assert actual == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("probability", "expected"), [(0.5, 0.693147), (0.9, 0.325083)])
def test_entropy_is_a_mean_in_nats(probability, expected):
    assert compute_entropy(to_logits(probability, 1 - probability)) == pytest.approx(
        expected, abs=1e-6
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 2.534657),
        ({"distance": "squared"}, 12.534657),
        ({"distance": "batch"}, 5.034657),
        (
            {"distance": "summed-squared", "adversarial_weight": 1, "distance_weight": 0.05},
            1.943147,
        ),
    ],
)
def test_generator_loss_for_each_distance_option(options, expected):
    displacement = torch.tensor([[3.0, 4.0], [0.0, 0.0]])
    actual = compute_generator_loss(to_logits(0.5, 0.5), displacement, ConanOptions(**options))
    assert actual == pytest.approx(expected, abs=1e-6)


def test_gradients_are_finite_for_extreme_logits_and_zero_displacement():
    extreme_logits = torch.tensor([200.0, -200.0], requires_grad=True)
    zero_displacement = torch.zeros(2, 3, requires_grad=True)
    total = compute_entropy(extreme_logits) + compute_generator_loss(
        extreme_logits, zero_displacement, ConanOptions()
    )
    (total + compute_focal_loss(extreme_logits, to_labels(0, 1), "pooled")).backward()
    assert extreme_logits.grad.isfinite().all()
    assert zero_displacement.grad.isfinite().all()


@pytest.mark.parametrize(
    ("unlabelled", "expected"),
    [(0.4, (0.2 + (0.4 - 0.25 * 0.8) / 0.75) / 2), (0.1, -(0.1 - 0.25 * 0.8) / 0.75 / 2)],
)
def test_nnpu_loss_discounts_hidden_cases_and_negates_a_negative_risk(unlabelled, expected):
    assert compute_nnpu_loss(
        to_logits(0.8, unlabelled), to_labels(1, 0), prior=0.25
    ) == pytest.approx(expected)
