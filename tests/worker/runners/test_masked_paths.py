"""The paths that the sandbox masks, on a mock /sys."""

import pytest

from housecall_worker.runners.masked_paths import list_masked_paths

DISK_DIRECTORIES = {
    "sda": "LNXSYSTM:00/LNXSYBUS:00/VMBUS:00/f8b3/host0/0:0:0:0/block",
    "nvme0n1": "pci0000:00/0000:00:04.0/nvme/nvme0",
    "loop0": "virtual/block",
}


@pytest.fixture
def sysfs_root(tmp_path):
    (tmp_path / "block").mkdir()
    for name, directory in DISK_DIRECTORIES.items():
        (tmp_path / "devices" / directory / name).mkdir(parents=True)
        (tmp_path / "block" / name).symlink_to(f"../devices/{directory}/{name}")
    (tmp_path / "devices/system/node/node0").mkdir(parents=True)
    return tmp_path


def is_masked(path, sysfs_root, *, with_gpu):
    masked_paths = list_masked_paths(with_gpu=with_gpu, sysfs_root=sysfs_root)
    return any(f"{path}/".startswith(f"{masked_path}/") for masked_path in masked_paths)


@pytest.mark.parametrize("with_gpu", [False, True])
def test_counters_are_masked_on_every_bus_and_java_can_read_its_cgroups(sysfs_root, with_gpu):
    counter_paths = [f"{directory}/{name}/stat" for name, directory in DISK_DIRECTORIES.items()]
    counter_paths += [f"system/node/node0/{name}" for name in ("meminfo", "numastat", "vmstat")]
    for path in counter_paths:
        assert is_masked(f"/sys/devices/{path}", sysfs_root, with_gpu=with_gpu), path
    assert not is_masked("/proc/cgroups", sysfs_root, with_gpu=with_gpu)


@pytest.mark.parametrize("path", ["system/node/node0/cpumap", "pci0000:00/0000:00:05.0/numa_node"])
def test_only_a_gpu_run_sees_the_topology(sysfs_root, path):
    assert is_masked(f"/sys/devices/{path}", sysfs_root, with_gpu=False)
    assert not is_masked(f"/sys/devices/{path}", sysfs_root, with_gpu=True)
