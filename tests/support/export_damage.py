"""A correct export with its question, and functions that each damage the pair in one way."""

import gzip
import random
from dataclasses import dataclass, field
from datetime import date

import polars as pl

from housecall_core.omop import CONCEPT_COLUMN_BY_TABLE, DATE_COLUMN_BY_TABLE
from tests.support.export_files import build_parquet
from tests.support.omop_factories import CONDITION_TABLE, DRUG_TABLE, get_date

PERSON_COUNT = 400
# Index dates end well before the export does, so that its exact end excludes no person.
LAST_INDEX_DAY = 250
LAST_DAY = 400
RECORD_TABLES = (DRUG_TABLE, CONDITION_TABLE, "measurement")
QUESTION_TOML = """name = "q"
[index]
table = "drug_exposure"
concepts = [100]
descendants = true
min_age = 18
[[exclude]]
table = "measurement"
concepts = [500]
value_at_least = 9
[outcome]
table = "condition_occurrence"
concepts = [200, 201]
days = [1, 90]
[hide]
concepts = [999]
source_text = ["secret"]
"""


@dataclass
class Export:
    """An export's tables and other files, and the inputs of `split_export`."""

    tables: dict[str, pl.DataFrame]
    files: dict[str, bytes | str] = field(default_factory=dict)
    question_toml: str = QUESTION_TOML
    as_of: date | None = None
    encoding: str = "utf-8"

    def list_files(self):
        return {f"{name}.csv": format_csv(rows) for name, rows in self.tables.items()} | self.files

    def cut_off_rows(self, table, rng):
        """Remove a random share of the table's rows, and return them."""
        rows = self.tables[table].sample(fraction=1, shuffle=True, seed=rng.randrange(1000))
        kept_count = round(len(rows) * rng.uniform(0.2, 0.8))
        self.tables[table] = rows[:kept_count]
        return rows[kept_count:]


def format_csv(rows, **options):
    return rows.write_csv(**{"datetime_format": "%F %T", **options})


def build_correct_export():
    rng = random.Random(0)
    records = {table: [] for table in RECORD_TABLES}
    for person_id in range(1, PERSON_COUNT + 1):
        index_day = rng.randint(0, LAST_INDEX_DAY)
        records[DRUG_TABLE].append((person_id, rng.choice([100, 101]), index_day))
        if rng.random() < 0.3:
            outcome_day = index_day + rng.choice([1, 90, rng.randint(1, 90)])
            records[CONDITION_TABLE].append((person_id, rng.choice([200, 201]), outcome_day))
        for table, concept_id in zip(RECORD_TABLES * 2, (7, 8, 500, 9, 999, 501), strict=True):
            records[table].append((person_id, concept_id, rng.randint(-100, LAST_DAY)))
    people = pl.DataFrame({"person_id": range(1, PERSON_COUNT + 1)})
    tables = {
        "person": people.with_columns(year_of_birth=1950 + pl.col("person_id") % 60),
        "observation_period": people.with_columns(
            observation_period_start_date=get_date(-100),
            observation_period_end_date=get_date(LAST_DAY),
        ),
        "concept_ancestor": pl.DataFrame(
            {"ancestor_concept_id": [100, 100], "descendant_concept_id": [100, 101]}
        ),
    }
    for table, rows in records.items():
        date_column, concept_column = DATE_COLUMN_BY_TABLE[table], CONCEPT_COLUMN_BY_TABLE[table]
        tables[table] = pl.DataFrame(
            [(person_id, concept_id, get_date(day)) for person_id, concept_id, day in rows],
            schema=["person_id", concept_column, date_column],
            orient="row",
        ).with_columns(
            pl.col(date_column).dt.combine(pl.time(21, 30)).alias(f"{date_column}time"),
            pl.Series(
                concept_column.replace("concept_id", "source_value"),
                rng.choices(["fièvre", "secret", '6" tip', None], k=len(rows)),
            ),
        )
    values = rng.choices([1.5, 9.5, None], weights=[6, 1, 1], k=len(tables["measurement"]))
    tables["measurement"] = tables["measurement"].with_columns(value_as_number=pl.Series(values))
    return Export(tables)


# Files.


