import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from housecall_stats.analysis.calibration import fit_calibration

RNG = np.random.default_rng(0)
LABELS = RNG.random(300) < 0.3
SCORES_BY_FILE = {"noise.csv": RNG.random(300), "good.csv": (RNG.random(300) + LABELS / 2) / 2}
SCORES_BY_FILE["copy.csv"] = SCORES_BY_FILE["good.csv"]


@pytest.fixture
def run_score(tmp_path):
    def write_csv(name, column, values):
        rows = "".join(f"{person_id},{value}\n" for person_id, value in enumerate(values))
        (tmp_path / name).write_text(f"person_id,{column}\n{rows}")

    write_csv("gold.csv", "status", LABELS.astype(int))
    for name, scores in SCORES_BY_FILE.items():
        write_csv(name, "score", scores)
    write_csv("bad.csv", "score", [0.5, "nan"])

    def run_command(*arguments):
        command = [Path(sys.executable).with_name("housecall"), "score", "--gold", "gold.csv"]
        return subprocess.run([*command, *arguments], cwd=tmp_path, capture_output=True, text=True)

    return run_command


def test_json_has_unrounded_scores_in_rank_order_with_names_as_given(run_score):
    entries = json.loads(run_score("noise.csv", "./good.csv", "copy.csv", "--json").stdout)[
        "entries"
    ]
    assert [
        (entry["name"], entry["rank"], entry["tie_group"], entry["bayes_factor"])
        for entry in entries
    ] == [
        ("./good.csv", 1, 1, 1),
        ("copy.csv", 2, 1, 1),
        ("noise.csv", 3, 2, "inf"),
    ]
    for entry in entries:
        scores = SCORES_BY_FILE[Path(entry["name"]).name]
        for metric, reference in (("auroc", roc_auc_score), ("auprc", average_precision_score)):
            assert abs(entry[metric] - reference(LABELS, scores)) < 1e-12
            low, high = entry[f"{metric}_ci"]
            assert low < entry[metric] < high


def test_seed_changes_only_the_intervals_and_prroc_only_the_auprc(run_score):
    def get_entry(*options):
        return json.loads(run_score("good.csv", "--json", *options).stdout)["entries"][0]

    default_entry = get_entry()
    for options, expected_keys in (
        (["--seed", "1"], {"auroc_ci", "auprc_ci"}),
        (["--auprc", "prroc"], {"auprc", "auprc_ci"}),
    ):
        entry = get_entry(*options)
        assert {key for key in entry if entry[key] != default_entry[key]} == expected_keys


def test_table_lists_the_best_model_first(run_score):
    table = run_score("noise.csv", "good.csv").stdout
    assert table.index("good.csv") < table.index("noise.csv")
    assert f"{roc_auc_score(LABELS, SCORES_BY_FILE['good.csv']):.3f}" in table


def test_invalid_file_fails_with_its_row_and_prints_no_leaderboard(run_score):
    result = run_score("good.csv", "bad.csv", "--json")
    assert (result.returncode, result.stdout) == (1, "")
    assert "bad.csv, row 3, column score: 'nan'" in result.stderr
    assert "Traceback" not in result.stderr


def test_threshold_adds_clinical_metrics_to_each_model(run_score):
    arguments = ["noise.csv", "good.csv", "--threshold", "0.5"]
    for entry in json.loads(run_score(*arguments, "--json").stdout)["entries"]:
        expected = (SCORES_BY_FILE[entry["name"]][LABELS] >= 0.5).mean()
        assert entry["clinical"]["sensitivity"] == pytest.approx(expected)
        scores = SCORES_BY_FILE[entry["name"]]
        gains = np.where(LABELS, 1, -1) * (scores >= 0.5)
        assert entry["clinical"]["net_benefit"] == pytest.approx(gains.mean())
        calibration = fit_calibration(LABELS, scores)
        assert entry["calibration"]["slope"] == pytest.approx(calibration.slope.value)
        assert entry["calibration"]["intercept"] == pytest.approx(calibration.intercept.value)
    assert "good.csv, at a threshold of 0.5" in run_score(*arguments).stdout


def test_importing_the_command_does_not_load_numba_or_duckdb():
    """The command overlaps those imports with other work, which its benchmark depends on."""
    program = "import sys, housecall_cli.commands.score; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"numba", "duckdb"}.intersection(module_names)
