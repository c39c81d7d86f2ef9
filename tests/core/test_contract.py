"""The container contract's training switch and resource limits."""

import pytest

from housecall_core.contract import Contract, ResourceLimits, is_training_enabled


@pytest.mark.parametrize(
    ("labels", "has_script", "expected"),
    [
        ({}, True, True),
        ({}, False, False),
        ({"enable_training": "False"}, True, False),
        ({"challenge": "covid19"}, True, False),
        ({"challenge": "covid19", "enable_training": "TRUE"}, True, True),
        ({"challenge": "covid19", "enable_training": "true"}, False, False),
    ],
)
def test_train_script_and_labels_decide_whether_an_image_trains(labels, has_script, expected):
    assert (
        is_training_enabled(Contract.COVID, image_labels=labels, has_train_script=has_script)
        is expected
    )


def test_site_caps_lower_each_limit_separately():
    limits = ResourceLimits(memory_mb=9000, seconds=5).apply_caps(
        ResourceLimits(memory_mb=100, seconds=50)
    )
    assert (limits.memory_mb, limits.seconds) == (100, 5)
