"""`housecall predict ensemble`."""

import numpy as np
import pytest
from scipy.stats import rankdata
from sklearn.metrics import roc_auc_score

from tests.support.model_site import open_model_site
from tests.support.omop_factories import (
    CONDITION_TABLE,
    build_bleeding_records,
    build_question,
    build_record,
    write_export,
)

PERSON_IDS = np.arange(1, 401)
LABELS = PERSON_IDS % 3 == 0
# Each model's score is its own noisy signal, which is stored as one concept id for each person.
_INFER_SCRIPT_TEMPLATE = """
awk -F, 'NR == 1 {{ print "person_id,score" }}
    $3 >= {first_id} && $3 < {first_id} + 1000 {{ print $1 "," ($3 - {first_id}) / 1000 }}' \
    "$DATA_DIR/condition_occurrence.csv" > "$OUTPUT_DIR/predictions.csv"
"""


def test_the_approved_ensemble_combines_its_members(tmp_path, migrated_server_directory):
    rng = np.random.default_rng(0)
    signals = {
        first_id: (450 + 80 * (LABELS + rng.normal(size=len(LABELS)))).astype(int)
        for first_id in (1000, 2000, 3000)
    }
    records = build_bleeding_records(PERSON_IDS.tolist())
    for first_id, values in signals.items():
        records += [
            build_record(CONDITION_TABLE, number, first_id + value, number - 1)
            for number, value in zip(PERSON_IDS.tolist(), values.tolist(), strict=True)
        ]
    export = write_export(tmp_path / "export", records, is_minimal=True)
    question = build_question("split.evaluation_share = 0.7")
    with open_model_site(tmp_path, migrated_server_directory, runner="process") as site:
        site.release_export(export, question=question, for_dry_runs=True)
        version = site.release_export(export, question=question)
        for first_id in signals:
            site.submit_scripts(f"m{first_id}", _INFER_SCRIPT_TEMPLATE.format(first_id=first_id))
        site.run_worker()
        site.run_command("ensemble", "--send", input_text="y\n")
        board = site.server.anonymous_client.request_json("GET", "/api/challenges/c/leaderboard")
        # A later submission is no candidate, although it repeats a member.
        site.submit_scripts("late", _INFER_SCRIPT_TEMPLATE.format(first_id=1000))
        site.run_worker()
        rows, summary = site.predict("ensemble", export, tmp_path / "scores.csv")
        member_ids = [model["submission"] for model in summary["models"]]
        member_scores = [
            site.read_run_scores(number, version).sort("person_id") for number in member_ids
        ]
    assert len(member_ids) == board["ensemble"]["teams"] > 1
    assert set(member_ids) <= {1, 2, 3}
    assert rows["person_id"].to_list() == PERSON_IDS.tolist()
    scores, evaluation_indexes = (
        rows["score"].to_numpy(),
        member_scores[0]["person_id"].to_numpy() - 1,
    )
    if board["ensemble"]["method"] == "rank average":
        mean_ranks = np.mean([rankdata(member["score"]) for member in member_scores], axis=0)
        expected_scores = mean_ranks / (len(evaluation_indexes) + 1)
        assert scores[evaluation_indexes] == pytest.approx(expected_scores)
    else:
        expected_mean = LABELS[evaluation_indexes].mean()
        assert scores[evaluation_indexes].mean() == pytest.approx(expected_mean, abs=1e-3)
    best_member_auroc = max(roc_auc_score(LABELS, values) for values in signals.values())
    assert roc_auc_score(LABELS, scores) > best_member_auroc + 0.03
