"""Finding GPUs, and judging the probe's output. No test here needs an engine or a GPU."""

import pytest

from housecall_worker.runners.base import Gpu
from housecall_worker.runners.gpu_pool import select_gpu_uuids
from housecall_worker.runners.probe import ProbeResult
from housecall_worker.runners.sandbox_checks import check_gpu

NVIDIA_SMI_OUTPUT = """\
GPU 0: NVIDIA A100 (UUID: GPU-aaaa)
  MIG 3g.20gb Device 0: (UUID: MIG-bbbb)
  MIG 3g.20gb Device 1: (UUID: MIG-cccc)
GPU 1: NVIDIA A100 (UUID: GPU-dddd)
"""
NVIDIA_DEVICE = {"gpus": ["/dev/nvidia3"], "gpu_major_numbers": ["195"]}
WSL_DEVICE = {"gpus": ["/dev/dxg"], "gpu_major_numbers": ["10"]}
DRIVER_ERROR = {"cuda_error": ["cuInit returned error 803"]}


def test_a_partitioned_gpu_is_replaced_by_its_mig_devices(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{NVIDIA_SMI_OUTPUT}'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert select_gpu_uuids("all") == ["MIG-bbbb", "MIG-cccc", "GPU-dddd"]


@pytest.mark.parametrize(
    ("probe_output", "passed", "expected_detail"),
    [
        (NVIDIA_DEVICE | {"cuda_device_count": ["1"]}, True, "the CUDA driver started"),
        (WSL_DEVICE | {"cuda_device_count": ["1"]}, True, "the CUDA driver started"),
        (NVIDIA_DEVICE | DRIVER_ERROR, False, "cuInit returned error 803"),
        (WSL_DEVICE | DRIVER_ERROR, False, "cuInit returned error 803"),
        (WSL_DEVICE | {"cuda_device_count": ["2"]}, False, "CUDA devices: 2"),
        ({"gpus": ["/dev/nvidia0"]}, False, "devices: /dev/nvidia0"),
        ({"gpus": ["/dev/nvidia0", "/dev/nvidia1"]}, False, "/dev/nvidia0, /dev/nvidia1"),
        ({}, False, "devices: none"),
    ],
)
def test_a_real_gpu_passes_only_if_cuda_starts_with_one_device(
    tmp_path, probe_output, passed, expected_detail
):
    probe_result = ProbeResult(marker="")
    probe_result.output_by_topic.update(probe_output)
    check = check_gpu(lambda *_: probe_result, tmp_path, Gpu("GPU-aaaa", uses_cdi=False))
    assert (check.passed, expected_detail in check.detail) == (passed, True)
