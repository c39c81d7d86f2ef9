"""The form for a challenge's rules."""

from html.parser import HTMLParser

from housecall_core.challenge_spec import ChallengeSpec
from tests.support.server_fixtures import on_sqlite
from tests.support.web_client import WebClient, extract_text

pytestmark = on_sqlite

NON_DEFAULT_RULES = {
    "name": "x",
    "title": "X",
    "description": "\nTwo\n  lines\n",
    "terms": "Be kind.\n",
    "takes_new_teams": False,
    "site": "north",
    "further_sites": ["south", "east"],
    "contract": "mortality",
    "auprc": "prroc",
    "open_dry_runs": True,
    "allow_gpu": True,
    "quota": {"day": 0, "week": 1, "total": 2},
    "limits": {
        "memory_mb": 64,
        "cpus": 1,
        "processes": 99,
        "seconds": 9,
        "disk_mb": 8,
        "log_mb": 7,
    },
    "analysis": {
        "subgroups": ["sex"],
        "age_bands": [40, 60],
        "period": "year",
        "threshold": 0.2,
        "prevalence": 0.01,
        "ensemble_teams": 3,
        "expected_sensitivity": 0.7,
        "interval_width": 0.2,
    },
    "phases": [
        {
            "name": "one",
            "opens": "2030-03-01T00:00:00+02:00",
            "closes": "2030-04-01T23:59:59Z",
            "quota": {"day": 0, "week": 2, "total": 3},
            "ladder": True,
        },
        {"name": "end", "closes": "2030-05-01T00:00:00Z", "final": True, "finalists": "best-ever"},
    ],
}


class FormValueParser(HTMLParser):
    """Collects the field values that a browser would post from a page."""

    def __init__(self, html):
        super().__init__()
        self.values, self._current_field_name = {}, None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        if tag == "input" and (attributes["type"] != "checkbox" or "checked" in attributes):
            self.values[attributes["name"]] = attributes["value"]
        elif tag in ("textarea", "select"):
            self._current_field_name = attributes["name"]
        elif tag == "option" and (
            "selected" in attributes or self._current_field_name not in self.values
        ):
            self.values[self._current_field_name] = attributes["value"]

    def handle_data(self, text):
        if self.lasttag == "textarea" and self._current_field_name not in self.values:
            self.values[self._current_field_name] = text.removeprefix("\n").replace("\n", "\r\n")


def fetch_rules(server, name):
    challenge = server.anonymous_client.request_json("GET", f"/api/challenges/{name}")
    return ChallengeSpec(**{key: challenge[key] for key in ChallengeSpec.model_fields})


def submit_rules_form(organizer, path, **overrides):
    return organizer.request(
        "POST", path, data=FormValueParser(organizer.get(path).text).values | overrides
    )


def test_saving_the_form_unchanged_keeps_every_rule(server):
    spec = ChallengeSpec(**NON_DEFAULT_RULES)
    for section in (spec, spec.quota, spec.limits, spec.analysis):
        assert section.model_fields_set == set(type(section).model_fields), (
            "a new rule needs a field"
        )
    server.organizer.request_json("POST", "/api/challenges", NON_DEFAULT_RULES)
    response = submit_rules_form(
        WebClient(server, "a").grant_organizer_role("x"), "/challenges/x/manage/rules"
    )
    assert (response.status_code, fetch_rules(server, "x")) == (303, spec)


def test_a_name_and_a_title_make_a_challenge_with_the_defaults(server):
    submit_rules_form(
        WebClient(server, "a").grant_organizer_role(), "/server/new", name="x", title="X"
    )
    assert fetch_rules(server, "x") == ChallengeSpec(name="x", title="X")


def test_phases_are_added_in_utc_and_removed(server):
    organizer, path = WebClient(server, "a").grant_organizer_role(), "/challenges/c/manage/rules"
    submit_rules_form(
        organizer, path, **{"phases.1.name": "open", "phases.1.closes": "2030-03-01T12:30"}
    )
    assert [str(phase.closes) for phase in fetch_rules(server, "c").phases] == [
        "2030-03-01 12:30:00+00:00"
    ]
    submit_rules_form(organizer, path, **{"phases.0.remove": "true"})
    assert fetch_rules(server, "c").phases == []


def test_a_rejected_form_names_the_cause_and_keeps_its_values(server):
    posted_values = {
        "name": "Not A Name",
        "title": "X",
        "description": "Long work",
        "allow_gpu": "true",
    }
    response = submit_rules_form(
        WebClient(server, "a").grant_organizer_role(), "/server/new", **posted_values
    )
    assert "name: use lower-case letters" in extract_text(response)
    assert FormValueParser(response.text).values.items() >= posted_values.items()
