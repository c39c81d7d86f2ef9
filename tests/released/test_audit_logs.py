"""Edits to 0.3.0's audit logs are detected. `test_outputs` verifies the unedited logs."""


def test_edited_server_audit_log_fails_verification(installation):
    installation.query_database("UPDATE audit_entry SET actor = 'edited' WHERE number = 3")
    assert installation.run_json("audit verify", check=False)["intact"] is False


def test_edited_site_audit_log_fails_verification(installation):
    path = installation.home / "site/audit.jsonl"
    path.write_text(path.read_text().replace("worker-a", "worker-b", 1))
    assert installation.run_json("audit verify --site", check=False)["intact"] is False
