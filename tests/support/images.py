"""Small submission images for tests: real ones on an engine, and fake ones in memory."""

import gzip
import hashlib
import io
import json
import secrets
import subprocess
import tarfile
from dataclasses import dataclass

from housecall_core import oci

BASE_IMAGE = "python:3.14-slim"

# Scores each person by year of birth, using only the shell and awk.
PREDICT_SCRIPT = """
awk -F, '
  NR == 1 { for (i = 1; i <= NF; i++) if ($i == "year_of_birth") c = i; print "person_id,score" }
  NR > 1 { print $1 "," (2030 - $c) / 200 }
' "$DATA_DIR/person.csv" > "$OUTPUT_DIR/predictions.csv"
"""


class ImageFactory:
    """Builds images on the engine, and removes them afterwards."""

    def __init__(self, engine, directory):
        self._engine = engine
        self._directory = directory
        self._tags = []

    def write_build_context(
        self,
        infer_script=PREDICT_SCRIPT,
        *,
        train_script=None,
        dockerfile="WORKDIR /app",
        files=None,
    ):
        context_directory = self._directory / secrets.token_hex(6)
        contents = {"infer.sh": infer_script, "train.sh": train_script, **(files or {})}
        for name, text in contents.items():
            if text is not None:
                (context_directory / "app" / name).parent.mkdir(parents=True, exist_ok=True)
                (context_directory / "app" / name).write_text(text)
        (context_directory / "Dockerfile").write_text(
            f"FROM {BASE_IMAGE}\nCOPY app /app\n{dockerfile}\n"
        )
        return context_directory

    def build_image(self, *arguments, **options):
        """Build an image from the arguments of `write_build_context`, and return its tag."""
        context_directory = self.write_build_context(*arguments, **options)
        tag = f"housecall-test:{context_directory.name}"
        command = ["docker", "build", "--quiet", "--network=none", "--tag", tag, context_directory]
        subprocess.run(command, check=True, capture_output=True)
        self._tags.append(tag)
        return tag

    def remove_images(self):
        for tag in self._tags:
            self._engine.images.remove(tag, force=True)


def compute_digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def build_tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def build_descriptor(content, media_type):
    return {"mediaType": media_type, "digest": compute_digest(content), "size": len(content)}


@dataclass
class FakeImage:
    layer: bytes
    config: bytes
    manifest: bytes

    @property
    def digest(self):
        return compute_digest(self.manifest)

    def fetch_blob(self, digest):
        return [{compute_digest(blob): blob for blob in vars(self).values()}[digest]]


def build_fake_image(
    *,
    architecture="amd64",
    uncompressed_layer=None,
    layer=None,
    diff_id=None,
    container_config=None,
):
    uncompressed_layer = uncompressed_layer or build_tar(
        {"app/infer.sh": secrets.token_hex().encode()}
    )
    layer = layer or gzip.compress(uncompressed_layer)
    config = {
        "os": "linux",
        "architecture": architecture,
        "config": container_config or {},
        "rootfs": {"type": "layers", "diff_ids": [diff_id or compute_digest(uncompressed_layer)]},
    }
    config = json.dumps(config).encode()
    manifest = {
        "schemaVersion": 2,
        "mediaType": oci.MANIFEST_MEDIA_TYPE,
        "config": build_descriptor(config, oci.CONFIG_MEDIA_TYPE),
        "layers": [build_descriptor(layer, f"{oci.LAYER_MEDIA_TYPE}+gzip")],
    }
    return FakeImage(layer, config, json.dumps(manifest).encode())
