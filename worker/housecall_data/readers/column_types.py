"""Column types, each with the SQL that parses it.

DuckDB's own casts guess at ambiguous text, so the format of each value is checked first.
"""

from dataclasses import dataclass, replace

from housecall_data.readers import advice
from housecall_data.readers.datetime_sql import (
    ISO_DATE_PATTERN,
    ISO_DATETIME_PATTERN,
    build_datetime_parse_sql,
)

# The spellings of a missing value, as SQL. SQL Server's bcp writes an empty string as one NUL byte.
_MISSING_TEXT_SQL = ("''", "'NULL'", r"'\N'", "'null'", "chr(0)")
# The spellings of a missing number or date, including those of R, SAS, NumPy and pandas. In a text
# column, only the spellings in _MISSING_TEXT_SQL mean a missing value.
_MISSING_NON_TEXT_SQL = (
    *("''", "'NULL'", r"'\N'", "'NA'", "'null'", "chr(0)"),
    *("'.'", "'nan'", "'-nan'", "'NaN'", "'NaT'", "'<NA>'", "'None'"),
)
# DuckDB evaluates an IN list with more items than this as a join, and the join is slower.
_MAX_IN_LIST_LENGTH = 4
# A score may be this far outside 0 to 1. That is four units in the last place of a 32-bit float.
_SCORE_TOLERANCE = 5e-7


@dataclass(frozen=True)
class ColumnType:
    """How to parse and describe the values of a column."""

    sql_type: str
    # SQL for the value of {text}, or NULL if it is invalid. It may also use the properties of the
    # file that `TableReader._build_parse_sql` supplies.
    parse_sql: str
    # Completes the error message "<value> is not ...".
    expected_description: str
    # Parquet types that need no parsing.
    native_parquet_types: tuple[str, ...] = ()
    # A regular expression for the values that are safe to cast: a plain cast either fails or gives
    # the same result as `parse_sql`. A CSV file whose values all match can take the fast path
    # (see `csv_fast_path`).
    canonical_pattern: str | None = None
    advice_rules: advice.AdviceRules = ()
    # The most common spellings come first.
    missing_values_sql: tuple[str, ...] = _MISSING_NON_TEXT_SQL

    def build_is_missing_sql(self, text_sql: str) -> str:
        """Return a predicate for whether `text_sql` spells a missing value."""
        return f"list_contains([{', '.join(self.missing_values_sql)}], trim({text_sql}))"

    def build_may_be_present_sql(self, text_sql: str) -> str:
        """Return a fast predicate that excludes only the common spellings of a missing value."""
        return f"{text_sql} NOT IN ({', '.join(self.missing_values_sql[:_MAX_IN_LIST_LENGTH])})"


@dataclass(frozen=True)
class Column:
    """A column to read. A `required` column must be present and have a value in every row."""

    name: str
    column_type: ColumnType
    required: bool = False
    aliases: tuple[str, ...] = ()
    # The datetime column from which a missing date or year is derived.
    fallback_column: Column | None = None


# A cast is too lenient: it rounds 3.5, and accepts 0x10 and 1_000. "3.000" is ambiguous, since it
# means three thousand in locales with a decimal comma. Scientific notation is accepted only if no
# digit can have been lost. There are two such cases. Either every digit is written (1.2345678e7),
# or the notation has fewer characters than the integer (1e+05, 36e6). R writes scientific notation
# in the second case. Values such as 1.23457e+06 and 1.23457E+11 may have been rounded, and are
# rejected.
ID = ColumnType(
    "BIGINT",
    r"""CASE
        WHEN TRY_CAST({text} AS BIGINT)::VARCHAR = {text} THEN TRY_CAST({text} AS BIGINT)
        WHEN regexp_full_match({text}, '\s*[+-]?[1-9]\d?\d?[.,]000\s*')
            AND ('{delimiter}' <> ',' OR contains({text}, ',')) THEN NULL
        WHEN regexp_full_match({text}, '\s*[+-]?\d+([.,]0*)?\s*')
            THEN TRY_CAST(split_part(replace({text}, ',', '.'), '.', 1) AS BIGINT)
        WHEN regexp_full_match({text}, '\s*-?(\d\.\d{{1,18}}|\d{{1,11}})[eE]\+?[01]?\d\s*')
            AND TRY_CAST({text} AS DECIMAL(38, 18)) = TRY_CAST({text} AS BIGINT)
            AND abs(TRY_CAST({text} AS DOUBLE)) < CASE
                WHEN length(regexp_extract({text}, '\.(\d+)', 1))
                    >= TRY_CAST(regexp_extract({text}, '[eE]\+?(\d+)', 1) AS INTEGER) THEN 2 ** 53
                WHEN length(trim({text})) < length(TRY_CAST({text} AS BIGINT)::VARCHAR) THEN 1e11
            END
            THEN TRY_CAST({text} AS BIGINT)
    END""",
    "an id: an integer of at most 64 bits, with all its digits and no separators",
    native_parquet_types=(
        "TINYINT",
        "SMALLINT",
        "INTEGER",
        "BIGINT",
        "UTINYINT",
        "USMALLINT",
        "UINTEGER",
    ),
    canonical_pattern="-?[0-9]+",
    advice_rules=advice.ID_ADVICE,
)
INTEGER = replace(ID, expected_description="an integer")

