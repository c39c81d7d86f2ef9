"""No request causes a server error. Schemathesis generates the API requests."""

import re

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis.generation import GenerationMode

from housecall_server.accounts import tokens
from tests.support.route_permissions import ALLOWED_ROLES_BY_ROUTE, RoleClients
from tests.support.server_harness import ServerHarness, TeamClient

EXAMPLE_COUNT = 8


def test_no_request_gets_a_server_error(server):
    team = TeamClient(server, "A")
    server.submit_and_score(team)
    team.create_submission()
    run = server.worker.start_run("dry")
    clients_by_tag = {"public": server.anonymous_client, "participants": team, "sites": server.site}
    valid_parameters = {"name": "c", "slug": "a", "version": "v1", "submission_id": 1, "number": 1}
    schema = schemathesis.openapi.from_dict(
        server.anonymous_client.request_json("GET", "/api/openapi.json")
    )
    operations = [result.ok() for result in schema.get_all_operations()]
    # Writes go last, and revocations after them, so that earlier requests find the data.
    operations.sort(
        key=lambda operation: (
            operation.method != "get",
            operation.path.endswith(("token", "withdraw")),
        )
    )
    statuses = []

    def fuzz_operation(operation, mode):
        client = clients_by_tag.get(operation.tags[0], server.organizer)

        @settings(
            max_examples=EXAMPLE_COUNT, suppress_health_check=HealthCheck, phases=[Phase.generate]
        )
        @given(operation.as_strategy(mode))
        def send_request(case):
            parameters = valid_parameters | ({"name": run["run"]} if "/runs/" in case.path else {})
            if len(statuses) % 4:
                case.path_parameters = {
                    name: parameters.get(name, value)
                    for name, value in case.path_parameters.items()
                }
            case.query.pop("wait", None)
            headers = {"Authorization": f"Bearer {client.token}"}
            response = case.call(base_url=server.url, headers=headers)
            statuses.append(response.status_code)
            assert response.status_code < 500, case.as_curl_command()

        send_request()

    for operation in operations:
        fuzz_operation(operation, GenerationMode.POSITIVE)
        if operation.body or operation.query:
            fuzz_operation(operation, GenerationMode.NEGATIVE)
    assert sum(status < 300 for status in statuses) > len(operations) * 2


@pytest.fixture
def server_with_mail(settings, mail_settings):
    mail_values = mail_settings.model_dump(include={"smtp_url", "mail_from", "public_url"})
    with ServerHarness(settings.model_copy(update=mail_values)).run_server() as server:
        server.create_default_challenge()
        yield server


def test_no_form_or_url_of_a_page_gets_a_server_error(server_with_mail, inbox):
    role_clients = RoleClients(server_with_mail, inbox)
    user = role_clients.web_clients["participant"].grant_organizer_role()
    form = {"form_token": user.csrf_token, "accepted": tokens.compute_sha256_hex("")}
    field_names = "name email title password old_password image description key token_name standing"
    field_names += " team_description bundled_model dry_run_only quota.day phases.0.closes"
    field_names += " approved dry_runs_only"
    query_names = "version site start before team after next done"
    page_routes = [
        route.split()
        for route in ALLOWED_ROLES_BY_ROUTE
        if not re.search("/api/|/v2/|out$|leave$", route)
    ]
    for invalid_value in ("", "\0", "9" * 30, "-1", "%ED%A0%80", "x" * 20_000):
        for method, path in page_routes:
            data = (
                form | dict.fromkeys(field_names.split(), invalid_value)
                if method == "POST"
                else None
            )
            query = (
                dict.fromkeys(query_names.split(), invalid_value[:100]) if method == "GET" else {}
            )
            response = user.request(
                method, role_clients.resolve_path(path), data=data, params=query
            )
            assert response.status_code < 500, (method, path, invalid_value[:30])
