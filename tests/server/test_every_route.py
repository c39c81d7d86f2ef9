"""Requests each route in every role. A route without a permission rule fails the test."""

import sqlite3
from contextlib import closing

import pytest
from fastapi.routing import iter_route_contexts

from tests.support.route_permissions import (
    ALL_ROLES,
    ALLOWED_ROLES_BY_ROUTE,
    ALLOWED_ROLES_BY_ROUTE_VARIANT,
    RoleClients,
)
from tests.support.web_client import WebClient

_PLACEHOLDER_VALUES = {
    "runs/{name}": "runs/RUN",
    "models/{name}": "models/SCOREDRUN",
    "{name}": "c",
    "{version}": "v1",
    "{site}": "local",
    "{slug}": "ours",
    "{reference}": "latest",
    "{repository:path}": "REPO",
    "{upload_id}": "ID",
    "{digest}": "DIGEST",
    "{secret}": "SECRET",
    "{number}": "N",
    "{submission_id}": "N",
}


@pytest.fixture
def settings(mail_settings):
    return mail_settings


def iterate_routes(app):
    for route in iter_route_contexts(app.routes):
        path = route.path
        for parameter, value in _PLACEHOLDER_VALUES.items():
            path = path.replace(parameter, value)
        for method in set(getattr(route, "methods", None) or ["GET"]) - {"HEAD"}:
            yield f"{method} {path}"


def dump_rows(database):
    """Return the rows, except those of the audit log, to which a background job appends."""
    return {row for row in database.iterdump() if "audit_" not in row}


def test_every_route_has_a_rule(server):
    assert set(iterate_routes(server.app)) == set(ALLOWED_ROLES_BY_ROUTE)


def test_each_route_serves_the_roles_in_its_rule_and_denies_the_others_without_a_write(
    server, inbox
):
    role_clients, mismatches = RoleClients(server, inbox), []
    allowed_roles_by_route = ALLOWED_ROLES_BY_ROUTE | ALLOWED_ROLES_BY_ROUTE_VARIANT
    with (
        closing(sqlite3.connect(server.database.sqlite_path, timeout=30)) as database,
        closing(sqlite3.connect(":memory:")) as snapshot,
    ):
        initial_rows = dump_rows(database)
        for route, allowed_roles in allowed_roles_by_route.items():
            mismatches += [
                (route, role)
                for role in ALL_ROLES - allowed_roles
                if not role_clients.is_denied(route, role)
            ]
        assert (mismatches, initial_rows ^ dump_rows(database)) == ([], set())
        database.backup(snapshot)
        for route, allowed_roles in allowed_roles_by_route.items():
            for role in allowed_roles:
                if role_clients.is_denied(route, role):
                    mismatches.append((route, role))
                if not route.startswith("GET"):
                    snapshot.backup(database)
    assert mismatches == []


@pytest.mark.parametrize("form", [{}, {"form_token": "guess"}, {"form_token": "é"}])
def test_no_form_works_without_its_token(server, inbox, form):
    admin = WebClient(server, "admin").verify_email(inbox).grant_organizer_role()
    for route in ALLOWED_ROLES_BY_ROUTE:
        if route.startswith("POST") and not route.startswith(("POST /api/", "POST /v2/")):
            response = admin.request("POST", route.split()[1].replace("/N", "/1"), data=form)
            assert (response.status_code, "The form is out of date" in response.text) == (
                403,
                True,
            ), route


def test_the_api_ignores_cookies_and_pages_ignore_tokens(server, inbox):
    admin = WebClient(server, "admin").verify_email(inbox).grant_organizer_role()
    assert admin.get("/api/organizers").status_code == 401
    assert server.organizer("GET", "/server").headers["location"] == "/sign-in?next=%2Fserver"