def misname_part(export, rng):
    table = rng.choice(["person", *RECORD_TABLES])
    name = rng.choice(
        [
            *(f"{table} (2).csv", f"{table} - Copy.csv", f"{table}_2021_update.csv"),
            *(f"{table}.csv.1", f"new_{table}.csv", f"extra/{table}-b.txt", "extract.csv"),
            *(f"{table}.csv.bak", f"{table[:-1]}.csv", f".{table}.csv"),
        ]
    )
    export.files[name] = format_csv(export.cut_off_rows(table, rng))


def write_warehouse_parts(export, rng):
    table = rng.choice(["person", *RECORD_TABLES])
    parts = [export.cut_off_rows(table, rng), export.tables.pop(table)]
    name, encode = rng.choice(
        [
            ("{:012}", format_csv),
            ("{:06}_0", build_parquet),
            ("part-{:05}.gz.parquet", build_parquet),
            ("part-{:05}.csv.gz", lambda rows: gzip.compress(format_csv(rows).encode())),
        ]
    )
    export.files[f"{table}/_SUCCESS"] = ""
    for number, rows in enumerate(parts):
        export.files[f"{table}/{name.format(number)}"] = encode(rows)


def move_column_to_directory_names(export, rng):
    table, column = rng.choice(
        [
            ("measurement", "value_as_number"),
            (CONDITION_TABLE, "condition_concept_id"),
            ("person", "year_of_birth"),
        ]
    )
    parts = export.tables.pop(table).partition_by(column, as_dict=True, include_key=False)
    for (value,), rows in parts.items():
        text = "__HIVE_DEFAULT_PARTITION__" if value is None else value
        export.files[f"{table}/{column}={text}/part-0.parquet"] = build_parquet(rows)


def add_superseded_delta_file(export, rng):
    table = rng.choice(RECORD_TABLES)
    rows = export.tables.pop(table)
    export.files |= {
        f"{table}/part-0.parquet": build_parquet(rows.with_columns(pl.col("person_id").reverse())),
        f"{table}/part-1.parquet": build_parquet(rows),
        f"{table}/_delta_log/{0:020}.json": '{"add": {"path": "part-1.parquet"}}\n',
    }


def omit_table(export, rng):
    del export.tables[rng.choice(["person", "concept_ancestor", *RECORD_TABLES])]


def empty_table(export, rng):
    table = rng.choice(["person", "concept_ancestor", *RECORD_TABLES])
    export.tables[table] = export.tables[table].clear()


def omit_people(export, rng):
    export.cut_off_rows("person", rng)


def truncate_compressed_file(export, rng):
    table = rng.choice(RECORD_TABLES)
    content = gzip.compress(format_csv(export.tables.pop(table)).encode())
    export.files[f"{table}.csv.gz"] = content[: round(len(content) * rng.uniform(0.3, 0.9))]


# Spellings.


def write_tool_dialect(export, rng):
    """Write one table as R, SAS, Oracle, Spark or sqlcmd does."""
    table = rng.choice(RECORD_TABLES)
    rows = export.tables.pop(table)
    tool = rng.choice(["r", "sas", "oracle", "spark", "sqlcmd"])
    if tool == "r":
        content = format_csv(rows, null_value="NA", quote_style="non_numeric")
    elif tool == "sas":
        content = format_csv(rows, date_format="%d%b%Y", datetime_format="%d%b%Y:%T")
    elif tool == "oracle":
        content = format_csv(rows, date_format="%d-%b-%Y", datetime_format="%d-%b-%Y %I.%M.%S %p")
    elif tool == "spark":
        content = format_csv(rows).replace('6""', '6\\"')
    else:
        header, body = format_csv(rows, null_value="NULL").split("\n", 1)
        rule = ",".join("-" * len(name) for name in rows.columns)
        content = f"{header}\n{rule}\n{body}\n({len(rows)} rows affected)\n"
    export.files[f"{table}.csv"] = content


def write_other_formats(export, rng):
    table = rng.choice(RECORD_TABLES)
    options = rng.choice(
        [
            {"datetime_format": "%F %I:%M:%S %p"},
            {"date_format": "%m/%d/%Y"},
            {"date_format": "%d/%m/%Y"},
            {"date_format": "%y-%m-%d"},
            {"datetime_format": "%FT%T-05:00"},
            {"separator": ";", "decimal_comma": True},
            {"line_terminator": "\r\n", "include_bom": True},
        ]
    )
    export.files[f"{table}.csv"] = format_csv(export.tables.pop(table), **options)


