"""Opens the site store and the audited server connection for a command that runs at a site."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from housecall_cli.client.api import ApiClient
from housecall_cli.client.credentials import Credentials, require_credentials
from housecall_cli.settings import Settings, load_settings
from housecall_core.schemas.accounts import Role
from housecall_core.schemas.challenges import ChallengePublic
from housecall_worker.egress.client import ServerClient
from housecall_worker.store.site_store import SiteStore


@dataclass(frozen=True)
class SiteContext:
    """A site's store, its client for the server, and read-only queries of the public API."""

    store: SiteStore
    server_client: ServerClient
    credentials: Credentials

    def fetch_challenge(self, challenge_name: str | None) -> ChallengePublic:
        """Return the named challenge, or the server's only challenge if the name is None."""
        with ApiClient(self.credentials.server_url) as api_client:
            return api_client.get_challenge(challenge_name)

    def fetch_current_version_name(self, challenge_name: str) -> str | None:
        """Return the name of this site's current data version in a challenge.

        `ChallengePublic.current_version` cannot be used, because it describes the challenge's first
        site, and that may be a different site.
        """
        with ApiClient(self.credentials.server_url, self.credentials.token) as api_client:
            site_name = api_client.get_principal().site
            sites = api_client.get_challenge(challenge_name).sites
        return next((site.current_version for site in sites if site.name == site_name), None)


@contextmanager
def open_site(
    settings: Settings | None = None, *, actor: str | None = None
) -> Iterator[SiteContext]:
    """Yield the site that `settings` describes, and close its connection afterwards.

    `settings` defaults to `load_settings()`. `actor` is the name under which the audit log records
    requests, and defaults to the operating system user.
    """
    settings = settings or load_settings()
    credentials = require_credentials(settings, Role.SITE)
    store = SiteStore(settings.store_directory)
    server_client = ServerClient(credentials.server_url, credentials.token, store, actor=actor)
    with closing(server_client):
        yield SiteContext(store, server_client, credentials)
