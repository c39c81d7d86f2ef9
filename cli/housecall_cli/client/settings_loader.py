"""Loads the settings of the commands that only call the server."""

import os

from housecall_cli.client_settings import ClientSettings
from housecall_core.validation import validate_input


def load_client_settings(*, server_url: str | None = None) -> ClientSettings:
    """Return the client's part of `load_settings`, which takes far longer to import."""
    if os.environ.get("HOUSECALL_CONFIG"):
        from housecall_cli.settings import load_settings

        return load_settings(server_url=server_url)
    variables = {name.lower(): value for name, value in os.environ.items()}
    values = {
        name: value
        for name in ClientSettings.model_fields
        if (value := variables.get(f"housecall_{name}"))
    }
    if server_url is not None:
        values["server_url"] = server_url
    return validate_input(ClientSettings, values, source="A HOUSECALL_* variable")
