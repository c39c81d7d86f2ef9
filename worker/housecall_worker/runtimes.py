"""Records the runtime of a bundled model: the code and libraries that trained it.

A stored model is usually a pickle, and a pickle loads reliably only in the runtime that wrote it.
The record is stored in the run's results directory. No container mounts that directory, so a model
cannot alter the record.
"""

import hashlib
import importlib.metadata
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from housecall_core.files import is_regular_file
from housecall_core.identifiers import Digest

_PINNED_NAME = re.compile(r"([A-Za-z0-9][\w.-]*)(?:\[[^\]]*\])?==")


class ImageRuntime(BaseModel):
    runner: Literal["docker"] = "docker"
    image_id: Digest


class ProcessRuntime(BaseModel):
    runner: Literal["process"] = "process"
    code_digest: Digest
    python_version: str  # As major.minor.
    library_versions: dict[str, str | None]  # By distribution name. None if not installed.


type Runtime = ImageRuntime | ProcessRuntime

_ADAPTER: TypeAdapter[Runtime] = TypeAdapter(
    Annotated[ImageRuntime | ProcessRuntime, Field(discriminator="runner")]
)


def parse_runtime(content: bytes) -> Runtime | None:
    """Parse a record from JSON, and return None if it is invalid."""
    try:
        return _ADAPTER.validate_json(content)
    except ValidationError:
        return None


def hash_code(code_directory: Path) -> str:
    """Return a digest of the relative path and content of each file, ignoring bytecode caches."""
    files = {
        path.relative_to(code_directory).as_posix(): path
        for path in code_directory.rglob("*")
        if is_regular_file(path) and path.parent.name != "__pycache__"
    }
    digest = hashlib.sha256()
    for name in sorted(files):
        digest.update(name.encode() + b"\0" + hashlib.sha256(files[name].read_bytes()).digest())
    return f"sha256:{digest.hexdigest()}"


def get_python_version() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def find_pinned_libraries(code_directory: Path) -> list[str]:
    """Return the distributions that the requirements files and the Dockerfile pin with `==`."""
    paths = [*code_directory.glob("*.txt"), *code_directory.glob("Dockerfile")]
    names = {name for path in paths for name in _PINNED_NAME.findall(path.read_text())}
    # On a platform with no xgboost-cpu wheel, the same library is installed under the name xgboost.
    # The result therefore includes both names.
    return sorted(names | {name.removesuffix("-cpu") for name in names})


def get_installed_versions(names: Iterable[str]) -> dict[str, str | None]:
    """Map each distribution in `names` to its version, or to None if it is not installed."""
    versions: dict[str, str | None] = {}
    for name in names:
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            versions[name] = None
    return versions
