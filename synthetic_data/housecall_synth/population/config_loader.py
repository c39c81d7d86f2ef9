"""Loads the population's configuration, and checks that every name in it is defined."""

from collections import Counter
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from housecall_core.errors import InputError
from housecall_core.validation import format_validation_errors, read_toml
from housecall_synth.omop_tables import TABLE_BY_DOMAIN
from housecall_synth.population.config import PopulationConfig

BUILTIN_CONFIG_DIRECTORY = Path(__file__).parent / "world"
# The order matters: a disease may depend only on diseases that are defined before it.
_BUILTIN_CONFIG_NAMES = (
    "concepts",
    "people",
    "recording",
    "chronic",
    "infections",
    "lungs",
    "joints",
)


def load_population_config(*override_paths: Path) -> PopulationConfig:
    """Return the built-in configuration, with each of `override_paths` merged in key by key.

    An override can also be the name of a file in `world/overrides`, such as `hospital`. An existing
    file takes precedence over that name.
    """
    merged: dict[str, Any] = {}
    builtin_paths = [BUILTIN_CONFIG_DIRECTORY / f"{name}.toml" for name in _BUILTIN_CONFIG_NAMES]
    for path in (*builtin_paths, *map(_resolve_override_path, override_paths)):
        _merge_recursively(merged, read_toml(path))
    location = ", ".join(map(str, override_paths))
    try:
        config = PopulationConfig.model_validate(merged)
        _check_references(config)
    except ValidationError as error:
        raise InputError(f"{location}: {format_validation_errors(error.errors())}") from None
    except InputError as error:
        raise InputError(f"{location}: {error}") from None
    return config


def _resolve_override_path(path: Path) -> Path:
    builtin_path = BUILTIN_CONFIG_DIRECTORY / "overrides" / f"{path}.toml"
    is_builtin_name = len(path.parts) == 1 and builtin_path.is_file() and not path.is_file()
    return builtin_path if is_builtin_name else path


def _merge_recursively(base: dict[str, Any], overrides: dict[str, Any]) -> None:
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            _merge_recursively(base[key], value)
        else:
            base[key] = value


def _check_defined(
    names: Iterable[str], defined_names: Container[str], location: str, expected_kind: str
) -> None:
    for name in names:
        if name not in defined_names:
            raise InputError(f"{location}: '{name}' is not {expected_kind}.")


def _check_references(config: PopulationConfig) -> None:
    domains, demography = config.concepts, config.people
    concepts = [pair for domain in domains.values() for pair in domain.items()]
    keys = [key for key, _ in concepts]
    concept_ids = [concept.id for _, concept in concepts]
    for name, definition_count in Counter([*keys, *concept_ids]).items():
        if definition_count > 1:
            raise InputError(f"concepts: {name} is defined twice.")
    parents = [concept.parent for _, concept in concepts if concept.parent]
    _check_defined(parents, keys, "concepts", "a concept")
    for domain, location, names in (
        ("Gender", "people.genders", [*demography.genders]),
        ("Race", "people.races", [*demography.races]),
        ("Ethnicity", "people.ethnicities", [*demography.ethnicities]),
        ("Type Concept", "recording.condition_types", [*config.recording.condition_types]),
        ("Measurement", "measures", [*config.measures, *config.assays, *config.attributes]),
        ("Unit", "measures", [measure.unit for measure in config.measures.values()]),
        (
            "Meas Value",
            "attributes",
            [key for shares in config.attributes.values() for key in shares],
        ),
    ):
        _check_defined(names, domains[domain], location, f"in concepts.{domain}")
    _check_defined(
        (assay.detects for assay in config.assays.values()), config.diseases, "assays", "a disease"
    )

    codes = {key for domain in TABLE_BY_DOMAIN for key in domains[domain]}
    _check_defined(
        (key for panel in config.panels.values() for key in panel), codes, "panels", "a concept"
    )
    _check_defined(
        (wording.concept for wording in config.wordings.values()), codes, "wordings", "a concept"
    )
    record_keys = {*codes, *config.panels, *config.wordings}
    record_kind = "a concept, panel or wording"
    _check_defined(config.usage, record_keys, "usage", record_kind)
    _check_defined(
        (key for care in (*demography.care, demography.final_stay) if care for key in care.records),
        record_keys,
        "people",
        record_kind,
    )

    traits = {"age", "child", *demography.genders, *demography.races, *demography.ethnicities}
    _check_defined(demography.access, traits, "people.access", "a trait")
    for name, disease in config.diseases.items():
        location = f"diseases.{name}"
        _check_defined(
            [*disease.risks, *disease.severity], traits, location, "a trait or an earlier disease"
        )
        _check_defined(
            [*disease.shifts, *disease.shifts_per_year], config.measures, location, "a measure"
        )
        _check_defined(
            (key for care in disease.care for key in care.records),
            record_keys,
            location,
            record_kind,
        )
        traits.add(name)
