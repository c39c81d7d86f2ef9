"""Identify the content of an ATLAS definition, so that a changed question can be detected."""

import hashlib
import json

# These keys only describe a definition.
_DESCRIPTIVE_KEYS = {"Title", "name", "description", "cdmVersionRange"}
_DIGEST_LENGTH = 16


def unwrap_definition(text: str) -> str:
    """Return the definition in the JSON `text`. Raise ValueError if `text` is not valid JSON.

    WebAPI wraps a definition in an object of metadata, whose `expression` is an object or a string.
    """
    values = json.loads(text)
    if not isinstance(values, dict) or "expression" not in values or "PrimaryCriteria" in values:
        return text
    expression = values["expression"]
    return expression if isinstance(expression, str) else json.dumps(expression)


def compute_definition_digest(text: str) -> str:
    """Return a hash of the JSON `text` that ignores its layout, key order, names and comments."""
    try:
        values = json.loads(unwrap_definition(text), object_hook=_remove_descriptions)
        text = json.dumps(values, sort_keys=True)
    except ValueError, RecursionError:
        # The validation of the question reports invalid JSON.
        text = ascii(text)
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_LENGTH]


def _remove_descriptions(values: dict[str, object]) -> object:
    if "CONCEPT_ID" in values:
        return values["CONCEPT_ID"]
    return {key: value for key, value in values.items() if key not in _DESCRIPTIVE_KEYS}