def write_other_encoding(export, rng):
    """Encode every file, and give `--encoding` or forget it."""
    encoding = rng.choice(["latin-1", "utf-16"])
    export.files = {name: text.encode(encoding) for name, text in export.list_files().items()}
    export.encoding = rng.choice([encoding, "utf-8"])


# The question against the data.


def omit_needed_column(export, rng):
    table, column = rng.choice(
        [
            ("measurement", "value_as_number"),
            ("person", "year_of_birth"),
            (CONDITION_TABLE, "condition_concept_id"),
            ("concept_ancestor", "descendant_concept_id"),
        ]
    )
    rows = export.tables[table]
    export.tables[table] = rng.choice(
        [
            rows.drop(column),
            rows.rename({column: f"{column}1"}),
            rows.with_columns(pl.lit(None).alias(column)),
        ]
    )


def mistype_question(export, rng):
    original, replacement = rng.choice(
        [
            ("[200, 201]", "[200, 2011]"),
            ("[200, 201]", "[200, 501]"),
            ("[500]", "[5000]"),
            ("[999]", "[9999]"),
            ("[100]", "[1000]"),
            ('"secret"', '"secert"'),
            ('"condition_occurrence"', '"measurement"'),
            ("min_age", "minimum_age"),
        ]
    )
    export.question_toml = export.question_toml.replace(original, replacement)


def replace_vocabulary(export, _rng):
    export.tables["concept_ancestor"] += 5000


# Time.


def end_table_early(export, rng):
    """Let a table lag, perhaps with a few stray dates after its end."""
    table = rng.choice(RECORD_TABLES)
    rows, date_column = export.tables[table], DATE_COLUMN_BY_TABLE[table]
    last_date = get_date(rng.randint(100, LAST_INDEX_DAY - 30))
    stray_date = get_date(rng.choice([LAST_DAY, 30_000]))
    stray_rows = rows.tail(rng.choice([0, 1, 3])).with_columns(
        pl.lit(stray_date).alias(date_column)
    )
    export.tables[table] = pl.concat([rows.filter(pl.col(date_column) <= last_date), stray_rows])


def end_export_before_as_of_date(export, rng):
    last_date = get_date(rng.randint(100, LAST_INDEX_DAY))
    export.as_of = get_date(LAST_DAY)
    for table in RECORD_TABLES:
        is_included = pl.col(DATE_COLUMN_BY_TABLE[table]) <= last_date
        export.tables[table] = export.tables[table].filter(is_included)


def add_placeholder_index_records(export, rng):
    drugs = export.tables[DRUG_TABLE]
    placeholders = drugs.filter(drug_concept_id=100).head(rng.randint(1, 3))
    export.tables[DRUG_TABLE] = pl.concat(
        [drugs, placeholders.with_columns(drug_exposure_start_date=date(1900, 1, 1))]
    )


def write_zoned_datetimes_without_dates(export, rng):
    table = rng.choice(RECORD_TABLES)
    zone = rng.choice(["America/New_York", "Asia/Tokyo", "America/Los_Angeles"])
    rows = export.tables.pop(table).drop(DATE_COLUMN_BY_TABLE[table])
    zoned_rows = rows.with_columns(pl.col(pl.Datetime).dt.replace_time_zone(zone))
    export.files[f"{table}.parquet"] = build_parquet(zoned_rows)


def end_follow_up_early(export, rng):
    """Remove the later records of people who leave, and end their observation periods."""
    has_left = pl.col("person_id") % rng.randint(2, 4) == 0
    last_date = get_date(rng.randint(100, 200))
    is_observed = ~has_left | (pl.col("condition_start_date") <= last_date)
    export.tables[CONDITION_TABLE] = export.tables[CONDITION_TABLE].filter(is_observed)
    export.tables["observation_period"] = export.tables["observation_period"].with_columns(
        observation_period_end_date=pl.when(has_left)
        .then(last_date)
        .otherwise("observation_period_end_date")
    )
