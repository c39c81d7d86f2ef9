"""Teams that submit the images of `minimal_images`, and the score that those images must get."""

import threading
import time
from contextlib import suppress

import httpx
import polars as pl
from sklearn.metrics import roc_auc_score

from tests.support.minimal_images import push_fake_image


class TeamClients:
    """Clients that keep a few submissions queued, and retry each request until it is served."""

    def __init__(self, stack, exit_stack, images_by_kind, plan):
        self.clients, self.kinds, self.ended = [], {}, {}
        self._images_by_kind, self._plan, self._owners = images_by_kind, plan, {}
        self.stop_event = threading.Event()
        for index in range(4):
            team = stack.add_team(f"Team {index}")
            self.clients.append(exit_stack.enter_context(stack.create_http_client(team)))
            for image in images_by_kind.values():
                push_fake_image(self.clients[-1], team.slug, image)

    def request_json(self, client, method, path, body=None):
        while not self.stop_event.is_set():
            with suppress(httpx.TransportError):
                response = client.request(method, path, json=body)
                # While the clock is behind, ended submissions count as unfinished (status 429).
                if not response.is_server_error and response.status_code != 429:
                    assert response.is_success, response.text
                    return response.json()
            time.sleep(0.3)
        raise TimeoutError

    def fetch_submission(self, submission_id):
        path = f"/api/submissions/{submission_id}"
        return self.request_json(self._owners[submission_id], "GET", path)

    def submit_all(self):
        for index, kind in enumerate(self._plan):
            self._wait_for_submissions(max_unfinished_count=4)
            client = self.clients[index % len(self.clients)]
            body = {"image": self._images_by_kind[kind].digest, "key": f"key-{index:08}"}
            submission_id = self.request_json(
                client, "POST", "/api/challenges/c/submissions", body
            )["id"]
            self.kinds[submission_id], self._owners[submission_id] = kind, client
        self._wait_for_submissions(max_unfinished_count=0)

    def _wait_for_submissions(self, *, max_unfinished_count):
        while len(unfinished_ids := self.kinds.keys() - self.ended.keys()) > max_unfinished_count:
            time.sleep(0.5)
            for submission_id in unfinished_ids:
                submission = self.fetch_submission(submission_id)
                if submission["state"] not in ("queued", "running"):
                    self.ended[submission_id] = submission


def read_person_table(split):
    return pl.read_csv(split / "evaluation/person.csv", infer_schema_length=None)


def compute_expected_auroc(split):
    """Return the AUROC of scoring by age, rounded as on a leaderboard."""
    labels = pl.read_csv(split / "evaluation/goldstandard.csv")
    joined = read_person_table(split).join(labels, on="person_id")
    return round(roc_auc_score(joined["status"], -joined["year_of_birth"]), 3)
