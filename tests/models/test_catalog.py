import re
import subprocess
import sys

import pytest

from housecall_core.errors import InputError
from housecall_models import catalog
from tests.support.paths import ROOT


def export_files(name, directory):
    catalog.export_model(name, directory)
    return {
        str(path.relative_to(directory)): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file()
    }


@pytest.mark.parametrize("name", catalog.list_model_names())
def test_export_is_a_reproducible_build_directory(name, tmp_path):
    files = export_files(name, tmp_path / "new" / "directory")
    assert set(files) >= {"Dockerfile", ".dockerignore", "train.sh", "infer.sh", "model.py"}
    assert not any("__pycache__" in filename for filename in files)
    assert export_files(name, tmp_path / "again") == files


def test_the_models_share_one_layer_of_pinned_requirements(tmp_path):
    exports = [export_files(name, tmp_path / name) for name in catalog.list_model_names()]
    assert len({files["requirements.txt"] for files in exports}) == 1
    assert all(b"==" in line for line in exports[0]["requirements.txt"].splitlines())


@pytest.mark.parametrize("name", ["starter", "age-sex", "code-counts", "logistic"])
def test_a_model_without_a_network_is_built_without_torch(name, tmp_path):
    assert not any(b"torch" in content for content in export_files(name, tmp_path).values())


def test_the_starter_is_one_python_file_with_a_readme(tmp_path):
    files = export_files("starter", tmp_path)
    assert [name for name in files if name.endswith(".py")] == ["model.py"]
    assert "README.md" in files


def test_only_models_with_options_export_options_toml(tmp_path):
    assert "options.toml" not in export_files("starter", tmp_path / "starter")
    assert b"# seed = 0" in export_files("conan", tmp_path / "conan")["options.toml"]


def test_unknown_model_error_lists_the_model_names(tmp_path):
    with pytest.raises(InputError, match=r"'oracle'.*starter, age-sex, code-counts"):
        catalog.export_model("oracle", tmp_path / "submission")
    assert not (tmp_path / "submission").exists()


@pytest.mark.parametrize(("target", "message"), [(".", "not empty"), ("model.py", "Cannot create")])
def test_export_does_not_overwrite_existing_files(tmp_path, target, message):
    (tmp_path / "model.py").write_text("existing")
    with pytest.raises(InputError, match=message):
        catalog.export_model("starter", tmp_path / target)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["existing"]


def test_the_catalog_imports_no_numerical_library():
    code = "import sys, housecall_models.catalog; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not set(modules) & {"numpy", "polars", "sklearn"}


def test_recipes_pin_the_versions_in_constraints():
    pin_pattern = r"[\w-]+==[\w.]+"
    constraints = set(re.findall(pin_pattern, (ROOT / "constraints.txt").read_text()))
    recipe_files = (ROOT / "submission_template/housecall_models/recipes").glob("*/*")
    pins = {pin for path in recipe_files for pin in re.findall(pin_pattern, path.read_text())}
    assert len(pins) > 10
    assert pins - constraints == set()
