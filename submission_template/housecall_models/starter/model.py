"""A first submission: logistic regression on age, sex and the number of distinct concepts."""

import os
import pickle
import sys
from pathlib import Path

import polars as pl
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

DATA_DIRECTORY = Path(os.environ.get("DATA_DIR", "/data"))
MODEL_PATH = Path(os.environ.get("MODEL_DIR", "/model")) / "model.pickle"
PREDICTIONS_PATH = Path(os.environ.get("OUTPUT_DIR", "/output")) / "predictions.csv"

# data_dictionary.csv lists the name of each concept id.
FEMALE_CONCEPT_ID = 8532
CONCEPT_COLUMN_BY_TABLE = {
    "condition_occurrence": "condition_concept_id",
    "drug_exposure": "drug_concept_id",
    "procedure_occurrence": "procedure_concept_id",
    "measurement": "measurement_concept_id",
}


def read_table(table: str, *numeric_columns: str) -> pl.DataFrame:
    """Read person_id and `numeric_columns`. An absent table is read as empty."""
    schema = {"person_id": pl.Int64} | dict.fromkeys(numeric_columns, pl.Float64)
    path = DATA_DIRECTORY / f"{table}.csv"
    try:
        path.stat()  # Path.exists would report an I/O error as an absent table.
    except FileNotFoundError:
        return pl.DataFrame(schema=schema)
    return pl.read_csv(path, columns=list(schema), schema_overrides=schema, infer_schema=False)


def features() -> pl.DataFrame:
    """Return one row for each patient in person.csv. Add your own columns here."""
    people = read_table("person", "year_of_birth", "gender_concept_id").select(
        "person_id",
        "year_of_birth",
        female=(pl.col("gender_concept_id") == FEMALE_CONCEPT_ID).cast(pl.Int8),
    )
    for table, concept_column in CONCEPT_COLUMN_BY_TABLE.items():
        concept_counts = (
            read_table(table, concept_column).unique().group_by("person_id").len(name=table)
        )
        # A left join keeps the patients without records, who also need a score.
        people = people.join(concept_counts, on="person_id", how="left")
        people = people.with_columns(pl.col(table).fill_null(0))
    return people.sort("person_id")


def train() -> None:
    people = features().join(
        read_table("goldstandard", "status"), on="person_id", maintain_order="left"
    )
    model = make_pipeline(
        SimpleImputer(keep_empty_features=True), StandardScaler(), LogisticRegression()
    )
    model.fit(people.drop("person_id", "status").to_numpy(), people["status"].to_numpy())
    MODEL_PATH.write_bytes(pickle.dumps(model))
    print(f"Trained on {len(people)} patients.")


def infer() -> None:
    people = features()
    model = pickle.loads(MODEL_PATH.read_bytes())
    scores = model.predict_proba(people.drop("person_id").to_numpy())[:, 1]
    people.select("person_id", score=scores).write_csv(PREDICTIONS_PATH)
    print(f"Scored {len(people)} patients.")


if __name__ == "__main__":
    {"train": train, "infer": infer}[sys.argv[1]]()
