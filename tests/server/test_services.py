"""Services enforce their own rules, whichever route or page calls them."""

import pytest

from housecall_core.schemas.accounts import Role
from housecall_server.accounts import service as account_service
from housecall_server.accounts.principal import Principal
from housecall_server.challenges import service as challenge_service
from housecall_server.errors import ForbiddenError
from housecall_server.moderation import service as moderation_service
from housecall_server.phases import service as phase_service
from housecall_server.submissions import service as submission_service
from housecall_server.teams import service as team_service
from tests.support.server_fixtures import on_sqlite
from tests.support.server_harness import TeamClient

pytestmark = on_sqlite


def test_services_reject_a_principal_without_the_required_role_or_scope(server):
    submission_id = TeamClient(server, "A").create_submission()
    team = Principal(role=Role.TEAM, audit_label="test", team_id=1)
    site = Principal(role=Role.SITE, audit_label="test", site_id=1)
    other_organizer = Principal(role=Role.ORGANIZER, audit_label="test", challenge_id=2)
    for use_case, principal, *arguments in [
        (account_service.invite_server_organizer, other_organizer),
        (challenge_service.invite_organizer, other_organizer, "c"),
        (challenge_service.invite_organizer, team, "c"),
        (team_service.replace_team_token, other_organizer, "c", "a"),
        (moderation_service.refund_submission, team, submission_id),
        (phase_service.withdraw_data_version, team, "c", "v1"),
        (submission_service.cancel_submission, site, submission_id),
    ]:
        with pytest.raises(ForbiddenError):
            use_case(server.context.unit_of_work, principal, *arguments)


def test_an_image_that_is_pruned_before_the_write_lock_is_taken_is_not_submitted(
    server, monkeypatch
):
    team = TeamClient(server, "A")
    resolve_image = submission_service._resolve_image

    def resolve_and_prune_image(*arguments):
        image_digest = resolve_image(*arguments)
        team.request_json("POST", "/api/me/storage/prune")
        return image_digest

    monkeypatch.setattr(submission_service, "_resolve_image", resolve_and_prune_image)
    assert team.post_submission().status_code == 404
    assert team.request_json("GET", "/api/submissions") == []


def test_an_image_whose_manifest_file_is_deleted_is_not_submitted(server):
    team = TeamClient(server, "A")
    server.context.blob_store.get_blob_path(team.push_image().digest).unlink()
    response = team.post_submission()
    assert (response.status_code, "Push it again" in response.text) == (404, True)
