"""Images of a few MB, made from the host's bash, that need no base image and no build."""

from housecall_core import oci
from tests.support.images import build_fake_image, compute_digest
from tests.support.tool_images import build_layer, describe_directory, read_host_programs

CONTAINER_STARTED_MESSAGE = "The container has started."

# The script scores by year of birth. Everything but `sleep` is built into the shell.
_INFER_SCRIPT_TEMPLATE = """
echo '{started}'
mapfile -t rows < /data/person.csv
IFS=, read -ra names <<< "${{rows[0]}}"
for index in "${{!names[@]}}"; do [[ ${{names[index]}} == year_of_birth ]] && year=$index; done
printf '%s\\n' "${{rows[@]}}" > /scratch/people.csv
sleep {seconds}
(( ${{#rows[@]}} > {crash_above_row_count} )) && exit 1
echo person_id,score > /output/predictions.csv
for row in "${{rows[@]:1}}"; do
  IFS=, read -ra cells <<< "$row"
  printf '%s,0.%03d\\n' "${{cells[0]}}" $((2030 - cells[year]))
done >> /output/predictions.csv
"""


def build_minimal_image(*, sleep_seconds, crash_above_row_count=10**9):
    """Build an image that fails if person.csv has more than `crash_above_row_count` lines."""
    script = _INFER_SCRIPT_TEMPLATE.format(
        started=CONTAINER_STARTED_MESSAGE,
        seconds=sleep_seconds,
        crash_above_row_count=crash_above_row_count,
    ).encode()
    layer = build_layer(
        read_host_programs("bash", "sleep")
        | {"app": describe_directory(), "tmp": describe_directory(0o1777), "app/infer.sh": script}
    )
    return build_fake_image(uncompressed_layer=layer, container_config={"Env": ["PATH=/bin"]})


def push_fake_image(client, slug, image):
    for blob in (image.layer, image.config):
        location = client.post(f"/v2/{slug}/model/blobs/uploads/").headers["Location"]
        client.put(
            location, content=blob, params={"digest": compute_digest(blob)}
        ).raise_for_status()
    client.put(
        f"/v2/{slug}/model/manifests/{image.digest}",
        content=image.manifest,
        headers={"Content-Type": oci.MANIFEST_MEDIA_TYPE},
    ).raise_for_status()
