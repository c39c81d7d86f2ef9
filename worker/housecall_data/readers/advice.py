"""Advice for an invalid value, chosen by how the value is spelt."""

import re

# Pairs of a regular expression for the start of a value, and the advice for such a value.
AdviceRules = tuple[tuple[str, str], ...]

ID_ADVICE: AdviceRules = (
    (
        r".*\?$",
        "The column's Parquet type cannot hold this id exactly. Export it as a 64-bit integer.",
    ),
    (
        r"[+-]?[\d.,]+[eE][+-]?\d+$",
        "Scientific notation may have rounded it. Export the column again from its source as "
        "integers, without saving it in a spreadsheet.",
    ),
    (r"[+-]?\d{1,3}([.,' ]\d{3})+$", "Export the column without thousands separators."),
)
NUMBER_ADVICE: AdviceRules = (
    (
        r"[+-]?\d{1,3}[.,]\d{3}$",
        "Its separator could mark either decimals or thousands. Export the file with commas "
        "between the columns, decimal points and no thousands separators.",
    ),
    (
        r"[<>≤≥]",
        "In the CDM, an operator belongs in operator_concept_id, and the text in "
        "value_source_value.",
    ),
)
DATE_ADVICE: AdviceRules = (
    (
        r"\d\d?[-/ ]\d\d?[-/ ]\d{4}",
        "The year must come first, or day and month could be swapped.",
    ),
    (
        r"\d\d?[-/ ]?[A-Za-z]{3,9}[-/ ]?\d\d(?!\d)",
        "A two-digit year could be in any century. Export four-digit years: in Oracle, set "
        "NLS_DATE_FORMAT and NLS_TIMESTAMP_FORMAT; in SAS, use the format DATE9. or DATETIME20.",
    ),
    (
        r"\d\d?[-/.]\d\d?[-/.]\d\d?(?!\d)",
        "Any of its numbers could be the year. Export a four-digit year, and put it first.",
    ),
    (
        r"(19|20)\d{10}(\d\d)?$",
        "Put a space after the date, and colons within the time.",
    ),
    (
        r"-?(\d{1,7}|\d{9,})(\.\d+)?$",
        "A count of days or seconds depends on its origin, which differs between Excel, SAS and "
        "Unix. Export the column with a date format.",
    ),
    (r"0\d{3}-", "A year before 1000 is a placeholder or a typing error. Correct or remove it."),
    (
        r"\d{4}[-/.]?\d\d?[-/.]?\d\d?",
        "Check that the day and the time exist, and that only AM, PM or a time zone follows them.",
    ),
)
TEXT_ADVICE: AdviceRules = (
    (
        r"(?s).*\x00",
        "It contains a NUL byte, so the file may be damaged. Export it again without NUL bytes.",
    ),
    (r"(?s).*\n", 'A stray quote (") appears to have merged several rows.'),
)


def find_advice(rules: AdviceRules, value: str) -> str:
    """Return the advice of the first rule that matches `value`, or the empty string."""
    return next((advice for pattern, advice in rules if re.match(pattern, value)), "")
