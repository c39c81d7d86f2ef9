import pytest

from housecall_core.errors import InputError
from housecall_worker.runners.slurm import commands
from housecall_worker.runners.slurm.runner import SlurmRunner
from housecall_worker.settings import SiteSettings

SINFO_OUTPUT = """\
cpu1 64 (null)
gpu1 32 gpu:4(S:0-1)
gpu2 48+ gpu:a100:2(S:0),gpu:1g.5gb:7,mps:100
"""


@pytest.mark.parametrize(("gpu_type", "expected_counts"), [(None, [0, 4, 9]), ("a100", [0, 0, 2])])
def test_gpus_are_counted_by_type(tmp_path, monkeypatch, gpu_type, expected_counts):
    (tmp_path / "sinfo").write_text(f"#!/bin/sh\necho '{SINFO_OUTPUT.strip()}'")
    (tmp_path / "sinfo").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    nodes = commands.list_nodes("any", gpu_type=gpu_type)
    assert [node.gpu_count for node in nodes] == expected_counts
    assert [node.cpu_count for node in nodes] == [64, 32, 48]


@pytest.fixture
def create_stub_runner(tmp_path, monkeypatch):
    """Return a function that creates a runner whose `sinfo` is the shell script `sinfo_script`."""

    def create(sinfo_script, **settings):
        scripts = dict.fromkeys(("scancel", "setpriv", "squeue", "srun"), "exit 1") | {
            "scontrol": "echo PartitionName=hidden Default=YES ExclusiveUser=YES",
            "sinfo": sinfo_script,
        }
        for name, script in scripts.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}")
            (tmp_path / name).chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        return SlurmRunner(
            SiteSettings(runner="slurm", **settings), owner_id="1", layer_cache_directory=tmp_path
        )

    return create


def test_a_private_node_list_is_not_reported_as_an_outage(create_stub_runner):
    with pytest.raises(InputError, match="Remove `nodes` from PrivateData"):
        create_stub_runner("echo 'slurm_load_node: Access/permission denied' >&2; exit 1")


def test_an_unknown_dry_partition_fails_the_policy(create_stub_runner):
    runner = create_stub_runner(
        'case "$*" in *=hidden*) echo "n1 4 (null)" ;; esac',
        takes="hidden",
        slurm={"dry_partition": "misspelled"},
    )
    check = runner.check_real_data_policy()[-1]
    assert not check.passed
    assert "slurm.dry_partition is misspelled" in check.detail
