"""From a CSV export to a released version, against DuckDB only reading and rewriting the files.

    python -m tests.benchmarks.release DIRECTORY [MILLIONS_OF_ROWS] [ROUNDS] [QUESTION...]

Each side is a fresh process; each time is a median. The rows are in no order. One question cuts at
a date in the middle of the records, and one at the last visit, which keeps nearly every row.
The data is released as real, so the time includes the pseudonyms and the hashes of the source.
"""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

import duckdb

from housecall_core.omop import CONCEPT_COLUMN_BY_TABLE, DATE_COLUMN_BY_TABLE, PRIMARY_TABLE_COLUMNS

TARGET_RATIO = 2
TARGET_GB = 4
ROWS_PER_PERSON = 100
ROW_SHARES = {
    "visit_occurrence": 0.14,
    "condition_occurrence": 0.2,
    "drug_exposure": 0.15,
    "procedure_occurrence": 0.1,
    "measurement": 0.3,
    "observation": 0.1,
}
# As in a real export, no concept occurs in two tables.
FIRST_CONCEPT_IDS = {
    table: 4_000_000 + 10_000 * index
    for index, table in enumerate(dict.fromkeys(["condition_occurrence", *ROW_SHARES, "person"]))
}
OUTCOME = {"table": "condition_occurrence", "concepts": list(range(4_000_010, 4_000_060))}
QUESTIONS = {
    "first test": {
        "index": {"table": "procedure_occurrence", "from": "2016-01-01"},
        "outcome": {**OUTCOME, "days": [1, 180]},
    },
    "last visit": {
        "index": {"table": "visit_occurrence", "record": "last"},
        "outcome": {**OUTCOME, "concepts": [4_000_050], "days": ["-inf", "inf"]},
    },
}


def build_column_sql(table, name, person_count):
    visits = int(ROW_SHARES["visit_occurrence"] * ROWS_PER_PERSON)
    sql_by_column = {
        "person_id": "person_index + 1",
        f"{table}_id": "i + 1",
        "year_of_birth": "1930 + hash(i) % 80",
        "value_as_number": "hash(i, 'value') % 2000 / 10",
        "days_supply": "30",
        # A third are discharge diagnoses, which a release compares with the open visits.
        "condition_status_concept_id": "if(hash(i) % 3 = 0, 32896, 32890)",
    }
    if table != "person":
        stem = CONCEPT_COLUMN_BY_TABLE[table].removesuffix("_concept_id")
        sql_by_column = {
            "visit_occurrence_id": f"person_index + 1 + {person_count} * (hash(i) % {visits})"
        } | sql_by_column
        sql_by_column |= dict.fromkeys(
            [f"{stem}_concept_id", f"{stem}_source_concept_id"], "concept"
        )
        sql_by_column |= {
            f"{stem}_source_value": "'C' || concept",
            DATE_COLUMN_BY_TABLE[table]: "day",
        }
    sql_by_suffix = {
        "_end_date": "day + 3",
        "_datetime": "day + INTERVAL (hash(i) % 86400) SECOND" if table != "person" else "NULL",
        "_type_concept_id": "32817",
        "_concept_id": "8500 + hash(i) % 3",
        "provider_id": "hash(i) % 5000",
    }
    return sql_by_column.get(name) or next(
        (v for k, v in sql_by_suffix.items() if name.endswith(k)), "NULL"
    )


def write_export(directory, rows):
    person_count = rows // ROWS_PER_PERSON
    directory.mkdir()
    for table, share in {"person": 1 / ROWS_PER_PERSON, **ROW_SHARES}.items():
        person_sql = (
            f"i % {person_count}"
            if table in ("person", "visit_occurrence")
            else f"hash(i, 1) % {person_count}"
        )
        columns = ", ".join(
            f"{build_column_sql(table, n, person_count)} AS {n}"
            for n in PRIMARY_TABLE_COLUMNS[table]
        )
        duckdb.execute(
            f"""COPY (SELECT {columns} FROM (
                SELECT i, {person_sql} AS person_index,
                    DATE '2010-01-01' + (hash(i, '{table}') % 3650)::INT AS day,
                    {FIRST_CONCEPT_IDS[table]}
                        + floor(9000 ** (hash(i, 'in {table}') % 10000 / 1e4))::INT AS concept
                FROM range({round(rows * share)}) AS numbers(i)
            )) TO '{directory / table}.csv'"""
        )


