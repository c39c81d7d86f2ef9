"""Builds each exported model, and runs `housecall test` on it in the real sandbox."""

import secrets
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import version
from threading import Thread
from zipfile import ZipFile

import pytest

from housecall_cli import docker_cli
from housecall_models import catalog
from tests.support.images import BASE_IMAGE
from tests.support.model_runner import FAST_TRAINING_OPTIONS, write_options
from tests.support.stack import CliUser

# `code-counts` is another name for `logistic`.
MODEL_NAMES = [name for name in catalog.list_model_names() if name != "code-counts"]
# Models that read the tables with the same code, such as `conan` and `retain`, are listed once.
ONE_MODEL_PER_READER = ["starter", "logistic", "conan", "home-sweet-home"]


@pytest.fixture(scope="module")
def build_image(engine):
    tags = []

    def build_image(directory, *arguments):
        tags.append(f"housecall-test:{secrets.token_hex(6)}")
        # The test's PyTorch index listens on the loopback address.
        network = "host"
        docker_cli.build_image(
            directory,
            tag=tags[-1],
            platform=None,
            network=network,
            log_sink=print,
            build_arguments=arguments,
        )
        return tags[-1]

    yield build_image
    for tag in reversed(tags):
        engine.images.remove(tag, force=True)


@pytest.fixture
def torch_index(tmp_path):
    """Serve a package index whose only wheel is an empty CPU build of the pinned PyTorch."""
    cpu_version = f"{version('torch').partition('+')[0]}+cpu"
    project = tmp_path / "index" / "torch"
    project.mkdir(parents=True)
    with ZipFile(project / f"torch-{cpu_version}-py3-none-any.whl", "w") as wheel:
        files = {
            "METADATA": f"Metadata-Version: 2.1\nName: torch\nVersion: {cpu_version}\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }
        for name, text in files.items():
            wheel.writestr(f"torch-{cpu_version}.dist-info/{name}", text)
    handler = partial(SimpleHTTPRequestHandler, directory=project.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_torch_index_selects_the_build_of_pytorch(engine, build_image, torch_index, tmp_path):
    catalog.export_model("conan", tmp_path / "conan")
    tag = build_image(tmp_path / "conan", f"TORCH_INDEX={torch_index}")
    packages = engine.containers.run(tag, ["pip", "freeze"], network_mode="none", remove=True)
    assert f"torch=={version('torch').partition('+')[0]}+cpu" in packages.decode().split()


@pytest.mark.parametrize(
    ("model_name", "split_fixture_name"),
    [(name, "small_split") for name in MODEL_NAMES]
    + [
        pytest.param(name, "gibleed_split", marks=pytest.mark.slow) for name in ONE_MODEL_PER_READER
    ],
)
def test_each_model_passes_in_the_sandbox(
    build_image, model_name, split_fixture_name, request, tmp_path
):
    split = request.getfixturevalue(split_fixture_name)
    directory = tmp_path / "submission"
    catalog.export_model(model_name, directory)
    if model_name in FAST_TRAINING_OPTIONS:
        write_options(directory, FAST_TRAINING_OPTIONS[model_name])
    image = build_image(directory)
    assert CliUser(tmp_path).run_json("test", image, "--data", split)["state"] == "scored"


def test_build_arguments_reach_the_dockerfile(engine, small_split, tmp_path):
    submission_directory, user = tmp_path / "submission", CliUser(tmp_path)
    submission_directory.mkdir()
    (submission_directory / "Dockerfile").write_text(
        f'FROM {BASE_IMAGE}\nARG A\nARG B\nRUN echo "$A and $B"; false\n'
    )
    build_options = ("--build-arg", "A=one two", "--build-arg", "B=$(three)")
    result = user(
        "test", submission_directory, "--data", small_split, *build_options, expected_exit_code=1
    )
    assert "one two and $(three)" in result.stderr
