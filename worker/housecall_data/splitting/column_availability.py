"""The allow-list of columns: when each value is known, which decides whether a split has it.

A column that is not listed is blank in every split. docs/reference/contract.md repeats this list.
"""

from enum import Enum, auto


class Availability(Enum):
    """When the value of a column is known."""

    # Known on the record's date.
    AT_START = auto()
    # A date or datetime other than the record's date. It is known once it has passed.
    ON_OWN_DATE = auto()
    # Known on the record's end date. A record without an end date has not ended.
    AT_END = auto()
    # Known on the day after the record's end date. A discharge on the index date itself can reveal
    # an admission or a death.
    AFTER_END = auto()
    # Describes the person on the date of the export, which may be after the index date.
    AT_EXPORT = auto()
    # The id of a person, a row or a visit, which the writer assigns.
    ASSIGNED = auto()
    # An identifier in the hospital's own systems, or a reference to a table that no split has.
    NEVER = auto()


_COLUMN_NAMES = {
    "person": {
        Availability.ASSIGNED: "person_id",
        Availability.AT_START: """gender_concept_id year_of_birth month_of_birth day_of_birth
            birth_datetime race_concept_id ethnicity_concept_id gender_source_value
            gender_source_concept_id race_source_value race_source_concept_id
            ethnicity_source_value ethnicity_source_concept_id""",
        Availability.AT_EXPORT: "location_id provider_id care_site_id",
        Availability.NEVER: "person_source_value",
    },
    "observation_period": {
        Availability.ASSIGNED: "person_id observation_period_id",
        Availability.AT_START: "observation_period_start_date period_type_concept_id",
        Availability.ON_OWN_DATE: "observation_period_end_date",
    },
    "visit_occurrence": {
        Availability.ASSIGNED: "person_id visit_occurrence_id preceding_visit_occurrence_id",
        Availability.AT_START: """visit_concept_id visit_start_date admitting_source_concept_id
            admitting_source_value""",
        Availability.ON_OWN_DATE: "visit_start_datetime visit_end_date visit_end_datetime",
        # A visit's provider and care site are often those of the discharge. Its type can be
        # "still patient", which means that the visit had not ended on the date of the export.
        Availability.AT_END: """visit_type_concept_id provider_id care_site_id
            visit_source_concept_id""",
        Availability.AFTER_END: "discharge_to_concept_id discharge_to_source_value",
        Availability.NEVER: "visit_source_value",
    },
    "condition_occurrence": {
        Availability.ASSIGNED: "person_id condition_occurrence_id visit_occurrence_id",
        Availability.AT_START: """condition_concept_id condition_start_date
            condition_type_concept_id condition_status_concept_id provider_id
            condition_source_value condition_source_concept_id""",
        Availability.ON_OWN_DATE: """condition_start_datetime condition_end_date
            condition_end_datetime""",
        Availability.AT_END: "stop_reason condition_status_source_value",
        Availability.NEVER: "visit_detail_id",
    },
    "drug_exposure": {
        Availability.ASSIGNED: "person_id drug_exposure_id visit_occurrence_id",
        Availability.AT_START: """drug_concept_id drug_exposure_start_date drug_type_concept_id
            route_concept_id lot_number provider_id drug_source_value drug_source_concept_id
            route_source_value dose_unit_source_value""",
        Availability.ON_OWN_DATE: """drug_exposure_start_datetime drug_exposure_end_date
            drug_exposure_end_datetime verbatim_end_date""",
        Availability.AT_END: "stop_reason refills quantity days_supply sig",
        Availability.NEVER: "visit_detail_id",
    },
    "procedure_occurrence": {
        Availability.ASSIGNED: "person_id procedure_occurrence_id visit_occurrence_id",
        Availability.AT_START: """procedure_concept_id procedure_date procedure_type_concept_id
            modifier_concept_id quantity provider_id procedure_source_value
            procedure_source_concept_id modifier_source_value""",
        Availability.ON_OWN_DATE: "procedure_datetime",
        Availability.NEVER: "visit_detail_id",
    },
    "measurement": {
        Availability.ASSIGNED: "person_id measurement_id visit_occurrence_id",
        Availability.AT_START: """measurement_concept_id measurement_date measurement_time
            measurement_type_concept_id operator_concept_id value_as_number value_as_concept_id
            unit_concept_id range_low range_high provider_id measurement_source_value
            measurement_source_concept_id unit_source_value value_source_value""",
        Availability.ON_OWN_DATE: "measurement_datetime",
        Availability.NEVER: "visit_detail_id",
    },
    "observation": {
        Availability.ASSIGNED: "person_id observation_id visit_occurrence_id",
        Availability.AT_START: """observation_concept_id observation_date
            observation_type_concept_id value_as_number value_as_string value_as_concept_id
            qualifier_concept_id unit_concept_id provider_id observation_source_value
            observation_source_concept_id unit_source_value qualifier_source_value""",
        Availability.ON_OWN_DATE: "observation_datetime",
        Availability.NEVER: "visit_detail_id",
    },
    "device_exposure": {
        Availability.ASSIGNED: "person_id device_exposure_id visit_occurrence_id",
        Availability.AT_START: """device_concept_id device_exposure_start_date
            device_type_concept_id provider_id device_source_value device_source_concept_id""",
        Availability.ON_OWN_DATE: """device_exposure_start_datetime device_exposure_end_date
            device_exposure_end_datetime""",
        Availability.AT_END: "quantity",
        Availability.NEVER: "unique_device_id visit_detail_id",
    },
    # Deaths are labels. Only the training partition can have them, and they are not censored.
    "death": {
        Availability.ASSIGNED: "person_id",
        Availability.AT_START: """death_date death_datetime death_type_concept_id cause_concept_id
            cause_source_value cause_source_concept_id""",
    },
    # Only a ready split can have the remaining tables.
    "specimen": {
        Availability.ASSIGNED: "person_id specimen_id",
        Availability.AT_START: """specimen_concept_id specimen_type_concept_id specimen_date
            quantity unit_concept_id anatomic_site_concept_id disease_status_concept_id
            specimen_source_value unit_source_value anatomic_site_source_value
            disease_status_source_value""",
        Availability.ON_OWN_DATE: "specimen_datetime",
        Availability.NEVER: "specimen_source_id",
    },
    "note": {
        Availability.ASSIGNED: "person_id note_id visit_occurrence_id",
        Availability.AT_START: """note_date note_type_concept_id note_class_concept_id note_title
            note_text encoding_concept_id language_concept_id provider_id""",
        Availability.ON_OWN_DATE: "note_datetime",
        Availability.NEVER: "visit_detail_id note_source_value",
    },
    "payer_plan_period": {
        Availability.ASSIGNED: "person_id payer_plan_period_id",
        Availability.AT_START: """payer_plan_period_start_date payer_concept_id payer_source_value
            payer_source_concept_id plan_concept_id plan_source_value plan_source_concept_id
            sponsor_concept_id sponsor_source_value sponsor_source_concept_id""",
        Availability.ON_OWN_DATE: "payer_plan_period_end_date",
        Availability.AT_END: """stop_reason_concept_id stop_reason_source_value
            stop_reason_source_concept_id""",
        Availability.NEVER: "family_source_value",
    },
}
# The keys are the patient tables that a container can receive.
COLUMN_AVAILABILITY: dict[str, dict[str, Availability]] = {
    table: {name: availability for availability, names in groups.items() for name in names.split()}
    for table, groups in _COLUMN_NAMES.items()
}


def get_availability(table: str, column: str) -> Availability:
    return COLUMN_AVAILABILITY[table].get(column, Availability.NEVER)
