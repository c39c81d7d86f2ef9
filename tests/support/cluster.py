"""The Slurm cluster of `.ci/cluster`, and a harness that runs scripts on any sandboxed runner."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from housecall_worker.runners.apptainer.runner import ApptainerRunner
from housecall_worker.runners.factory import create_runner
from housecall_worker.runners.slurm import commands
from housecall_worker.runners.slurm.runner import SlurmRunner
from housecall_worker.settings import SiteSettings
from tests.support.paths import ROOT
from tests.support.sandbox_harness import PipelineHarness
from tests.support.tool_images import BASH_PREDICT_SCRIPT, build_tool_image

# Tests that use the cluster run serially, because some of them kill its daemons.
CLUSTER_GROUP = pytest.mark.xdist_group("cluster")
# Small enough that several jobs fit on one node of the cluster.
SMALL_LIMITS = {"cpus": 1, "memory_mb": 256}


def require_cluster():
    """Skip the test unless the cluster runs, and return the cluster's directory."""
    if not (os.environ.get("TEST_CLUSTER_DIR") and shutil.which("apptainer")):
        pytest.skip("Apptainer and Slurm tests: `.ci/cluster start` has not been run")
    return Path(os.environ["TEST_CLUSTER_DIR"])


def control_cluster(action, daemon_name):
    """Run `kill` or `revive` on slurmctld or a node."""
    environment = os.environ | {"CLUSTER_DIR": str(require_cluster())}
    subprocess.run([ROOT / ".ci/cluster", action, daemon_name], env=environment, check=True)


def list_jobs(owner_id=""):
    return [job for job in commands.list_own_jobs() if job.name.startswith(f"housecall-{owner_id}")]


def list_processes_using(directory):
    """Return the IDs of the processes whose mount namespace has a path under `directory`."""
    process_ids = []
    for path in Path("/proc").glob("[0-9]*/mountinfo"):
        try:
            if os.fsencode(directory) in path.read_bytes():
                process_ids.append(int(path.parent.name))
        except OSError:  # The process has exited.
            continue
    return process_ids


class RunnerHarness(PipelineHarness):
    """Runs images from `build_tool_image` on the runner that `settings` selects."""

    default_limits = SMALL_LIMITS
    predict_script = BASH_PREDICT_SCRIPT

    def __init__(self, version, directory, layer_cache_directory, **settings):
        super().__init__(version, directory)
        self.settings = SiteSettings(**settings)
        self.images = []
        options = {"layer_cache_directory": layer_cache_directory}
        if self.settings.runner == "apptainer":
            self.runner = ApptainerRunner(self.settings, marker_directory=directory, **options)
        elif self.settings.runner == "slurm":
            self.runner = SlurmRunner(
                self.settings, owner_id=self.owner_id, node_marker_directory=directory, **options
            )
        else:
            self.runner = create_runner(self.settings, owner_id=self.owner_id, **options)

    def build_image(self, *arguments, **options):
        self.images.append(build_tool_image(*arguments, **options))
        return self.images[-1].source

    def list_container_ids(self):
        jobs = list_jobs(self.owner_id) if self.settings.runner == "slurm" else []
        return [*jobs, *list_processes_using(self.directory / "run")]