def rewrite_with_duckdb(export, output_directory):
    output_directory.mkdir()
    for path in export.iterdir():
        duckdb.execute(f"COPY (FROM read_csv('{path}')) TO '{output_directory / path.name}'")


def release_once(export, output_directory, question):
    # Imported here, so that the DuckDB process does not pay for them.
    from housecall_data.questions.schema import Question
    from housecall_worker.releases.service import ReleaseOptions, release_version
    from housecall_worker.store.site_store import SiteStore

    class StubServerClient:
        def register_version(self, *_, **__):
            pass

    version = release_version(
        export,
        store=SiteStore(output_directory),
        server_client=StubServerClient(),
        challenge="c",
        name=None,
        synthetic=False,
        for_dry_runs=False,
        log_progress=lambda line: print(f"    {line}", file=sys.stderr) if "%" in line else None,
        options=ReleaseOptions(
            question=Question.model_validate({"name": "q", **QUESTIONS[question]})
        ),
    )
    assert version.metadata.evaluation.cases
    assert version.metadata.pseudonymization


def measure_side(side, directory):
    """Return the seconds, processor seconds, peak memory in GB and bytes written of one side."""
    start = perf_counter()
    command = [sys.executable, "-m", "tests.benchmarks.release", "--side", side, directory]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    processor_seconds, peak = map(float, output.split()[-2:])
    seconds = perf_counter() - start
    written = get_csv_size_bytes(directory / "out")
    shutil.rmtree(directory / "out")
    os.sync()
    return seconds, processor_seconds, peak, written


def get_csv_size_bytes(directory):
    return sum(path.stat().st_size for path in directory.rglob("*.csv"))


def run_side(side, directory):
    if side == "DuckDB":
        rewrite_with_duckdb(directory / "export", directory / "out")
    else:
        release_once(directory / "export", directory / "out", side)
    usage = resource.getrusage(resource.RUSAGE_SELF)
    print("\n", usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9)


def main(parent, millions="10", round_count="3", *questions):
    with tempfile.TemporaryDirectory(dir=parent) as name:
        directory = Path(name)
        write_export(directory / "export", int(float(millions) * 1e6))
        os.sync()
        print(
            f"{millions} million rows, "
            f"{get_csv_size_bytes(directory / 'export') / 1e9:.2f} GB of CSV"
        )
        sides = ["DuckDB", *(questions or QUESTIONS)]
        results = [
            [measure_side(side, directory) for side in sides] for _ in range(int(round_count))
        ]
    medians = [[median(v) for v in zip(*runs, strict=True)] for runs in zip(*results, strict=True)]
    missed = False
    for side, (seconds, processor_seconds, peak, written) in zip(sides, medians, strict=True):
        ratio = seconds / medians[0][0]
        is_target_met = side == "DuckDB" or (ratio <= TARGET_RATIO and peak < TARGET_GB)
        missed |= not is_target_met
        print(
            f"{side:11} {seconds:7.1f} s {ratio:5.2f}x  "
            f"processor {processor_seconds:6.1f} s {processor_seconds / medians[0][1]:5.2f}x  "
            f"peak {peak:.2f} GB, "
            f"wrote {written / 1e9:.2f} GB{'' if is_target_met else '  MISSED'}"
        )
    return int(missed)


if __name__ == "__main__":
    if sys.argv[1] == "--side":
        run_side(sys.argv[2], Path(sys.argv[3]))
    else:
        sys.exit(main(*sys.argv[1:]))
