"""Builds a base image for the demo's models from the CPU build of PyTorch on this machine.

On Linux, pip would install a PyTorch wheel that includes CUDA. Copying the installed CPU build into
the image instead saves several GB.
"""

import hashlib
import json
import os
import re
import shutil
import sys
from contextlib import suppress
from importlib.metadata import Distribution
from pathlib import Path
from tempfile import TemporaryDirectory

from housecall_cli import docker_cli
from housecall_cli.output.console import print_stderr
from housecall_core.errors import InputError
from housecall_models.catalog import MODELS_PACKAGE_DIRECTORY

_PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
_DOCKERFILE_TEMPLATE = f"""FROM python:{_PYTHON_VERSION}-slim
COPY requirements.txt /app/requirements.txt
RUN pip install --no-cache-dir -r /app/requirements.txt
COPY installed /usr/local/lib/python{_PYTHON_VERSION}/site-packages
RUN pip install --no-cache-dir torch=={{version}}
"""
# PyTorch's headers and tests are needed only by C++ developers.
_IGNORE_PATTERNS = shutil.ignore_patterns("include", "test")
# Matches the lines that announce a build step or a download of at least 10 MB.
_PROGRESS_LINE_PATTERN = re.compile(r"^Step \d|^#\d+ \[\d|Downloading .*\(\d\d+\.\d MB")


def can_copy_into_image(torch: Distribution) -> bool:
    """Return whether `torch` is a CPU build for Linux."""
    return torch.version.endswith("+cpu") and sys.platform == "linux"


def ensure_base_image(torch_distribution: Distribution, scratch_directory: Path) -> str:
    """Build the base image unless the engine has it, and return its tag."""
    version = torch_distribution.version.partition("+")[0]
    requirements_path = MODELS_PACKAGE_DIRECTORY / "recipes" / "plain" / "requirements.txt"
    text_by_file_name = {
        "Dockerfile": _DOCKERFILE_TEMPLATE.format(version=version),
        "requirements.txt": requirements_path.read_text(),
    }
    content_hash = hashlib.sha256(json.dumps(text_by_file_name).encode()).hexdigest()
    tag = f"housecall-demo-base:{content_hash[:12]}"
    with suppress(InputError):
        docker_cli.inspect_local_image(tag)
        return tag
    print_stderr("Building the models' base image, once. It takes about a minute.")
    with TemporaryDirectory(dir=scratch_directory) as temporary_directory:
        context_directory = Path(temporary_directory)
        for file_name, text in text_by_file_name.items():
            (context_directory / file_name).write_text(text)
        (context_directory / "installed").mkdir()
        _copy_installed_package(torch_distribution, context_directory / "installed")
        _build_base_image(context_directory, tag)
    return tag


def _copy_installed_package(package: Distribution, target_directory: Path) -> None:
    for top_level_name in {file.parts[0] for file in package.files or []} - {".."}:
        source_directory = str(package.locate_file(top_level_name))
        shutil.copytree(
            source_directory, target_directory / top_level_name, ignore=_IGNORE_PATTERNS
        )
    # In the image, root owns these files, and the sandbox's user must be able to read them.
    for path in target_directory.rglob("*"):
        path.chmod(0o755)


def _build_base_image(context_directory: Path, tag: str) -> None:
    log_lines: list[str] = []

    def record_log_line(line: str) -> None:
        log_lines.append(line)
        if _PROGRESS_LINE_PATTERN.search(line):
            print_stderr(f"  {line.strip()[:96]}")

    network = os.environ.get("HOUSECALL_BUILD_NETWORK")
    try:
        docker_cli.build_image(
            context_directory, tag=tag, platform=None, network=network, log_sink=record_log_line
        )
    except InputError as error:
        log_tail = "".join(log_lines[-30:])
        raise InputError(
            f"{log_tail}{error} To run without Docker, add --runner process."
        ) from None
