"""The bundled models, and their export as self-contained build directories."""

from dataclasses import dataclass
from pathlib import Path

from housecall_core.errors import InputError
from housecall_core.files import check_absent_or_empty

MODELS_PACKAGE_DIRECTORY = Path(__file__).parent

_DEFAULT_RECIPES = ("plain", "options")


@dataclass(frozen=True)
class ModelLayout:
    """The directories of this package that make up a model's build directory."""

    # The model's own package. Its model.py and non-Python files are copied to the root of the build
    # directory.
    package: str
    # The subpackages to copy into the build directory's housecall_models/, so that the imports in
    # model.py work there unchanged.
    libraries: tuple[str, ...] = ("shared",)
    # A recipe is a subdirectory of recipes/ with build files, such as a Dockerfile. If two recipes
    # have a file with the same name, the later recipe's file is used.
    recipes: tuple[str, ...] = _DEFAULT_RECIPES


def _build_neural_layout(package: str, *libraries: str) -> ModelLayout:
    return ModelLayout(package, ("shared", "neural", *libraries), (*_DEFAULT_RECIPES, "torch"))


def _build_boosted_layout(package: str, booster: str) -> ModelLayout:
    return ModelLayout(
        package, ("shared", "tabular", package), (*_DEFAULT_RECIPES, "boosting", booster)
    )


MODELS = {
    "starter": ModelLayout("starter", libraries=(), recipes=("plain",)),
    "age-sex": ModelLayout("age_sex"),
    "code-counts": ModelLayout("logistic"),
    "logistic": ModelLayout("logistic"),
    "retain": _build_neural_layout("retain"),
    "nnpu": _build_neural_layout("nnpu"),
    "conan": _build_neural_layout("conan", "conan"),
    "home-sweet-home": _build_boosted_layout("home_sweet_home", "lightgbm"),
    "boosted-search": _build_boosted_layout("boosted_search", "catboost"),
    "extra-trees": ModelLayout("extra_trees", ("shared", "tabular", "extra_trees")),
    "uwisc": _build_boosted_layout("uwisc", "lightgbm"),
    "case-definition": _build_boosted_layout("case_definition", "xgboost"),
}


def list_model_names() -> list[str]:
    return list(MODELS)


def validate_model_name(name: str) -> None:
    """Raise InputError unless `name` is a bundled model."""
    if name not in MODELS:
        raise InputError(f"No bundled model is named {name!r}. Choose from: {', '.join(MODELS)}.")


def export_model(name: str, output_directory: Path) -> None:
    """Write a model's build directory to `output_directory`, which must be new or empty."""
    validate_model_name(name)
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot create directory {output_directory}: {error.strerror}."
        ) from error
    check_absent_or_empty(output_directory)
    for relative_path, path in _map_source_files(MODELS[name]).items():
        (output_directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (output_directory / relative_path).write_bytes(path.read_bytes())
    # Root owns these files in the image, and the sandbox's unprivileged user must read them.
    for path in output_directory.rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)


def _map_source_files(layout: ModelLayout) -> dict[Path, Path]:
    """Map each file's relative path in the build directory to the path that it is copied from."""
    directories = [
        *(MODELS_PACKAGE_DIRECTORY / "recipes" / recipe for recipe in layout.recipes),
        MODELS_PACKAGE_DIRECTORY / layout.package,
    ]
    files = [path for directory in directories for path in directory.iterdir() if path.is_file()]
    source_paths = {Path(path.name): path for path in files if not _is_library_module(path)}
    for library in layout.libraries:
        for path in (
            MODELS_PACKAGE_DIRECTORY / "__init__.py",
            *(MODELS_PACKAGE_DIRECTORY / library).iterdir(),
        ):
            if _is_library_module(path):
                source_paths[path.relative_to(MODELS_PACKAGE_DIRECTORY.parent)] = path
    return source_paths


def _is_library_module(path: Path) -> bool:
    return path.suffix == ".py" and path.name != "model.py"
