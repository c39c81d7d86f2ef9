"""The client for the server's API, with one method for each endpoint.

The schemas that few commands need are imported by their methods, because each schema that is
defined slows the start of a command.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Self
from urllib.parse import quote

import httpx

from housecall_cli.client.credentials import (
    find_credentials,
    normalize_server_url,
    require_credentials,
)
from housecall_cli.client.settings_loader import load_client_settings
from housecall_cli.client.transport import HttpTransport
from housecall_core.errors import InputError
from housecall_core.schemas.accounts import OneTimeLinkPublic, PasswordResetCreate, Role, UserPublic
from housecall_core.schemas.submissions import DryRunLogPublic, SubmissionCreate, SubmissionPublic
from housecall_core.schemas.teams import (
    MemberApprovalUpdate,
    PrincipalPublic,
    StorageUsagePublic,
    TeamCreate,
    TeamStatus,
    TeamStatusUpdate,
    TeamWithMembers,
    TeamWithToken,
)

if TYPE_CHECKING:
    from housecall_core import oci
    from housecall_core.challenge_spec import ChallengeSpec
    from housecall_core.schemas.challenges import ChallengePublic, SiteCreate, SiteWithToken
    from housecall_core.schemas.leaderboards import Leaderboard
    from housecall_core.schemas.overview import ChallengeOverview


class ApiClient(HttpTransport):
    """The endpoints that commands call. Workers use `housecall_worker.egress.client` instead."""

    @classmethod
    def from_credentials(cls, *roles: Role) -> Self:
        """Return a client that uses the token of the first role in `roles` with credentials."""
        credentials = require_credentials(load_client_settings(), *roles)
        return cls(credentials.server_url, credentials.token)

    # Web pages

    def build_challenge_url(self, challenge_name: str) -> str:
        return f"{self.server_url}/challenges/{challenge_name}"

    def build_link_url(self, link: OneTimeLinkPublic) -> str:
        return self.server_url + link.path

    # Accounts. In the organizer methods, `challenge_name=None` selects server-wide organizers.

    def get_principal(self) -> PrincipalPublic:
        return self.request_json(PrincipalPublic, "GET", "/me")

    def create_password_reset(self, reset: PasswordResetCreate) -> OneTimeLinkPublic:
        return self.request_json(OneTimeLinkPublic, "POST", "/resets", reset)

    def list_organizers(self, challenge_name: str | None) -> list[UserPublic]:
        return self.request_json(list[UserPublic], "GET", _build_organizers_path(challenge_name))

    def create_organizer_invitation(self, challenge_name: str | None) -> OneTimeLinkPublic:
        path = f"{_build_organizers_path(challenge_name)}/invitations"
        return self.request_json(OneTimeLinkPublic, "POST", path)

    def remove_organizer(self, challenge_name: str | None, user_id: int) -> None:
        self.send_request("DELETE", f"/api{_build_organizers_path(challenge_name)}/{user_id}")

    # Challenges and sites

    def list_challenges(self) -> list[ChallengePublic]:
        from housecall_core.schemas.challenges import ChallengePublic

        return self.request_json(list[ChallengePublic], "GET", "/challenges")

    def get_challenge(self, name: str | None) -> ChallengePublic:
        """Return the challenge named `name`, or the server's only challenge if `name` is None."""
        challenges = self.list_challenges()
        matches = [challenge for challenge in challenges if name in (None, challenge.name)]
        if len(matches) == 1:
            return matches[0]
        if not challenges:
            raise InputError(f"{self.server_url} has no challenge yet.")
        message = f"There is no challenge named {name}" if name else "Add --challenge NAME"
        available_names = ", ".join(challenge.name for challenge in challenges)
        raise InputError(f"{message}. Choose from: {available_names}.")

    def create_challenge(self, spec: ChallengeSpec) -> ChallengePublic:
        from housecall_core.schemas.challenges import ChallengePublic

        return self.request_json(ChallengePublic, "POST", "/challenges", spec)

    def update_challenge(self, spec: ChallengeSpec) -> ChallengePublic:
        from housecall_core.schemas.challenges import ChallengePublic

        return self.request_json(ChallengePublic, "PUT", f"/challenges/{spec.name}", spec)

    def get_overview(self, challenge_name: str, *, run_limit: int) -> ChallengeOverview:
        from housecall_core.schemas.overview import ChallengeOverview

        path = f"/challenges/{challenge_name}/overview"
        return self.request_json(ChallengeOverview, "GET", path, limit=run_limit)

    def open_synthetic_data(self, challenge_name: str) -> AbstractContextManager[httpx.Response]:
        """Open the ZIP archive of the challenge's synthetic split as a stream."""
        return self.open_stream(f"/api/challenges/{challenge_name}/synthetic.zip")

    def create_site(self, site: SiteCreate, *, replace_token: bool) -> SiteWithToken:
        from housecall_core.schemas.challenges import SiteWithToken

        return self.request_json(SiteWithToken, "POST", "/sites", site, replace=replace_token)

    # Leaderboards

    def get_leaderboard(
        self, challenge_name: str, version_name: str | None = None, site_name: str | None = None
    ) -> Leaderboard:
        """Return a leaderboard, by default for the current data version at the challenge's site."""
        from housecall_core.schemas.leaderboards import Leaderboard

        path = f"/challenges/{challenge_name}/leaderboard"
        return self.request_json(Leaderboard, "GET", path, version=version_name, site=site_name)

    def unseal_leaderboard(
        self, challenge_name: str, *, site_name: str | None, despite_faults: bool
    ) -> Leaderboard:
        from housecall_core.schemas.leaderboards import Leaderboard

        path = f"/challenges/{challenge_name}/unseal"
        return self.request_json(
            Leaderboard, "POST", path, despite_faults=despite_faults, site=site_name
        )

    # Teams

    def list_teams(self, challenge_name: str) -> list[TeamWithMembers]:
        path = f"/challenges/{challenge_name}/teams"
        return self.request_json(list[TeamWithMembers], "GET", path)

    def create_team(self, challenge_name: str, team: TeamCreate) -> TeamWithToken:
        return self.request_json(TeamWithToken, "POST", f"/challenges/{challenge_name}/teams", team)

    def replace_team_token(self, challenge_name: str, slug: str) -> TeamWithToken:
        path = f"{_build_team_path(challenge_name, slug)}/token"
        return self.request_json(TeamWithToken, "POST", path)

    def set_team_status(
        self, challenge_name: str, slug: str, status: TeamStatus
    ) -> TeamWithMembers:
        path = f"{_build_team_path(challenge_name, slug)}/standing"
        return self.request_json(TeamWithMembers, "PUT", path, TeamStatusUpdate(standing=status))

    def set_member_approval(
        self, challenge_name: str, slug: str, user_id: int, *, approved: bool
    ) -> TeamWithMembers:
        path = f"{_build_team_path(challenge_name, slug)}/members/{user_id}/approval"
        body = MemberApprovalUpdate(approved=approved)
        return self.request_json(TeamWithMembers, "PUT", path, body)

    def create_team_invitation(self, challenge_name: str, slug: str) -> OneTimeLinkPublic:
        path = f"{_build_team_path(challenge_name, slug)}/invitations"
        return self.request_json(OneTimeLinkPublic, "POST", path)

    def remove_team_member(self, challenge_name: str, slug: str, user_id: int) -> None:
        path = f"/api{_build_team_path(challenge_name, slug)}/members/{user_id}"
        self.send_request("DELETE", path)

    # Submissions

    def check_can_submit(
        self, *, dry_run_only: bool, gpu: bool, time_limit_seconds: int | None = None
    ) -> None:
        """Raise InputError if the server would reject the team's submission with these options."""
        query: dict[str, int] = {"dry_run_only": dry_run_only, "gpu": gpu}
        if time_limit_seconds:
            query["time_limit_seconds"] = time_limit_seconds
        self.send_request("GET", "/api/me/can-submit", params=query)

    def create_submission(self, challenge_name: str, body: SubmissionCreate) -> SubmissionPublic:
        path = f"/challenges/{challenge_name}/submissions"
        return self.request_json(SubmissionPublic, "POST", path, body)

    def list_submissions(
        self,
        *,
        limit: int,
        before_id: int | None = None,
        challenge_name: str | None = None,
        team_slug: str | None = None,
    ) -> list[SubmissionPublic]:
        """Return at most `limit` submissions, newest first."""
        query = {"before": before_id, "challenge": challenge_name, "team": team_slug}
        return self.request_json(
            list[SubmissionPublic], "GET", "/submissions", limit=limit, **query
        )

    def get_submission(self, submission_id: int | None) -> SubmissionPublic:
        """Return the submission with `submission_id`, or the latest if the id is None."""
        if submission_id is not None:
            return self.request_json(SubmissionPublic, "GET", f"/submissions/{submission_id}")
        if submissions := self.list_submissions(limit=1):
            return submissions[0]
        raise InputError("You have not submitted anything yet.")

    def wait_for_submission_change(
        self, submission: SubmissionPublic, *, timeout_seconds: float = 25
    ) -> SubmissionPublic:
        """Return the submission as soon as its revision changes, or after `timeout_seconds`."""
        path = f"/submissions/{submission.id}"
        return self.request_json(
            SubmissionPublic, "GET", path, seen=submission.revision, wait=timeout_seconds
        )

    def get_dry_run_log(self, submission_id: int, *, chunk_offset: int = 0) -> DryRunLogPublic:
        path = f"/submissions/{submission_id}/log"
        return self.request_json(DryRunLogPublic, "GET", path, after=chunk_offset)

    def cancel_submission(self, submission_id: int) -> SubmissionPublic:
        return self.request_json(SubmissionPublic, "POST", f"/submissions/{submission_id}/cancel")

    def choose_submission(self, submission_id: int) -> SubmissionPublic:
        return self.request_json(SubmissionPublic, "POST", f"/submissions/{submission_id}/choose")

    def refund_submission(self, submission_id: int) -> SubmissionPublic:
        return self.request_json(SubmissionPublic, "POST", f"/submissions/{submission_id}/refund")

    def rerun_submission(self, submission_id: int, *, site_name: str | None) -> SubmissionPublic:
        path = f"/submissions/{submission_id}/rerun"
        return self.request_json(SubmissionPublic, "POST", path, site=site_name)

    # Image registry

    def get_storage_usage(self) -> StorageUsagePublic:
        return self.request_json(StorageUsagePublic, "GET", "/me/storage")

    def prune_storage(self) -> StorageUsagePublic:
        return self.request_json(StorageUsagePublic, "POST", "/me/storage/prune")

    def search_layers(self, diff_ids: list[str]) -> dict[str, oci.ContentDescriptor]:
        """Return the descriptors of the layers that need no upload, by diff ID.

        A layer's diff ID is the digest of its uncompressed content.
        """
        from housecall_core import oci

        return self.request_json(
            dict[str, oci.ContentDescriptor], "POST", "/layers/search", diff_ids
        )

    def start_blob_upload(self, repository: str, *, diff_id: str | None = None) -> tuple[str, int]:
        """Start an upload, or resume the unfinished upload of the layer with `diff_id`.

        Return the URL path to which the content is sent, and the number of bytes already sent.
        """
        from housecall_core import oci

        query = {"diff_id": diff_id} if diff_id else {}
        headers = self.send_request(
            "POST", f"/v2/{repository}/blobs/uploads/", params=query
        ).headers
        return headers["Location"], int(headers.get(oci.UPLOAD_OFFSET_HEADER, 0))

    def append_to_blob_upload(
        self, upload_path: str, chunks: Iterable[bytes], *, offset: int
    ) -> None:
        headers = {"Content-Range": f"{offset}-"}
        self.send_request("PATCH", upload_path, content=chunks, headers=headers)

    def finish_blob_upload(
        self, upload_path: str, digest: str, *, diff_id: str | None = None, content: bytes = b""
    ) -> None:
        """Append `content`, and store the blob. A layer's `diff_id` is its uncompressed digest."""
        query = {"digest": digest, "diff_id": diff_id} if diff_id else {"digest": digest}
        self.send_request("PUT", upload_path, params=query, content=content)

    def upload_manifest(self, repository: str, digest: str, manifest: bytes) -> None:
        from housecall_core import oci

        path = f"/v2/{repository}/manifests/{digest}"
        headers = {"Content-Type": oci.MANIFEST_MEDIA_TYPE}
        self.send_request("PUT", path, content=manifest, headers=headers)


def _build_organizers_path(challenge_name: str | None) -> str:
    return "/organizers" if challenge_name is None else f"/challenges/{challenge_name}/organizers"


def _build_team_path(challenge_name: str, slug: str) -> str:
    return f"/challenges/{challenge_name}/teams/{quote(slug, safe='')}"


@contextmanager
def open_public_client(
    server_url: str | None, challenge_name: str | None
) -> Iterator[tuple[ApiClient, ChallengePublic]]:
    """Yield a client and a challenge for a command that needs no login.

    Without `server_url`, saved credentials supply the server's URL and the team's challenge.
    """
    settings = load_client_settings(server_url=server_url)
    credentials = None
    if not server_url:
        credentials = find_credentials(settings, Role.TEAM, Role.ORGANIZER, Role.SITE)
    url = credentials.server_url if credentials else settings.server_url
    if url is None:
        raise InputError("Log in first, or give the server's address with --server.")
    with ApiClient(normalize_server_url(url), credentials.token if credentials else None) as client:
        if credentials and not challenge_name and (team := client.get_principal().team):
            challenge_name = team.challenge
        yield client, client.get_challenge(challenge_name)
