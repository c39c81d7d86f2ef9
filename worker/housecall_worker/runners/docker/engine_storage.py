"""Finds out where and how the Docker engine stores images and containers' writable layers."""

import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from housecall_core.files import path_exists

_CONTAINERD_DRIVER_STATUS = ["driver-type", "io.containerd.snapshotter.v1"]
_SYSTEM_CONTAINERD_SOCKET = Path("/run/containerd/containerd.sock")
_SYSTEM_CONTAINERD_CONFIG = Path("/etc/containerd/config.toml")
_DEFAULT_CONTAINERD_ROOT = Path("/var/lib/containerd")


def uses_containerd_store(engine_info: Mapping[str, Any]) -> bool:
    """Return whether the engine keeps images in containerd, which is the default from Docker 29."""
    return _CONTAINERD_DRIVER_STATUS in (engine_info.get("DriverStatus") or [])


def get_layer_copy_count(engine_info: Mapping[str, Any]) -> int:
    """Return how many copies of a layer the engine keeps. containerd keeps the tar file too."""
    return 2 if uses_containerd_store(engine_info) else 1


def find_storage_directory(engine_info: Mapping[str, Any]) -> Path:
    """Return the directory under which the engine stores layers."""
    if uses_containerd_store(engine_info) and _uses_system_containerd(engine_info):
        with suppress(FileNotFoundError, PermissionError):
            if root := tomllib.loads(_SYSTEM_CONTAINERD_CONFIG.read_text()).get("root"):
                return Path(root)
        return _DEFAULT_CONTAINERD_ROOT
    # If the engine starts its own containerd, that containerd's root is in this directory too.
    return Path(engine_info["DockerRootDir"])


def _uses_system_containerd(engine_info: Mapping[str, Any]) -> bool:
    if address := (engine_info.get("Containerd") or {}).get("Address"):
        return Path(address).resolve() == _SYSTEM_CONTAINERD_SOCKET.resolve()
    # Before Docker 27, the engine reports no address. It uses the system's containerd if that runs.
    try:
        return path_exists(_SYSTEM_CONTAINERD_SOCKET)
    except PermissionError:
        return True
