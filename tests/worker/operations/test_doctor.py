"""The probe on a real engine, whose sandbox is weakened in one way at a time."""

import json
import os
import subprocess
import sys

import docker
import pytest

from housecall_worker.egress.audit_log import AuditLog
from housecall_worker.operations.doctor import run_site_checks
from housecall_worker.releases.finalize import copy_split_to_version
from housecall_worker.runners.base import BIND_MOUNT_CHECK_DESCRIPTION
from housecall_worker.settings import SiteSettings
from housecall_worker.store.site_store import SiteStore
from tests.support.images import BASE_IMAGE
from tests.support.paths import ROOT
from tests.support.stack import HOUSECALL_COMMAND, CliUser


class WeakeningClient(docker.APIClient):
    """Weakens each container that it creates, but reports the limits that were requested."""

    def __init__(self, weaken):
        super().__init__(**docker.utils.kwargs_from_env())
        self.weaken = weaken

    def create_container_from_config(self, config, *arguments):
        config = json.loads(json.dumps(config))
        if host_config := config["HostConfig"]:
            self.requested_limits = {
                key: host_config[key] for key in ("Memory", "MemorySwap", "NanoCpus", "PidsLimit")
            }
            self.weaken(config, host_config)
        return super().create_container_from_config(config, *arguments)

    def inspect_container(self, container):
        container_info = super().inspect_container(container)
        container_info["HostConfig"] |= getattr(self, "requested_limits", {})
        return container_info


def change_host_config(**changes):
    return lambda _config, host_config: host_config.update(changes)


def change_mount(target, **changes):
    """Return a weakening that applies `changes` to the mount at `target`, or else removes it."""

    def weaken(_config, host_config):
        mounts = host_config["Mounts"]
        [template] = [mount for mount in mounts if mount["Target"] == target] or mounts[:1]
        host_config["Mounts"] = [mount for mount in mounts if mount["Target"] != target]
        if changes:
            host_config["Mounts"].append(template | {"Target": target} | changes)

    return weaken


def raise_ulimit(name):
    def weaken(_config, host_config):
        next(limit for limit in host_config["Ulimits"] if limit["Name"] == name)["Hard"] = 2**30

    return weaken


def mount_wrong_directory(_config, host_config):
    data, model = host_config["Mounts"][:2]
    data["Source"] = model["Source"]


def use_host_network(config, host_config):
    config["NetworkDisabled"], host_config["NetworkMode"] = False, "host"


WEAKENINGS = {
    BIND_MOUNT_CHECK_DESCRIPTION: mount_wrong_directory,
    "The data is read-only": change_mount("/data", ReadOnly=False),
    "Nothing else of the host is mounted": change_mount("/labels", ReadOnly=True),
    "The engine keeps no log of a run": change_host_config(LogConfig={"Type": "json-file"}),
    "There is no network": use_host_network,
    "localhost resolves": change_mount("/etc/hosts"),
    "The host's processes are hidden": change_host_config(PidMode="host"),
    "The host's counters are hidden": change_host_config(MaskedPaths=[]),
    "A CPU run sees no GPU": change_mount("/dev/nvidia0", ReadOnly=True),
    "The user is not root": lambda config, _host: config.update(User="0"),
    "The container has no capabilities": change_host_config(CapDrop=[]),
    "The container cannot gain privileges": change_host_config(SecurityOpt=[]),
    "Memory is limited": change_host_config(Memory=2**25),
    "There is no swap": change_host_config(MemorySwap=2**28),
    "CPUs are limited": change_host_config(NanoCpus=0),
    "Processes are limited": change_host_config(PidsLimit=None),
    "A file's size is limited": raise_ulimit("fsize"),
    "There are no core dumps": raise_ulimit("core"),
    "Shared memory is 2 GB": change_host_config(ShmSize=2**26),
}
REMOVAL_CHECK_DESCRIPTION = "A container that does not exit is removed"


def get_failed_checks(sandbox, api):
    """Return the detail of each failed sandbox check, by description."""
    with api:
        checks = sandbox.create_runner(api).host_inspector.check_sandbox(sandbox.directory)
    return {check.description: check.detail for check in checks if not check.passed}


