"""Collects Housecall's observable behavior. The same code runs against 0.3.0 and in the tests."""

import csv
import hashlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx

from tests.released.installation import TIMEOUT_SECONDS

VERSIONS = ("v1", "v2")
RULE = {
    "criteria": [{"seen": "once", "place": "measurement", "term": "706163"}],
    "joined_by": "or",
    "text": "source",
    "true_positives": 12,
    "false_positives": 30,
}
SCHEMA_QUERY = """
    SELECT 'column ' || t.name || '.' || c.name FROM sqlite_master t, pragma_table_info(t.name) c
    WHERE t.type = 'table'
    UNION SELECT type || ' ' || name FROM sqlite_master WHERE name NOT LIKE 'sqlite%'
"""


def list_key_paths(value, path=""):
    """Return the sorted paths of all keys in a JSON value, such as `.entries[].name`."""
    paths = set()
    if isinstance(value, dict):
        for key, item in value.items():
            paths.update([f"{path}.{key}", *list_key_paths(item, f"{path}.{key}")])
    elif isinstance(value, list):
        for item in value:
            paths.update(list_key_paths(item, f"{path}[]"))
    return sorted(paths)


def list_schema_paths(schema, document, path):
    """Yield the key paths and enum values of a JSON Schema, resolving `$ref` in `document`."""
    if "$ref" in schema:
        target = document
        for key in schema["$ref"].split("/")[1:]:
            target = target[key]
        yield from list_schema_paths(target, document, path)
    yield from (f"{path}={value}" for value in schema.get("enum", ()))
    for key, child in schema.get("properties", {}).items():
        yield f"{path}.{key}"
        yield from list_schema_paths(child, document, f"{path}.{key}")
    for keyword, suffix in (("items", "[]"), ("additionalProperties", ".*")):
        if isinstance(schema.get(keyword), dict):
            yield from list_schema_paths(schema[keyword], document, path + suffix)
    for keyword in ("anyOf", "oneOf", "allOf"):
        for child in schema.get(keyword, ()):
            yield from list_schema_paths(child, document, path)


def list_operation_paths(operation, document):
    for parameter in operation.get("parameters", ()):
        if parameter["in"] != "path":
            yield f"{parameter['in']} {parameter['name']}"
    bodies = {"request": operation.get("requestBody", {})} | operation["responses"]
    for name, body in bodies.items():
        if name.startswith(("request", "2")):
            for content in body.get("content", {}).values():
                yield from list_schema_paths(content.get("schema", {}), document, f"{name} ")


def collect_api(url):
    """Return each operation's keys by method and path. Path parameter names are not sent."""
    document = httpx.get(f"{url}/api/openapi.json", timeout=TIMEOUT_SECONDS).json()
    return {
        f"{method.upper()} {re.sub(r'{[^}]*}', '{}', path)}": sorted(
            set(list_operation_paths(operation, document))
        )
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
    }


def collect_database_schema(installation):
    names = {name for (name,) in installation.query_database(SCHEMA_QUERY)}
    for (statement,) in installation.query_database("SELECT sql FROM sqlite_master"):
        constraints = re.findall(r'CONSTRAINT "?(\w+)', statement or "")
        names.update(f"constraint {name}" for name in constraints)
    return sorted(names)


def collect_interface(installation):
    """Return the names that clients and operators depend on. `installation` must be empty."""
    script = Path(__file__).with_name("introspect_cli.py")
    output = subprocess.check_output([sys.executable, "-P", script], env=installation.environment)
    cli = json.loads(output)
    with installation.run_server() as url:
        api = collect_api(url)
    settings_schema = cli["settings_schema"]
    return {
        "cli": cli["parameters"],
        "settings": sorted(set(list_schema_paths(settings_schema, settings_schema, ""))),
        "database": collect_database_schema(installation),
        "api": api,
    }


def collect_leaderboards(installation):
    return {name: installation.run_json(f"leaderboard --version {name}") for name in VERSIONS}


def collect_report(installation, version):
    report = installation.run_json(f"report --version {version} --out report-{version}")
    csv_columns = {
        path.name: next(csv.reader(path.read_text(encoding="utf-8").splitlines()), [])
        for path in sorted((installation.directory / f"report-{version}").rglob("*.csv"))
    }
    return report | {"files": dict.fromkeys(report["files"], True), "csv_columns": csv_columns}


def collect_profile(installation, source):
    path = installation.directory / "profile.json"
    path.unlink(missing_ok=True)
    installation.run_command(f"data profile {source}")
    profile = json.loads(path.read_bytes())
    del profile["about"]  # prose
    digest = hashlib.sha256(json.dumps(profile, sort_keys=True).encode()).hexdigest()
    return {"people": profile["people"], "born": str(profile["born"]), "sha256": digest}