_DECIMAL_SQL = "coalesce(TRY_CAST({text} AS DOUBLE), TRY_CAST(replace({text}, ',', '.') AS DOUBLE))"
# In a value such as 2.500 or 2,500, the separator may mark decimals or thousands. The other values
# of the file decide whether the separator is a decimal mark (see `TableReader._find_decimal_mark`).
AMBIGUOUS_NUMBER_PATTERN = r"\s*[+-]?[1-9]\d?\d?[.,]\d\d\d\s*"
NUMBER = ColumnType(
    "DOUBLE",
    f"""CASE
        WHEN contains({{text}}, '_') THEN NULL
        WHEN (('{{decimal_mark}}' <> ',' AND contains({{text}}, ','))
                OR ('{{decimal_mark}}' <> '.' AND contains({{text}}, '.')))
            AND regexp_full_match({{text}}, '{AMBIGUOUS_NUMBER_PATTERN}') THEN NULL
        WHEN isfinite({_DECIMAL_SQL}) THEN {_DECIMAL_SQL}
    END""",
    "a number without thousands separators, or missing (empty or NULL)",
    canonical_pattern=r"-?[0-9]{1,20}(?:\.[0-9]+)?",
    advice_rules=advice.NUMBER_ADVICE,
)
SCORE = ColumnType(
    "DOUBLE",
    f"""CASE
        WHEN TRY_CAST({{text}} AS DOUBLE) BETWEEN 0 AND 1 AND NOT contains({{text}}, '_')
            THEN TRY_CAST({{text}} AS DOUBLE)
        WHEN {_DECIMAL_SQL} BETWEEN -{_SCORE_TOLERANCE} AND 1 + {_SCORE_TOLERANCE}
            AND NOT contains({{text}}, '_') THEN least(greatest({_DECIMAL_SQL}, 0), 1)
    END""",
    "a number from 0 to 1",
)
STATUS = ColumnType(
    "BOOLEAN",
    r"""CASE
        WHEN {text} = '0' THEN false
        WHEN {text} = '1' THEN true
        WHEN regexp_full_match({text}, '(?i)\s*(0([.,]0*)?(e\+0+)?|false)\s*') THEN false
        WHEN regexp_full_match({text}, '(?i)\s*(1([.,]0*)?(e\+0+)?|true)\s*') THEN true
    END""",
    "0 or 1",
)

DATE = ColumnType(
    "DATE",
    build_datetime_parse_sql("DATE"),
    "a date such as 2010-03-12",
    native_parquet_types=("DATE",),
    canonical_pattern=ISO_DATE_PATTERN,
    advice_rules=advice.DATE_ADVICE,
)
DATETIME = ColumnType(
    "TIMESTAMP",
    f"date_trunc('second', {build_datetime_parse_sql('TIMESTAMP')})",
    "a datetime such as 2010-03-12 21:30:00",
    canonical_pattern=ISO_DATETIME_PATTERN,
    advice_rules=advice.DATE_ADVICE,
)

_IS_MISSING_TEXT_SQL = f"list_contains([{', '.join(_MISSING_TEXT_SQL)}], trim({{text}}))"
FREE_TEXT = ColumnType(
    "VARCHAR",
    f"CASE WHEN NOT ({_IS_MISSING_TEXT_SQL} OR contains({{text}}, chr(0))) THEN {{text}} END",
    "valid text",
    advice_rules=advice.TEXT_ADVICE,
    missing_values_sql=_MISSING_TEXT_SQL,
)
# Two stray quotes turn the rows between them into one value, and the file is still valid CSV. So a
# value is rejected if it contains a line feed and at least as many delimiters as a whole row. A
# value with a NUL byte is also rejected, because an interrupted copy can leave NULs in place of
# rows.
TEXT = replace(
    FREE_TEXT,
    parse_sql=f"""CASE
        WHEN {{may_have_control_characters}} AND (
            contains({{text}}, chr(0))
            OR contains({{text}}, chr(10))
                AND len(split({{text}}, '{{delimiter}}')) >= {{column_count}}
        ) THEN NULL
        WHEN NOT (prefix({{text}}, ' ') OR suffix({{text}}, ' ')) THEN {{text}}
        WHEN NOT {_IS_MISSING_TEXT_SQL} THEN trim({{text}})
    END""",
)

PERSON_ID = Column("person_id", ID, required=True)
