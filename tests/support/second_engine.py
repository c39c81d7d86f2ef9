"""A private Docker engine that acts as a second host, with two fake GPUs.

The engine accepts GPU requests because its PATH has a stub of NVIDIA's hook, which records them.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import docker
import pytest

from housecall_worker.runners.docker.probe import import_image
from housecall_worker.runners.probe_image import build_bash_image
from tests.support.stack import wait_until
from tests.support.tool_images import BASH_PREDICT_SCRIPT

GPU_UUIDS = ["GPU-aaaaaaaa-0000-0000-0000-000000000000", "GPU-bbbbbbbb-1111-1111-1111-111111111111"]

_NVIDIA_HOOK_SCRIPT = f"""#!{sys.executable} -S
import json, os, sys
directory, state = os.path.dirname(__file__), json.load(sys.stdin)
config = json.load(open(state["bundle"] + "/config.json"))
variables = dict(pair.split("=", 1) for pair in config["process"]["env"])
devices = variables["NVIDIA_VISIBLE_DEVICES"]
if os.path.exists(f"{{directory}}/broken-{{devices}}"):
    sys.exit("Failed to initialize NVML")
with open(f"{{directory}}/assignments", "a") as file:
    print(json.dumps([state["id"], devices]), file=file)
for uuid in devices.split(","):
    root = f"/proc/{{state['pid']}}/root{{config['root']['path']}}"
    open(f"{{root}}/dev/nvidia{{{GPU_UUIDS}.index(uuid)}}", "w").close()
"""


def build_wait_for_file_script(path):
    return f"until [ -e {path} ]; do read -rt 0.05 <> <(:); done\n"


class SecondEngine:
    def __init__(self, directory):
        self.bin_directory = directory / "bin"
        self.url = f"unix://{directory}/docker.sock"
        self.environment = {
            "DOCKER_HOST": self.url,
            "PATH": f"{self.bin_directory}:{os.environ['PATH']}",
        }

    def build_image(self, infer_script=BASH_PREDICT_SCRIPT):
        image = build_bash_image(infer_script.encode(), extra_files={})
        return import_image(self.api, image, repository="submission")

    def get_gpu_assignments(self):
        """Return the GPUs that were requested from the hook, by container ID."""
        return dict(map(json.loads, (self.bin_directory / "assignments").read_text().splitlines()))

    def list_volumes(self):
        return [volume["Name"] for volume in self.api.volumes()["Volumes"] or []]


@contextmanager
def start_second_engine():
    if os.getuid() or not shutil.which("dockerd"):
        pytest.skip("A second Docker engine needs root and dockerd")
    # The path of a Unix socket must be short, which pytest's temporary paths are not.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as temporary_path:
        directory = Path(temporary_path)
        engine = SecondEngine(directory)
        engine.bin_directory.mkdir()
        (engine.bin_directory / "assignments").touch()
        nvidia_smi_script = f"#!/bin/sh\nprintf '%s\\n' {' '.join(GPU_UUIDS)}\n"
        stubs = {
            "nvidia-container-runtime-hook": _NVIDIA_HOOK_SCRIPT,
            "nvidia-smi": nvidia_smi_script,
        }
        for program, script in stubs.items():
            (engine.bin_directory / program).write_text(script)
            (engine.bin_directory / program).chmod(0o755)
        path_options = {"data-root": "data", "exec-root": "exec", "pidfile": "pid"}
        command = ["dockerd", f"--host={engine.url}", "--bridge=none"]
        command += [f"--{option}={directory / name}" for option, name in path_options.items()]
        command += [f"--{option}=false" for option in ("iptables", "ip-forward", "ip-masq")]
        environment = os.environ | engine.environment
        with (
            (directory / "log").open("w") as log,
            subprocess.Popen(command, env=environment, stdout=log, stderr=log) as daemon,
        ):
            try:
                run_options = {"env": environment, "capture_output": True}
                wait_until(
                    lambda: not subprocess.run(["docker", "version"], **run_options).returncode
                )
                with docker.APIClient(engine.url, timeout=120) as engine.api:
                    yield engine
            finally:
                daemon.terminate()
