"""Saved credentials, one set for each role, in a file that only its owner can read."""

from pathlib import Path
from urllib.parse import urlsplit

from pydantic import BaseModel, TypeAdapter, ValidationError

from housecall_cli.client_settings import ClientSettings
from housecall_core.errors import InputError
from housecall_core.files import write_atomically
from housecall_core.schemas.accounts import Role


class Credentials(BaseModel):
    server_url: str
    token: str


_CREDENTIALS_FILE = "logins.json"
_CREDENTIALS_ADAPTER = TypeAdapter(dict[Role, Credentials])


def load_credentials(home_directory: Path) -> dict[Role, Credentials]:
    path = home_directory / _CREDENTIALS_FILE
    try:
        return _CREDENTIALS_ADAPTER.validate_json(path.read_bytes())
    except FileNotFoundError:
        return {}
    except ValidationError:
        raise InputError(f"{path} is damaged. Remove it, and log in again.") from None


def get_credentials_key(role: Role) -> Role:
    """Return the key under which a token of `role` is saved.

    A dry-run token is saved under the same key as a site token, and so overwrites a site token.
    The site token gives access to hidden runs, so it must not stay on the host for dry runs.
    """
    return Role.SITE if role is Role.DRY_RUN_HOST else role


def save_credentials(home_directory: Path, role: Role, credentials: Credentials) -> None:
    """Replace the saved credentials of `role`, and keep those of the other roles."""
    home_directory.mkdir(parents=True, exist_ok=True)
    content = _CREDENTIALS_ADAPTER.dump_json(
        load_credentials(home_directory) | {get_credentials_key(role): credentials}, indent=2
    )
    write_atomically(home_directory / _CREDENTIALS_FILE, content, mode=0o600)


def find_credentials(settings: ClientSettings, *roles: Role) -> Credentials | None:
    """Return the token in `settings`, or else the first saved credentials among `roles`."""
    setting_name = "site_token" if roles == (Role.SITE,) else "token"
    if token := getattr(settings, setting_name):
        if not settings.server_url:
            raise InputError(
                f"HOUSECALL_{setting_name.upper()} is set, so set HOUSECALL_SERVER_URL too."
            )
        return Credentials(
            server_url=normalize_server_url(settings.server_url), token=normalize_token(token)
        )
    credentials_by_role = load_credentials(settings.home)
    required_url = settings.server_url and normalize_server_url(settings.server_url)
    for role in roles:
        credentials = credentials_by_role.get(role)
        # A saved token is sent only to the server for which it was saved.
        if credentials and required_url in (None, credentials.server_url):
            return credentials
    return None


def require_credentials(settings: ClientSettings, *roles: Role) -> Credentials:
    """Return the result of `find_credentials`, or raise InputError if there is none."""
    if credentials := find_credentials(settings, *roles):
        return credentials
    raise InputError(f"Log in first, with the {roles[0]}'s token: housecall login URL")


def normalize_server_url(url: str) -> str:
    """Validate `url`, and return the server's root URL without a trailing slash."""
    if not url.startswith(("http://", "https://")):
        raise InputError(f"The server's address must begin with https:// or http://; got {url}")
    try:
        (urlsplit(url).hostname or ".").encode("idna")
    except ValueError:
        raise InputError(f"{url} is not a valid address.") from None
    # Users often paste the URL of a challenge's page.
    return url.partition("/challenges/")[0].rstrip("/")


def normalize_token(raw_token: str) -> str:
    """Strip whitespace from a token, and validate its characters."""
    token = raw_token.strip()
    if not (token.isascii() and token.isidentifier()):
        raise InputError("The token is invalid: a token has only letters, digits and underscores.")
    return token
