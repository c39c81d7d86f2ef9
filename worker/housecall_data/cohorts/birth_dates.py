"""Derive each person's earliest possible date of birth."""

# Exports use 1900-01-01, 1899-12-30 and earlier dates as placeholders for an unknown date. No birth
# date is set earlier than this minimum, so a record with a placeholder date counts as before birth,
# even if the year of birth is missing or is itself a placeholder.
_MIN_BIRTH_DATE = "1900-01-02"


def build_birth_dates_query(person_rows_sql: str) -> str:
    """Return a query for `(person_id, birth_date)`, with one row for each person.

    An unknown day of birth counts as the first of the month. If the month is unknown, or the month
    or day is invalid, the date is January 1.
    """
    return f"""SELECT person_id, greatest(min(coalesce(
            try(make_date(
                year_of_birth,
                coalesce(month_of_birth, month(birth_datetime)),
                coalesce(day_of_birth, day(birth_datetime), 1)
            )),
            try(make_date(year_of_birth, 1, 1))
        )), DATE '{_MIN_BIRTH_DATE}') AS birth_date
        FROM {person_rows_sql} GROUP BY person_id"""
