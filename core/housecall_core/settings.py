"""The settings that the server and the worker have in common."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator

from housecall_core.broker import build_embedded_broker_url

AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


class SharedSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", validate_default=True)

    home: AbsolutePath = Path("~/.local/share/housecall")
    broker_url: str | None = Field(
        default=None, pattern=r"^(rediss?|redis\+socket|sqla\+sqlite)://"
    )
    broker_ca_file: AbsolutePath | None = None
    max_unpacked_image_mb: int = Field(default=51_200, ge=1)
    min_free_disk_mb: int = Field(default=2048, ge=0)
    log_format: Literal["text", "json"] = "text"

    @field_validator("broker_url")
    @classmethod
    def _validate_tls_url(cls, url: str | None) -> str | None:
        # Options in the URL would replace the options that verify the server's certificate.
        if url and ("ssl_" in url.partition("?")[2] or (url.startswith("rediss") and "?" in url)):
            raise ValueError(
                "remove the options after '?'. With rediss:// the certificate is always verified, "
                "and broker_ca_file names a private certificate authority"
            )
        return url

    @property
    def effective_broker_url(self) -> str:
        """The setting `broker_url`, or the embedded broker's URL if that setting is unset."""
        return self.broker_url or build_embedded_broker_url(self.home)
