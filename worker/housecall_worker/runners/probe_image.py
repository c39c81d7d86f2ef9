"""Builds the files of the probe's image from the host's own programs.

A hospital's host may be unable to reach an image registry, so the image has no base image.
"""

import _ctypes
import encodings
import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from housecall_worker.errors import PlatformError

# The directories in which engines mount NVIDIA's libraries, besides the C library's directory.
_DRIVER_DIRECTORIES = ("/usr/lib64", "/usr/lib/wsl/lib")
# NVIDIA's libraries need these parts of glibc, which bash does not load.
_DRIVER_DEPENDENCIES = ("libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1")
_PYTHON_MODULE_DIRECTORY = "/python"
_ENCODING_MODULES = ("__init__", "aliases", "utf_8")  # Python cannot start without these.

# Prints the major number of each GPU device, and the result of starting the CUDA driver. The image
# has almost none of the standard library, so the script uses the extension module behind `ctypes`.
_CUDA_SCRIPT = """
import _ctypes, os, sys

class Integer(_ctypes._SimpleCData):
    _type_ = "i"

for path in sys.argv[1:]:
    print("gpu_major_numbers", os.major(os.stat(path).st_rdev), sep="\\t")
try:
    driver, device_count = _ctypes.dlopen("libcuda.so.1"), Integer()
    for name, argument in ("cuInit", 0), ("cuDeviceGetCount", _ctypes.byref(device_count)):
        if code := _ctypes.call_function(_ctypes.dlsym(driver, name), (argument,)):
            raise OSError(f"{name} returned error {code}")
    print("cuda_device_count", device_count.value, sep="\\t")
except OSError as error:
    print("cuda_error", error, sep="\\t")
"""


@dataclass(frozen=True)
class SingleLayerImage:
    layer: bytes  # An uncompressed tar archive.
    environment: Mapping[str, str]


def build_probe_image(*, with_cuda_check: bool) -> SingleLayerImage:
    script = Path(__file__).with_name("probe.sh").read_bytes()
    return build_bash_image(script, extra_files=_read_cuda_check_files() if with_cuda_check else {})


def build_bash_image(script: bytes, *, extra_files: Mapping[str, bytes]) -> SingleLayerImage:
    """Return an image with the host's bash, `script` as infer.sh, and `extra_files` by path."""
    if not ((bash := shutil.which("bash")) and shutil.which("ldd")):
        raise PlatformError("Building the probe needs `bash` and `ldd`, but one is not on PATH.")
    files = {
        **_read_libraries(bash),
        **extra_files,
        "/bin/bash": Path(bash).read_bytes(),
        "/app/infer.sh": script,
    }
    directories = sorted({str(Path(path).parent) for path in files if ".so" in path})
    # An engine may mount the driver under /usr/lib where the host's own libraries are under /lib.
    usr_directories = [f"/usr{path}" for path in directories if path.startswith("/lib")]
    library_path = ":".join([*directories, *usr_directories, *_DRIVER_DIRECTORIES])
    return SingleLayerImage(
        _build_tar_archive(files), {"PATH": "/bin", "LD_LIBRARY_PATH": library_path}
    )


def _read_cuda_check_files() -> dict[str, bytes]:
    """Return the host's Python interpreter and _CUDA_SCRIPT, by path in the image."""
    interpreter = Path(sys.executable).resolve()
    files = _read_libraries(interpreter)
    libc_directory = next(Path(path).parent for path in files if path.endswith("/libc.so.6"))
    sources = {str(libc_directory / name): libc_directory / name for name in _DRIVER_DEPENDENCIES}
    sources["/bin/python"] = interpreter
    for name in _ENCODING_MODULES:
        source = Path(encodings.__file__).with_name(f"{name}.py")
        sources[f"{_PYTHON_MODULE_DIRECTORY}/encodings/{source.name}"] = source
    if extension_path := getattr(_ctypes, "__file__", None):  # Some builds link it statically.
        files |= _read_libraries(extension_path)
        sources[f"{_PYTHON_MODULE_DIRECTORY}/_ctypes.so"] = Path(extension_path)
    files |= {target: source.read_bytes() for target, source in sources.items()}
    return files | {f"{_PYTHON_MODULE_DIRECTORY}/check_cuda.py": _CUDA_SCRIPT.encode()}


def _read_libraries(program: str | Path) -> dict[str, bytes]:
    """Return the shared libraries that `program` loads, by path."""
    result = subprocess.run(["ldd", program], capture_output=True, text=True, check=False)
    paths = re.findall(r"(/\S+) \(0x", result.stdout)
    return {os.path.normpath(path): Path(path).read_bytes() for path in paths}


def _build_tar_archive(files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    paths = {path for file in map(Path, files) for path in (file, *file.parents[:-1])}
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for path in sorted(paths):
            member, content = tarfile.TarInfo(str(path.relative_to("/"))), files.get(str(path), b"")
            member.type = tarfile.REGTYPE if str(path) in files else tarfile.DIRTYPE
            member.mode, member.size = 0o755, len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
