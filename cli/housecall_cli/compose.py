"""The two set-up steps of compose.yaml, `secrets` and `enrol`. Both are idempotent."""

import json
import secrets
import sys
from contextlib import closing
from pathlib import Path

from housecall_cli.settings import load_settings
from housecall_core.broker import remove_broker_credentials
from housecall_core.files import path_exists, write_atomically
from housecall_core.validation import read_toml
from housecall_server.accounts import provisioning
from housecall_server.app import open_database

_SECRETS_DIRECTORY = Path("/secrets")
_SETTINGS_FILE = "housecall.toml"

# The files are world-readable, because each image runs as a different user. Access
# is limited by mounting each volume only in the containers that need it.
_SECRET_FILE_MODE = 0o644

# Requests from a proxy on the host come from one of Docker's own addresses.
_DOCKER_NETWORKS = "172.16.0.0/12,192.168.0.0/16"


def _write_secret_file(path: Path, text: str) -> None:
    write_atomically(path, text.encode(), mode=_SECRET_FILE_MODE)


def _write_settings(path: Path, **values: str) -> None:
    _write_secret_file(
        path, "".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items())
    )


def _get_or_create_password(path: Path) -> str:
    if not path_exists(path):
        _write_secret_file(path, secrets.token_hex(24))
    return path.read_text()


def create_secrets() -> None:
    """Create any missing passwords, and write the configuration of Redis and the server."""
    postgres_password = _get_or_create_password(_SECRETS_DIRECTORY / "postgres/password")
    redis_password = _get_or_create_password(_SECRETS_DIRECTORY / "redis/password")
    _write_secret_file(
        _SECRETS_DIRECTORY / "redis/redis.conf",
        f'requirepass {redis_password}\nsave ""\nmaxmemory 256mb\nmaxmemory-policy noeviction\n',
    )
    _write_settings(
        _SECRETS_DIRECTORY / "server" / _SETTINGS_FILE,
        database_url=f"postgresql://housecall:{postgres_password}@postgres/housecall",
        broker_url=f"redis://:{redis_password}@redis:6379/0",
        metrics_token=_get_or_create_password(_SECRETS_DIRECTORY / "server/metrics-token"),
        trusted_proxies=_DOCKER_NETWORKS,
    )


def provision_site_token() -> None:
    """Write the worker's settings, with the local site's token or its dry-run token."""
    settings = load_settings()
    role = provisioning.get_worker_role(settings.run_kinds)
    settings_path = _SECRETS_DIRECTORY / "worker" / _SETTINGS_FILE
    saved_token = read_toml(settings_path)["site_token"] if path_exists(settings_path) else None
    with closing(open_database(settings)) as database:
        token = provisioning.get_or_issue_local_token(database, role, saved_token)
    _write_settings(
        settings_path,
        site_token=token,
        broker_url=remove_broker_credentials(settings.effective_broker_url),
    )


if __name__ == "__main__":
    {"secrets": create_secrets, "enrol": provision_site_token}[sys.argv[1]]()
