"""Identify open visits, and the records that are written only when a visit ends.

A visit is open if it has not ended by the cutoff date. A retrospective record, such as a discharge
diagnosis or a billing code, is written after its visit ends but is often dated at the admission.
"""

from housecall_core.omop import ALL_TABLE_COLUMNS
from housecall_data.cohorts.predicates import build_in_sql

VISIT_TABLE = "visit_occurrence"
VISIT_ID_COLUMN = "visit_occurrence_id"
EMERGENCY_VISIT_CONCEPT_ID = 9203
RESOLVED_STATUS_CONCEPT_ID = 32906

_OUTPATIENT_VISIT_CONCEPT_ID = 9202
_EMERGENCY_AND_INPATIENT_VISIT_CONCEPT_ID = 262
# Emergency room visit, hospital emergency room, and emergency room critical care facility.
_EMERGENCY_SOURCE_CONCEPT_IDS = (EMERGENCY_VISIT_CONCEPT_ID, 8870, 581381)
# The assumed length of a visit that has no end date and is not an outpatient visit.
_ASSUMED_VISIT_DAYS = 90

# The types of record that are written during care. Every other type is retrospective.
_CONTEMPORANEOUS_TYPE_CONCEPT_IDS = (
    # The EHR types, except billing (32821), discharge (32823, 32824) and episode (32828).
    *(32817, 32818, 32819, 32820, 32822, 32825, 32826, 32827),
    *range(32829, 32843),
    # Lab, surveys and patient self-report.
    *(32856, 32851, 32862, 32883, 32865),
    # Vocabularies before 2020, for conditions: encounter diagnosis, problem list, chief complaint.
    *(32020, 38000245, 42894222),
    # For drugs: dispensed, prescribed, listed or administered.
    *range(38000175, 38000181),
    *(581373, 43542356, 43542357, 43542358),
    # For procedures, measurements, observations and devices: EHR orders, lab results, physical
    # examinations and other EHR records.
    *range(38000275, 38000281),
    *(5001, 44818701, 44818702, 44818704, 44818707),
)
# The statuses of a diagnosis that is made during care. Every other status is retrospective.
_CONTEMPORANEOUS_STATUS_CONCEPT_IDS = (
    *(32890, 32901, 32907, 4203942),  # Admission diagnosis.
    *(32904, 32905, 32910),  # Referral diagnosis.
    *(32899, 4033240, 32892),  # Preliminary diagnosis, and one to be confirmed by a procedure.
    *(32898, 32900),  # Postoperative and preoperative diagnosis.
)
_DEATH_STATUS_CONCEPT_IDS = (32891, 32894, 32895, 32897, 32911)
_DEATH_CERTIFICATE_TYPE_CONCEPT_ID = 32815


def build_is_open_sql(cutoff_date_sql: str) -> str:
    """Return a predicate for a visit that has not ended by the cutoff date, or has not started."""
    return f"""(coalesce(visit_end_date, visit_start_date
        + if(visit_concept_id = {_OUTPATIENT_VISIT_CONCEPT_ID}, 0, {_ASSUMED_VISIT_DAYS})
    ) > {cutoff_date_sql})"""


def build_is_open_emergency_sql(cutoff_date_sql: str) -> str:
    """Return a predicate for an open visit that began in the emergency room.

    If such a visit ends in an admission, the hospital recodes it with an inpatient concept. The
    predicate tests the visit's origin, and so it covers every inpatient concept.
    """
    concept_ids = (EMERGENCY_VISIT_CONCEPT_ID, _EMERGENCY_AND_INPATIENT_VISIT_CONCEPT_ID)
    return f"""({build_is_open_sql(cutoff_date_sql)} AND (
        {build_in_sql("visit_concept_id", concept_ids)}
        OR {build_in_sql("admitting_source_concept_id", _EMERGENCY_SOURCE_CONCEPT_IDS)}))"""


def build_is_retrospective_sql(table: str) -> str | None:
    """Return a predicate for retrospective records, or None if `table` does not refer to visits."""
    type_column = _find_type_column(table)
    if type_column is None:
        return None
    type_ids = (0, *_CONTEMPORANEOUS_TYPE_CONCEPT_IDS)
    by_type_sql = f"NOT {build_in_sql(f'coalesce({type_column}, 0)', type_ids)}"
    if table != "condition_occurrence":
        return by_type_sql
    # A status takes precedence over the type. A status with a source value but no concept could be
    # any status, so it counts as retrospective.
    return f"""CASE WHEN coalesce(condition_status_concept_id, 0) = 0
            AND condition_status_source_value ISNULL THEN {by_type_sql}
        ELSE NOT {build_in_sql("condition_status_concept_id", _CONTEMPORANEOUS_STATUS_CONCEPT_IDS)}
    END"""


def build_reveals_death_sql(table: str) -> str:
    """Return a predicate for a cause of death, or another record from a death certificate."""
    type_column = _find_type_column(table)
    if type_column is None:
        return "false"
    predicates = [build_in_sql(type_column, [_DEATH_CERTIFICATE_TYPE_CONCEPT_ID])]
    if table == "condition_occurrence":
        predicates.append(build_in_sql("condition_status_concept_id", _DEATH_STATUS_CONCEPT_IDS))
    return f"({' OR '.join(predicates)})"


def _find_type_column(table: str) -> str | None:
    """Return the type column of `table`, or None if its records do not refer to visits."""
    columns = ALL_TABLE_COLUMNS[table]
    if table == VISIT_TABLE or VISIT_ID_COLUMN not in columns:
        return None
    return next(name for name in columns if name.endswith("_type_concept_id"))
