"""Readers, baselines and assertions for tests of synthetic data."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict

from housecall_core.omop import CONCEPT_COLUMN_BY_TABLE, PRIMARY_TABLE_COLUMNS
from housecall_core.profile import PROFILED_TABLES
from housecall_data.profiling.service import compute_dataset_counts
from housecall_data.workspace import open_workspace
from housecall_worker.egress.profile import build_profile

PARTITIONS = ("training", "evaluation")


def run_housecall(*arguments, **environment):
    command = [sys.executable, "-m", "housecall_cli", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def hash_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {
        path.relative_to(directory): hashlib.sha256(path.read_bytes()).digest() for path in files
    }


def read_table(directory, table):
    if (directory / f"{table}.parquet").exists():
        return pl.read_parquet(directory / f"{table}.parquet")
    data_types = {
        name: pl.Int64 for name in PRIMARY_TABLE_COLUMNS.get(table, ()) if name.endswith("_id")
    }
    data_types |= dict.fromkeys(("value_as_number", "range_low", "range_high"), pl.Float64)
    data_types |= {
        name: pl.String
        for name in PRIMARY_TABLE_COLUMNS.get(table, ())
        if name.endswith("source_value")
    }
    return pl.read_csv(
        directory / f"{table}.csv", try_parse_dates=True, schema_overrides=data_types
    )


def read_both_partitions(split_directory, table):
    return pl.concat(
        [read_table(split_directory / partition, table) for partition in PARTITIONS],
        how="vertical_relaxed",
    )


def compute_profile(source_path):
    with TemporaryDirectory() as scratch, open_workspace(Path(scratch)) as workspace:
        return build_profile(compute_dataset_counts(source_path, workspace))


def build_baseline_features(split_directory):
    """Return features and labels: age, sex, and log counts of concepts with 1% prevalence."""
    people = read_both_partitions(split_directory, "goldstandard").join(
        read_both_partitions(split_directory, "person"), on="person_id"
    )
    people = people.sort("person_id").with_row_index("row")
    records = pl.concat(
        read_both_partitions(split_directory, table).select(
            "person_id", concept=CONCEPT_COLUMN_BY_TABLE[table]
        )
        for table in PROFILED_TABLES
    )
    counts = (
        records.group_by("person_id", "concept")
        .len()
        .filter(pl.len().over("concept") >= len(people) / 100)
        .join(people.select("person_id", "row"), on="person_id")
    )
    column = counts["concept"].rank("dense") - 1
    codes = sparse.csr_array(
        (np.log1p(counts["len"].to_numpy()), (np.int32(counts["row"]), np.int32(column))),
        shape=(len(people), column.max() + 1),
    )
    age_sex = people.select(
        (1970 - pl.col("year_of_birth")) / 10, pl.col("gender_concept_id") == 8532
    )
    features = sparse.hstack([codes, age_sex.to_numpy().astype(float)], format="csr")
    return features, people["status"].to_numpy()


def compute_logistic_auroc(features, labels):
    """Return a cross-validated AUROC, since one partition has few cases of the rare disease."""
    model = LogisticRegression(alpha=20, max_iter=1000)
    folds = StratifiedKFold(3, shuffle=True, random_state=0)
    scores = cross_val_predict(model, features, labels, cv=folds, method="decision_function")
    return roc_auc_score(labels, scores)


def compute_chance_margin(labels):
    """Return 3.5 standard errors of the AUROC of random scores."""
    cases = np.sum(labels)
    return 3.5 * np.sqrt(len(labels) / (12 * cases * (len(labels) - cases)))


def assert_keys_resolve(directory):
    people = read_table(directory, "person")["person_id"]
    visits = read_table(directory, "visit_occurrence").select("person_id", "visit_occurrence_id")
    for table in PRIMARY_TABLE_COLUMNS:
        rows = read_table(directory, table)
        assert tuple(rows.columns) == PRIMARY_TABLE_COLUMNS[table]
        key = "person_id" if table == "death" else f"{table}_id"
        assert rows[key].n_unique() == len(rows), table
        assert rows["person_id"].is_in(people.implode()).all(), table
        if "visit_occurrence_id" in rows:
            linked = rows.drop_nulls("visit_occurrence_id")
            assert linked.join(visits, on=visits.columns, how="anti").is_empty(), table


def assert_dates_within_lifetime(directory):
    lifetimes = read_table(directory, "person").select(
        "person_id", born=pl.col("birth_datetime").dt.date()
    )
    deaths = read_table(directory, "death").select(
        "person_id", died=pl.col("death_date").cast(pl.Date)
    )
    lifetimes = lifetimes.join(deaths, on="person_id", how="left")
    for table in PRIMARY_TABLE_COLUMNS:
        rows = read_table(directory, table).join(lifetimes, on="person_id")
        dates = [
            name for name in PRIMARY_TABLE_COLUMNS[table] if name.endswith(("_date", "_datetime"))
        ]
        days = [pl.col(name).cast(pl.Date) for name in dates if rows[name].count()]
        for day in days:
            outside = (day < pl.col("born")) | (day > pl.col("died")) | (day < days[0])
            assert rows.filter(outside).is_empty(), table


def assert_required_fields_are_filled(directory, shared_data):
    path = shared_data / "omop-spec" / "OMOP_CDMv5.3_Field_Level.csv"
    spec = pl.read_csv(path, encoding="utf8-lossy", infer_schema=False)
    omop_tables = {*PRIMARY_TABLE_COLUMNS, "concept", "concept_ancestor"}
    for table in {path.stem for path in directory.iterdir()} & omop_tables:
        rows = read_table(directory, table)
        fields = spec.filter(pl.col("cdmTableName").str.to_lowercase() == table)
        assert set(rows.columns) == set(fields["cdmFieldName"])
        for name, required, data_type in fields["cdmFieldName", "isRequired", "cdmDatatype"].rows():
            assert required not in ("Yes", "TRUE") or not rows[name].null_count(), name
            if (limit := data_type.removeprefix("varchar(").removesuffix(")")).isdigit():
                assert not (rows[name].cast(pl.String).str.len_chars() > int(limit)).any(), name
            elif data_type == "integer" and rows[name].count():
                assert rows[name].abs().max() < 2**31, name
