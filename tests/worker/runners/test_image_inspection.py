"""An engine's failure must not make `train.sh` look absent, which would skip training."""

import base64
from types import SimpleNamespace

import pytest
from docker.errors import APIError

from housecall_worker.runners.docker.image_inspection import _stat_container_path


def stat_train_script(*status_codes):
    """Stat the script on a fake engine that answers with each of `status_codes` in turn."""
    headers = {"X-Docker-Container-Path-Stat": base64.b64encode(b'{"size": 1}').decode()}
    responses = (
        SimpleNamespace(status_code=code, ok=code == 200, headers=headers if code == 200 else {})
        for code in status_codes
    )
    api = SimpleNamespace(base_url="", head=lambda *_, **__: next(responses))
    return _stat_container_path(api, "container", "/app/train.sh")


@pytest.mark.parametrize(
    ("status_codes", "expected"),
    [([404], None), ([500, 200, 500], None), ([500, 200, 200], {"size": 1})],
)
def test_a_path_is_absent_only_if_a_working_engine_says_so(status_codes, expected):
    assert stat_train_script(*status_codes) == expected


def test_a_failing_engine_raises():
    with pytest.raises(APIError):
        stat_train_script(500, 500)
