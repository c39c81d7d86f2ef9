"""Builds and reads images on this machine, through the `docker` command."""

import hashlib
import json
import os
import subprocess
import tarfile
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from housecall_core import oci
from housecall_core.errors import InputError
from housecall_core.units import BYTES_PER_MB

BuildArgumentsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--build-arg",
        metavar="NAME=VALUE",
        help="A build argument for the Dockerfile. Can be repeated.",
    ),
]


def run_docker(*arguments: str | Path) -> str:
    """Run the `docker` command, and return its output. Raise InputError if the command fails."""
    try:
        result = subprocess.run(
            ["docker", *arguments], capture_output=True, encoding="utf-8", check=False
        )
    except FileNotFoundError:
        raise InputError("The `docker` command is required, but is not installed.") from None
    if result.returncode:
        raise InputError(f"`docker {arguments[0]}` failed: {result.stderr.strip()}")
    return result.stdout.strip()


def is_docker_available() -> bool:
    """Return whether the `docker` command is installed and can reach an engine."""
    try:
        return bool(run_docker("version", "--format", "{{.Server.Version}}"))
    except InputError:
        return False


def build_image(
    context_directory: Path,
    *,
    tag: str,
    platform: str | None,
    network: str | None,
    log_sink: Callable[[str], None],
    build_arguments: Sequence[str] = (),
) -> None:
    """Run `docker build`, and pass each line of its output to `log_sink`."""
    if not (context_directory / "Dockerfile").is_file():
        raise InputError(
            f"{context_directory} has no Dockerfile. `housecall init` creates a directory with one."
        )
    if (
        network is None
        and "bridge" not in run_docker("network", "ls", "--format={{.Name}}").split()
    ):
        # This engine has no default bridge network for the build to use.
        network = "host"
    options = {"tag": tag, "platform": platform, "network": network}
    flags = [f"--{name}={value}" for name, value in options.items() if value]
    flags += [f"--build-arg={argument}" for argument in build_arguments]
    with subprocess.Popen(
        ["docker", "build", "--force-rm", *flags, context_directory.absolute()],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as process:
        for line in process.stdout or []:
            log_sink(line)
    if process.returncode:
        raise InputError("The image build failed. See Docker's output for the cause.")


def inspect_local_image(image: str, *flags: str) -> dict[str, Any]:
    """Return the output of `docker image inspect` for `image`."""
    images: list[dict[str, Any]] = json.loads(run_docker("image", "inspect", *flags, "--", image))
    return images[0]


def has_image(image: str) -> bool:
    """Return whether the engine has `image`. Raise InputError if the engine cannot be queried."""
    try:
        inspect_local_image(image)
    except InputError as error:
        if "no such image" in str(error).lower():
            return False
        raise
    return True


def build_or_inspect_image(
    target: str,
    *,
    platform: str | None,
    network: str | None,
    log_sink: Callable[[str], None],
    build_arguments: Sequence[str],
) -> dict[str, Any]:
    """Inspect the local image named `target`, or build one first if `target` is a directory."""
    if not Path(target).is_dir():
        if build_arguments:
            raise InputError(f"--build-arg needs a directory to build, but {target} is not one.")
        try:
            return inspect_local_image(target)
        except InputError as error:
            raise InputError(
                f"{target} is neither a directory nor a local image. {error}"
            ) from None
    # A repeated build gets the same tag. The earlier builds thus become untagged, and
    # `docker image prune` can remove them. The tag depends on `build_arguments`, so that concurrent
    # builds of one directory with different arguments cannot return each other's image.
    build_key = "\0".join([str(Path(target).resolve()), *build_arguments])
    tag = f"housecall-build:{hashlib.sha256(os.fsencode(build_key)).hexdigest()[:12]}"
    build_image(
        Path(target),
        tag=tag,
        platform=platform,
        network=network,
        log_sink=log_sink,
        build_arguments=build_arguments,
    )
    return inspect_local_image(tag)


class ImageArchive:
    """The output of `docker save`. `layers` lists each layer's diff ID and member name."""

    def __init__(self, archive: tarfile.TarFile) -> None:
        self._archive = archive
        manifest = json.loads(b"".join(self.read_member("manifest.json")))[0]
        self.config = b"".join(self.read_member(manifest["Config"]))
        diff_ids = oci.parse_oci_document(oci.ImageConfig, self.config).rootfs.diff_ids
        self.layers: list[tuple[str, str]] = list(zip(diff_ids, manifest["Layers"], strict=True))

    def read_member(self, member_name: str) -> Iterator[bytes]:
        file = self._archive.extractfile(member_name)
        while file and (chunk := file.read(BYTES_PER_MB)):
            yield chunk

    def get_member_size(self, member_name: str) -> int:
        # The size in the tar header cannot be used: it is 0 if the member is a link to an identical
        # layer.
        file = self._archive.extractfile(member_name)
        return file.seek(0, os.SEEK_END) if file else 0


@contextmanager
def open_image_archive(image_id: str, *flags: str) -> Iterator[ImageArchive]:
    """Save a local image to a temporary file, and yield it as an archive."""
    with tempfile.TemporaryDirectory(prefix="housecall-") as temporary_directory:
        path = Path(temporary_directory) / "image.tar"
        run_docker("save", *flags, "--output", path, image_id)
        with tarfile.open(path, "r:") as archive:
            yield ImageArchive(archive)


def compute_descriptor(chunks: Iterable[bytes], media_type: str) -> oci.ContentDescriptor:
    hasher, size = hashlib.sha256(), 0
    for chunk in chunks:
        hasher.update(chunk)
        size += len(chunk)
    return oci.ContentDescriptor(
        mediaType=media_type, digest=f"sha256:{hasher.hexdigest()}", size=size
    )


def build_image_manifest(config: bytes, layers: list[oci.ContentDescriptor]) -> bytes:
    """Return the serialized OCI manifest of an image."""
    manifest = oci.ImageManifest(
        config=compute_descriptor([config], oci.CONFIG_MEDIA_TYPE), layers=layers
    )
    fields = manifest.model_dump(by_alias=True, exclude_none=True)
    return json.dumps({"schemaVersion": 2, "mediaType": oci.MANIFEST_MEDIA_TYPE, **fields}).encode()
