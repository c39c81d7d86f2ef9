"""Images of a few MB with bash and common tools, which every runner can load with no build."""

import functools
import io
import json
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

from housecall_core import oci
from housecall_worker.runners.base import PushedImage
from tests.support.images import build_descriptor, compute_digest

# Scores people in the order of their rows. It needs no program but bash.
BASH_PREDICT_SCRIPT = """
set +x
{ read -r _; echo person_id,score; while IFS=, read -r id _; do echo "$id,0.$((++n))"; done; } \\
  < "$DATA_DIR/person.csv" > /output/predictions.csv
"""
_TOOL_NAMES = (
    "bash cat df find grep head id ls md5sum mkdir rm rmdir sleep split tail touch unshare"
)


def build_layer(entries):
    """Return a tar file. An entry's value is a file's content, or a TarInfo's attributes."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, value in entries.items():
            member = tarfile.TarInfo(name)
            member.mode = 0o755
            if isinstance(value, dict):
                for attribute_name, attribute_value in value.items():
                    setattr(member, attribute_name, attribute_value)
                archive.addfile(member)
            else:
                content = value.encode() if isinstance(value, str) else value
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def describe_directory(mode=0o755):
    return {"type": tarfile.DIRTYPE, "mode": mode}


def describe_symlink(target):
    return {"type": tarfile.SYMTYPE, "linkname": str(target)}


def read_host_programs(*names):
    """Return the named programs as /bin/NAME, and the libraries that they load, by path."""
    programs = {f"/bin/{name}": shutil.which(name) for name in names}
    result = subprocess.run(["ldd", *programs.values()], capture_output=True, text=True, check=True)
    libraries = {path: path for path in re.findall(r"(/\S+) \(0x", result.stdout)}
    sources = programs | libraries
    return {target.lstrip("/"): Path(source).read_bytes() for target, source in sources.items()}


@functools.cache
def build_tool_layer():
    return build_layer(
        read_host_programs(*_TOOL_NAMES.split()) | {"tmp": describe_directory(0o1777)}
    )


class LayeredImage:
    """An image with uncompressed layers."""

    def __init__(self, layers, container_config=None):
        self.layers = layers
        self.config = json.dumps(
            {
                "os": "linux",
                "architecture": "amd64",
                "config": container_config or {},
                "rootfs": {"type": "layers", "diff_ids": list(map(compute_digest, layers))},
            }
        ).encode()
        self.manifest = json.dumps(
            {
                "schemaVersion": 2,
                "mediaType": oci.MANIFEST_MEDIA_TYPE,
                "config": build_descriptor(self.config, oci.CONFIG_MEDIA_TYPE),
                "layers": [build_descriptor(layer, oci.LAYER_MEDIA_TYPE) for layer in layers],
            }
        ).encode()
        self.blobs = {compute_digest(blob): blob for blob in (self.manifest, self.config, *layers)}
        self.digest = compute_digest(self.manifest)
        self.source = PushedImage(self.digest, lambda digest: [self.blobs[digest]])

    def write_docker_archive(self, path):
        """Write the image as `docker save` does."""
        layers = {f"{index}/layer.tar": layer for index, layer in enumerate(self.layers)}
        manifest = json.dumps([{"Config": "config.json", "Layers": list(layers)}])
        path.write_bytes(
            build_layer({"manifest.json": manifest, "config.json": self.config, **layers})
        )
        return path


def build_tool_image(infer_script, *, train_script=None, files=None, **container_config):
    """Build an image whose top layer has the scripts. `files` are entries for `build_layer`."""
    entries = {"app": describe_directory(), "app/infer.sh": infer_script, **(files or {})}
    if train_script is not None:
        entries["app/train.sh"] = train_script
    container_config["Env"] = ["PATH=/bin", *container_config.get("Env", [])]
    return LayeredImage([build_tool_layer(), build_layer(entries)], container_config)
