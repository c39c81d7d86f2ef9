"""The directory in which each kind of Docker engine stores layers."""

from pathlib import Path

import pytest

from housecall_worker.runners.docker import engine_storage

CONTAINERD_STATUS = [["driver-type", "io.containerd.snapshotter.v1"]]
SYSTEM_ADDRESS = "/run/containerd/containerd.sock"


@pytest.mark.parametrize(
    ("driver_status", "address", "config", "expected"),
    [
        ([["Backing Filesystem", "extfs"]], SYSTEM_ADDRESS, 'root = "/big"', ("/docker", 1)),
        (CONTAINERD_STATUS, SYSTEM_ADDRESS, 'root = "/big"', ("/big", 2)),
        (CONTAINERD_STATUS, SYSTEM_ADDRESS, "version = 3", ("/var/lib/containerd", 2)),
        (CONTAINERD_STATUS, "/run/docker/containerd/containerd.sock", "", ("/docker", 2)),
    ],
)
def test_storage_directory_and_copy_count(
    tmp_path, monkeypatch, driver_status, address, config, expected
):
    (tmp_path / "config.toml").write_text(config)
    monkeypatch.setattr(engine_storage, "_SYSTEM_CONTAINERD_CONFIG", tmp_path / "config.toml")
    engine_info = {
        "DockerRootDir": "/docker",
        "DriverStatus": driver_status,
        "Containerd": {"Address": address},
    }
    assert engine_storage.find_storage_directory(engine_info) == Path(expected[0])
    assert engine_storage.get_layer_copy_count(engine_info) == expected[1]
