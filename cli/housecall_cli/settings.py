"""Loads settings. Options override HOUSECALL_* variables, which override a TOML file."""

import os
from pathlib import Path
from typing import Any, override

from pydantic import BaseModel, ValidationError
from pydantic_settings import (
    BaseSettings,
    InitSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from housecall_cli.client_settings import ClientSettings
from housecall_core.errors import InputError
from housecall_core.validation import format_validation_errors, read_toml, validate_input
from housecall_server.settings import ServerSettings
from housecall_worker.settings import SiteSettings


class Settings(ServerSettings, SiteSettings, ClientSettings):
    """The settings of the server, a site and the client.

    The constructor ignores HOUSECALL_* variables. `load_settings` reads them.
    """

    def extract_settings[Model: BaseModel](self, settings_type: type[Model]) -> Model:
        """Return only the fields of `settings_type`, to omit other components' credentials."""
        return settings_type(**{name: getattr(self, name) for name in settings_type.model_fields})


class _LayeredSettings(BaseSettings, Settings):
    model_config = SettingsConfigDict(
        env_prefix="HOUSECALL_", env_nested_delimiter="__", env_ignore_empty=True
    )

    @classmethod
    @override
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return init_settings, env_settings, InitSettingsSource(settings_cls, _read_settings_file())


def _read_settings_file() -> dict[str, Any]:
    """Return the values in the file that HOUSECALL_CONFIG names, if it is set."""
    path = os.environ.get("HOUSECALL_CONFIG")
    if not path:
        return {}
    values = read_toml(Path(path))
    # The file is validated separately, so that an error in it is reported with its path.
    validate_input(Settings, values, source=path)
    return values


def load_settings(**options: Any) -> Settings:
    """Return the settings. Command-line `options` that are not None override all other sources."""
    overrides = {name: value for name, value in options.items() if value is not None}
    try:
        return _LayeredSettings(**overrides)
    except SettingsError as error:
        raise InputError(f"A HOUSECALL_* variable cannot be read: {error}") from None
    except ValidationError as error:
        error_text = format_validation_errors(error.errors())
        raise InputError(f"A HOUSECALL_* variable: {error_text}") from None
