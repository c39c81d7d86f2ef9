"""Converts between a ChallengeSpec and form fields named by path, such as `phases.0.quota.day`."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from housecall_core.analysis_spec import SubgroupAttribute
from housecall_core.challenge_spec import ChallengeSpec
from housecall_core.errors import InputError

_BLANK_PHASE_COUNT = 3
# The items of these fields are separated by commas or spaces.
_LIST_FIELD_PATHS = ("further_sites", "analysis.age_bands")
_CHECKBOX_GROUP_PATH = "analysis.subgroups"


def build_rules_form_context(spec: ChallengeSpec | None) -> dict[str, Any]:
    """Return the variables of `admin/rules_form.html`, with the defaults if `spec` is None."""
    rules = (spec or ChallengeSpec(name="a", title="a")).model_dump(
        include=set(ChallengeSpec.model_fields)
    )
    if spec is None:
        rules |= {"name": "", "title": ""}
    return {
        "rules": _flatten_fields(rules),
        "phase_count": len(rules["phases"]),
        "blank_phase_count": _BLANK_PHASE_COUNT,
        "subgroup_attributes": list(SubgroupAttribute),
    }


def parse_rules_form(form: Mapping[str, str]) -> ChallengeSpec:
    """Validate the form. An empty field takes its default, and an empty phase is omitted."""
    # A browser omits an unchecked checkbox, so `takes_new_teams` would otherwise default to True.
    rules: dict[str, Any] = {"takes_new_teams": False}
    for path, text in form.items():
        if not text.strip() or path.startswith(_CHECKBOX_GROUP_PATH):
            continue
        *parent_keys, key = path.split(".")
        parent = rules
        for parent_key in parent_keys:
            parent = parent.setdefault(parent_key, {})
            if not isinstance(parent, dict):
                raise InputError(f"The form has no field {path}.")
        parent[key] = _parse_field(path, key, text)
    if isinstance(phases := rules.get("phases"), dict):
        rules["phases"] = [
            phase
            for phase in phases.values()
            if not (isinstance(phase, dict) and "remove" in phase)
        ]
    if isinstance(analysis := rules.setdefault("analysis", {}), dict):
        analysis["subgroups"] = [
            attribute
            for attribute in SubgroupAttribute
            if f"{_CHECKBOX_GROUP_PATH}.{attribute}" in form
        ]
    return ChallengeSpec.model_validate(rules)


def _parse_field(path: str, key: str, text: str) -> str | list[str]:
    if path in _LIST_FIELD_PATHS:
        return text.replace(",", " ").split()
    if path in ("description", "terms"):
        # Stripping whitespace would change the terms, so every member would have to accept again.
        return text
    if key in ("opens", "closes"):
        # A datetime-local input has no time zone, and the form's labels say UTC.
        return f"{text.strip()}Z"
    return text.strip()


def _flatten_fields(value: object, path: str = "") -> dict[str, object]:
    if path in _LIST_FIELD_PATHS and isinstance(value, list):
        return {path: ", ".join(map(str, value))}
    if path == _CHECKBOX_GROUP_PATH and isinstance(value, list):
        return {f"{path}.{attribute}": True for attribute in value}
    if isinstance(value, dict | list):
        fields: dict[str, object] = {}
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            fields |= _flatten_fields(child, f"{path}.{key}".lstrip("."))
        return fields
    if isinstance(value, datetime):
        return {path: f"{value.astimezone(UTC):%Y-%m-%dT%H:%M:%S}".removesuffix(":00")}
    return {path: "" if value is None else value}
