"""Populates a server with a busy challenge and an empty one, to check and view every page."""

from datetime import timedelta

import numpy as np

from tests.support.server_harness import START_TIME, TeamClient, build_scores
from tests.support.web_client import WebClient, set_team_status

RULES = {
    "title": "Admission after a positive COVID-19 test",
    "description": (
        "Who is admitted to hospital within 21 days of a positive SARS-CoV-2 test?\n\n"
        "Your model sees each patient's records up to the day of the test."
    ),
    "allow_gpu": True,
    "quota": {"day": 5, "week": 10},
    "phases": [
        {"name": "open", "closes": str(START_TIME + timedelta(days=40)), "quota": {"total": 30}},
        {"name": "final", "closes": str(START_TIME + timedelta(days=47)), "final": True},
    ],
}
TEAM_SCORES = {
    "Gradient Rounds": (0.842, 0.41),
    "Night Shift": (0.836, 0.44),
    "Ward Seven": (0.829, 0.39),
    "Bayes Watch": (0.791, 0.35),
    "Équipe Données de Santé et Apprentissage Statistique": (0.748, 0.31),
    "Triage": (0.741, 0.33),
}
BASELINE_SCORES = {"logistic": (0.736, 0.29), "age-sex": (0.631, 0.19)}
DRY_RUN_LOG = "Loading 8,000 patients\n\x1b[32mEpoch 1\x1b[0m loss 0.412\nEpoch 2 loss 0.371\n"
STAGE_USAGE = [
    {"stage": "train", "seconds": 1310, "memory_mb": 6200},
    {"stage": "infer", "seconds": 48.2, "memory_mb": 1900},
]


def _score_all_runs(server, scores_by_submission, seed):
    """Score every queued run with its submission's scores, plus noise unless `seed` is 3."""
    rng = np.random.default_rng(seed)
    for _ in range(len(scores_by_submission) + 1):
        while run := server.worker.claim_run():
            server.worker.send_heartbeat(run, starting=True, log={"number": 0, "text": DRY_RUN_LOG})
            noise = rng.normal(0, 0.02 if seed < 3 else 0, 2)
            auroc, auprc = scores_by_submission[run["submission"]] + noise
            server.worker.report_scores(run, auroc, auprc, seed=run["submission"], spread=0.012)
        server.advance_clock(minutes=30)


def populate_server(server):
    """Create the data, and return a (web client, path) pair for each page to view."""
    server.update_rules(**RULES).raise_for_status()
    member, newcomer = (
        WebClient(server, "member").create_team("Ward Seven"),
        WebClient(server, "newcomer"),
    )
    WebClient(server, "teammate").join_team(member)
    waiting_member = WebClient(server, "intern").join_team(member, approved=False)
    member.submit_form("/challenges/c/team/about", team_description="Clinicians and statisticians.")
    applicant = WebClient(server, "applicant").create_team("Late Arrivals")
    set_team_status(server, TeamClient(server, "Copycats").slug, "disqualified")
    organizer, visitor = (
        WebClient(server, "organizer").grant_organizer_role().grant_organizer_role("c"),
        WebClient(server),
    )
    member_team, scores_by_submission = member.create_team_client(), {}
    for name, scores in TEAM_SCORES.items():
        team = member_team if name == "Ward Seven" else TeamClient(server, name)
        submission_id = team.create_submission(
            description="Boosted trees on codes and recent lab values."
        )
        scores_by_submission[submission_id] = scores
    for model, scores in BASELINE_SCORES.items():
        body = {"bundled_model": model}
        submission = server.organizer.request_json("POST", "/api/challenges/c/submissions", body)
        scores_by_submission[submission["id"]] = scores
    for seed, version in enumerate([None, "v2", "v3"], start=1):
        if version:
            server.advance_clock(days=3)
            server.release_data_version(version)
        _score_all_runs(server, scores_by_submission, seed)
    failed_id = member_team.create_submission()
    run = server.worker.start_run("dry")
    server.worker.report_failure(
        run, "out_of_memory", log={"number": 0, "text": DRY_RUN_LOG}, usage=STAGE_USAGE[:1]
    )
    waiting_id = member_team.create_submission()
    run = server.worker.start_run("dry")
    server.worker.report_result(
        run, state="scored", scores=build_scores(0.8, 0.4), usage=STAGE_USAGE
    )
    server.worker.register_worker(gpus=2)

    empty_rules = {"name": "sepsis", "title": "Early warning of sepsis", "site": "north"}
    server.organizer.request_json("POST", "/api/challenges", empty_rules)
    member.create_team("Ward Seven", "sepsis")
    reset_path = server.organizer.request_json("POST", "/api/resets", {"email": newcomer.email})[
        "path"
    ]
    invitation_path = member.create_invitation()
    public_suffixes = ["", "/about", "/start", "/history", "/comparisons"]
    admin_suffixes = ["", "/teams", "/submissions", "/rules", "/access"]
    return [
        *[(visitor, f"/{path}") for path in ("", "register", "sign-in", "forgot", "nowhere")],
        *[
            (visitor, f"/challenges/{name}{path}")
            for name in ("c", "sepsis")
            for path in public_suffixes
        ],
        *[(visitor, path) for path in ("/challenges/c/entries/3", reset_path, invitation_path)],
        (visitor, "/challenges/c/comparisons?version=v1"),
        *[(newcomer, path) for path in ("/account", "/challenges/c/team", invitation_path)],
        *[(member, f"/challenges/{path}") for path in ("c", "c/start", "c/team", "sepsis/team")],
        *[
            (member, f"/submissions/{submission_id}")
            for submission_id in (3, failed_id, waiting_id)
        ],
        (member, "/account"),
        (waiting_member, "/challenges/c/team"),
        (applicant, "/challenges/c/team"),
        (applicant, "/challenges/c/start"),
        *[
            (organizer, f"/challenges/{name}/manage{path}")
            for name in ("c", "sepsis")
            for path in admin_suffixes
        ],
        *[(organizer, path) for path in ("/server", "/server/new", "/submissions/3")],
    ]