def test_every_check_passes_and_has_a_test_that_fails_it(sandbox):
    checks = sandbox.runner.host_inspector.check_sandbox(sandbox.directory / "work")
    assert {check.description: check.passed for check in checks} == dict.fromkeys(
        [*WEAKENINGS, REMOVAL_CHECK_DESCRIPTION], True
    )
    assert sandbox.list_container_ids() == []
    assert list((sandbox.directory / "work").iterdir()) == []


@pytest.mark.parametrize("description", WEAKENINGS)
def test_weakened_sandbox_fails_only_the_corresponding_check(sandbox, description):
    failed_checks = get_failed_checks(sandbox, WeakeningClient(WEAKENINGS[description]))
    if description == "Memory is limited":
        # The lower memory limit leaves the rest of MemorySwap available as swap.
        failed_checks.pop("There is no swap", None)
    assert list(failed_checks) == [description]


def test_container_that_the_engine_does_not_remove_is_detected(sandbox):
    class LeakingClient(docker.APIClient):
        def remove_container(self, container, **options):
            if container.startswith("housecall-"):
                return self.kill(container)
            return super().remove_container(container, **options)

    try:
        assert list(
            get_failed_checks(sandbox, LeakingClient(**docker.utils.kwargs_from_env()))
        ) == [REMOVAL_CHECK_DESCRIPTION]
    finally:
        sandbox.runner.resource_cleaner.remove_orphaned_resources(sandbox.owner_id)


def test_a_limit_that_the_engine_drops_is_named(sandbox):
    api = WeakeningClient(change_host_config(PidsLimit=None))
    api.inspect_container = sandbox.engine.api.inspect_container
    [detail] = get_failed_checks(sandbox, api).values()
    assert "dropped these limits: PidsLimit" in detail


def test_each_check_of_the_site_can_fail(sandbox, small_split):
    store = SiteStore(sandbox.directory / "store")
    version_directory = store.get_versions_directory("c") / "v1"
    copy_split_to_version(
        small_split, version_directory, synthetic=False, for_dry_runs=False, log_progress=str
    )
    AuditLog(store).append_record("sent", {})
    (store.root / "audit.jsonl").write_text("")
    store.root.chmod(0o755)
    settings = SiteSettings(min_free_disk_mb=2**40)
    checks = run_site_checks(settings, store, sandbox.runner)["site"]
    assert [check.passed for check in checks] == [False] * 4


def test_command_prints_each_check_and_fails_if_one_fails(engine, tmp_path):
    stdout = CliUser(tmp_path, min_free_disk_mb=2**40)("doctor", expected_exit_code=1).stdout
    assert "  ok    There is no network: interfaces: lo" in stdout
    assert "  FAIL  There is enough disk space for a run: the disk of" in stdout


def run_doctor_in_container(*options):
    """Run this checkout's `housecall doctor --json` in a container, with its store in /store."""
    socket_path = os.environ.get("DOCKER_HOST", "unix:///var/run/docker.sock").removeprefix(
        "unix://"
    )
    checkout_paths = {sys.prefix, sys.base_prefix, str(ROOT)}
    command = [
        "docker",
        "run",
        "--rm",
        "--network=none",
        f"--volume={socket_path}:/run/docker.sock",
    ]
    command += [*(f"--volume={path}:{path}:ro" for path in checkout_paths), *options]
    command += ["--env=HOUSECALL_SITE_STORE=/store/site", BASE_IMAGE, *HOUSECALL_COMMAND]
    result = subprocess.run([*command, "doctor", "--json"], capture_output=True, timeout=300)
    assert result.stdout, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("mount_type", ["bind", "volume"])
def test_a_worker_in_a_container_finds_its_store_on_the_host(engine, tmp_path, mount_type):
    option = f"--volume={tmp_path}:/store" if mount_type == "bind" else "--volume=/store"
    assert [
        check for check in run_doctor_in_container(option)["checks"] if not check["holds"]
    ] == []


def test_containerized_worker_reports_a_store_that_is_not_on_the_host(engine):
    [failed_check] = [check for check in run_doctor_in_container()["checks"] if not check["holds"]]
    assert failed_check["promise"] == BIND_MOUNT_CHECK_DESCRIPTION
    assert "on a volume or a bind mount" in failed_check["found"]
