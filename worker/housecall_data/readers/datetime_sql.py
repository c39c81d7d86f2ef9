"""SQL that parses dates and times in every spelling that has only one meaning.

A cast alone is too lenient: it reads 10-03-12 as the year 10, and it ignores text after a time,
such as PM. A time zone is dropped without converting the time, because the date of a record is its
local date.
"""

ISO_DATE_PATTERN = "[1-9][0-9]{3}-[0-9]{2}-[0-9]{2}"
ISO_DATETIME_PATTERN = ISO_DATE_PATTERN + "(?:[ T](?:[01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9])?"
# A cast reads these values correctly, and much faster than the general parser.
_CASTABLE_PATTERN = (
    ISO_DATE_PATTERN + r"(?:[ T]\d\d:\d\d:\d\d(?:\.\d+)?(?:Z| UTC|[+-]\d\d(?::\d\d)?)?)?"
)

_YEAR = r"[1-9]\d{3}"
_MONTH_NAME = "[A-Z]{3,9}"
_DATE_PATTERN = "|".join(
    (
        rf"{_YEAR}[-/. ]\d\d?[-/. ]\d\d?",
        rf"{_YEAR}\d{{4}}",
        rf"\d\d?\.\d\d?\.{_YEAR}",
        rf"\d\d?[-/ ]?{_MONTH_NAME}[-/ ]?{_YEAR}",
        rf"{_MONTH_NAME} +\d\d?,? {_YEAR}",
    )
)
# SAS puts a colon before the time, Oracle puts periods within it, and SQL Server puts a colon
# before the milliseconds. The groups are hours, minutes, seconds, and the A or P of AM or PM.
_TIME_PATTERN = (
    r"(?:[T:]|,? +)(\d\d?)[:.](\d\d?)(?:[:.](\d\d?)(?:[.,:]\d+)?)?"
    r"(?:[ \x{a0}\x{202f}]*([AP])\.? ?M\.?)?"
)
_ZONE_PATTERN = (
    r" *(?:Z|UTC|MSK|[A-Z]{2,3}T)?(?:[+-]\d\d?(?::?\d\d){0,2})?"
    r"(?:[ \[][A-Z]+(?:/[\w+-]+)+\]?)?"
)
_GENERAL_PATTERN = (
    rf"^\s*({_DATE_PATTERN})(?:{_TIME_PATTERN}{_ZONE_PATTERN}|Z| UTC|[+-]\d\d:\d\d)?\s*$"
)
# The parser rewrites a value as "<date>|<hours>:<minutes>:<seconds><suffix>". The date has spaces
# for separators. The suffix is AM or PM, or a bare M if the value has neither. Examples are
# "01 MAR 2020|9:30:00PM" and, with no time, "2020 3 1|::M". A value that does not match
# _GENERAL_PATTERN is not rewritten in this way, and so fits none of _FORMATS.
_DATE_FORMATS = (
    *("%d %m %Y", "%Y %m %d", "%Y%m%d"),
    *("%d %b %Y", "%d%b%Y", "%d %B %Y", "%b %d %Y", "%B %d %Y"),
)
_TIME_FORMATS = ("::M", "%H:%M:%SM", "%H:%M:M", "%I:%M:%S%p", "%I:%M:%p")
_FORMATS = [f"{date}|{time}" for date in _DATE_FORMATS for time in _TIME_FORMATS]


def build_datetime_parse_sql(sql_type: str) -> str:
    """Return a `ColumnType.parse_sql` template for `sql_type`, which is DATE or TIMESTAMP."""
    castable_pattern, general_pattern = (
        pattern.replace("{", "{{").replace("}", "}}")
        for pattern in (_CASTABLE_PATTERN, _GENERAL_PATTERN)
    )
    rewritten_sql = rf"regexp_replace(upper({{text}}), '{general_pattern}', '\1|\2:\3:\4\5M')"
    return f"""CASE
        WHEN regexp_full_match({{text}}, '{castable_pattern}') THEN TRY_CAST({{text}} AS {sql_type})
        ELSE try_strptime(
            regexp_replace({rewritten_sql}, '[-/., ]+', ' ', 'g'), {_FORMATS}
        )::{sql_type}
    END"""
