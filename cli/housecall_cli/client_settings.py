"""The settings of the commands that only call the server."""

from housecall_core.settings import SharedSettings


class ClientSettings(SharedSettings):
    server_url: str | None = None
    token: str | None = None
    site_token: str | None = None
    build_network: str | None = None