def copy_split(installation):
    """Copy the data version v2 to `split`, in the layout that `data release` accepts."""
    split = installation.directory / "split"
    shutil.copytree(installation.home / "site/versions/admission/v2", split)
    (split / "version.json").unlink()
    (split / "goldstandard.csv").rename(split / "evaluation/goldstandard.csv")


def read_resample_digest(installation, submission_id):
    """Hash a submission's resampled AUROC on v2, which depends on that version's whole plan."""
    [(resamples,)] = installation.query_database(
        "SELECT auroc_resamples FROM score JOIN run ON run.id = run_id "
        "JOIN data_version v ON v.id = version_id WHERE v.name = 'v2' AND submission_id = ?",
        submission_id,
    )
    return hashlib.sha256(resamples).hexdigest()


def list_audit_keys(entries):
    """Return `ACTION` and `ACTION KEY_PATH` for every audit log entry.

    Which messages a worker sends depends on timing, so `collect_api` pins their keys instead.
    """
    return sorted(
        {
            f"{entry['action']} {path}".strip()
            for entry in entries
            for path in ("", *list_key_paths(entry))
            if not path.startswith(".details.message.")
        }
    )


def register_account(url, invitation_url):
    """Register, accept an organizer invitation and create a team, through the HTML forms."""
    terms_digest = hashlib.sha256(b"").hexdigest()
    forms = {
        "/register": {"name": "User A", "email": "a@example.org", "password": "fixture-0.3.0-a"},
        httpx.URL(invitation_url).path: {},
        "/challenges/admission/team": {"name": "Team C", "accepted": terms_digest},
    }
    with httpx.Client(base_url=url, timeout=TIMEOUT_SECONDS) as client:
        for path, fields in forms.items():
            page = client.get(path).text
            hidden_fields = dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', page))
            response = client.post(path, data=hidden_fields | fields)
            assert response.is_redirect, response.text


def collect_outputs(installation):
    """Read, then modify, the extracted fixture.

    Returns `values`, which are deterministic outputs, and `keys`, which are the key paths of
    outputs that hold timestamps, secrets or paths.
    """
    run_json, site_store = installation.run_json, installation.home / "site"
    values, outputs = {}, {}
    values["server audit log"] = run_json("audit verify")
    values["site audit log"] = run_json("audit verify --site")
    outputs["backup --site"] = backup = run_json("backup new-backup --site")
    values["data version warnings"] = backup["warnings"]
    copy_split(installation)
    values["split profile"] = collect_profile(installation, "split")
    values["export profile"] = collect_profile(installation, "split/training")
    [model] = site_store.glob("results/admission/v1/submission-1-*/trained/model")
    (model / "rule.json").write_text(json.dumps(RULE))
    values["rule"] = run_json("rule 1 --version v1")
    del values["rule"]["rule"]["in_words"]  # prose
    outputs["rule.json"] = json.loads((installation.directory / "rule.json").read_bytes())

    with installation.run_server("--with-worker", "--runner=process") as url:
        values["leaderboards"] = collect_leaderboards(installation)
        values["status"] = run_json("status")
        for submission in values["status"]["submissions"]:
            del submission["revision"]  # a cache validator, which any added key changes
        values["data list"] = run_json("data list")
        values["report"] = collect_report(installation, "v1")
        # The draft holds 0.3.0's hashes of the leaderboard and of the approval ledger.
        values["pending draft"] = run_json("report --send draft-report")
        ledger_path = site_store / "reports/admission/approved/v2.json"
        values["approval ledger"] = json.loads(ledger_path.read_bytes())

        outputs["submit"] = submission = run_json("submit --bundled starter")
        values["resample digest"] = read_resample_digest(installation, submission["id"])
        outputs["data release"] = run_json("data release split --synthetic --name v3 --rerun none")
        version_path = site_store / "versions/admission/v3/version.json"
        outputs["version.json"] = json.loads(version_path.read_bytes())
        outputs["organizer invite"] = invitation = run_json("organizer invite")
        register_account(url, invitation["url"])
        for command_line in ("team add Team-B", "team list", "site add site-b", "queue"):
            outputs[command_line] = run_json(command_line)
        installation.wait_until_idle()

    for name, flag in (("server audit log", ""), ("site audit log", "--site")):
        new_entries = run_json(f"audit export {flag}")[values[name]["entries"] :]
        outputs[name] = new_entries
    keys = {
        name: list_audit_keys(output) if name.endswith("audit log") else list_key_paths(output)
        for name, output in outputs.items()
    }
    return {"values": values, "keys": keys}
