"""The server's settings."""

from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from housecall_core.settings import SharedSettings


class ServerSettings(SharedSettings):
    database_url: str | None = Field(default=None, pattern=r"^(sqlite|postgresql(\+psycopg)?)://")
    max_image_mb: int = Field(default=20_480, ge=1)
    max_team_storage_mb: int = Field(default=102_400, ge=1)
    metrics_token: str | None = Field(default=None, pattern=r"^[!-~]{16,}$", repr=False)
    trusted_proxies: str = "127.0.0.1,::1"
    public_url: str | None = Field(default=None, pattern=r"^https?://[A-Za-z0-9.:\[\]-]+/?$")
    smtp_url: str | None = Field(default=None, pattern=r"^smtps?://", repr=False)
    mail_from: str | None = Field(default=None, pattern=r"^[^\r\n]+@[^\r\n]+$")

    @model_validator(mode="after")
    def _validate_mail_settings(self) -> Self:
        # Without `public_url`, e-mailed links would use the Host header, which a client can forge.
        if self.smtp_url and not (self.public_url and self.mail_from):
            raise ValueError("smtp_url needs public_url and mail_from")
        return self

    @property
    def server_directory(self) -> Path:
        return self.home / "server"

    @property
    def resolved_database_url(self) -> str:
        return self.database_url or f"sqlite:///{self.server_directory / 'housecall.db'}"
