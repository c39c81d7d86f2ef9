"""The OMOP table and column names that several packages use."""

# PATIENT_TABLES and REFERENCE_TABLES are the only tables that a data version may contain and expose
# to a container.
PATIENT_TABLES = (
    "person",
    "observation_period",
    "visit_occurrence",
    "visit_detail",
    "condition_occurrence",
    "condition_era",
    "drug_exposure",
    "drug_era",
    "dose_era",
    "procedure_occurrence",
    "measurement",
    "observation",
    "device_exposure",
    "specimen",
    "note",
    "payer_plan_period",
    "death",
)
REFERENCE_TABLES = (
    "data_dictionary",
    "concept",
    "concept_ancestor",
    "concept_relationship",
    "location",
    "care_site",
    "provider",
)

# The columns of OMOP CDM 5.3. person_id is moved to the front, because models expect it to be the
# first column.
PRIMARY_TABLE_COLUMNS: dict[str, tuple[str, ...]] = {
    "person": (
        "person_id",
        "gender_concept_id",
        "year_of_birth",
        "month_of_birth",
        "day_of_birth",
        "birth_datetime",
        "race_concept_id",
        "ethnicity_concept_id",
        "location_id",
        "provider_id",
        "care_site_id",
        "person_source_value",
        "gender_source_value",
        "gender_source_concept_id",
        "race_source_value",
        "race_source_concept_id",
        "ethnicity_source_value",
        "ethnicity_source_concept_id",
    ),
    "observation_period": (
        "person_id",
        "observation_period_id",
        "observation_period_start_date",
        "observation_period_end_date",
        "period_type_concept_id",
    ),
    "visit_occurrence": (
        "person_id",
        "visit_occurrence_id",
        "visit_concept_id",
        "visit_start_date",
        "visit_start_datetime",
        "visit_end_date",
        "visit_end_datetime",
        "visit_type_concept_id",
        "provider_id",
        "care_site_id",
        "visit_source_value",
        "visit_source_concept_id",
        "admitting_source_concept_id",
        "admitting_source_value",
        "discharge_to_concept_id",
        "discharge_to_source_value",
        "preceding_visit_occurrence_id",
    ),
    "condition_occurrence": (
        "person_id",
        "condition_occurrence_id",
        "condition_concept_id",
        "condition_start_date",
        "condition_start_datetime",
        "condition_end_date",
        "condition_end_datetime",
        "condition_type_concept_id",
        "condition_status_concept_id",
        "stop_reason",
        "provider_id",
        "visit_occurrence_id",
        "visit_detail_id",
        "condition_source_value",
        "condition_source_concept_id",
        "condition_status_source_value",
    ),
    "drug_exposure": (
        "person_id",
        "drug_exposure_id",
        "drug_concept_id",
        "drug_exposure_start_date",
        "drug_exposure_start_datetime",
        "drug_exposure_end_date",
        "drug_exposure_end_datetime",
        "verbatim_end_date",
        "drug_type_concept_id",
        "stop_reason",
        "refills",
        "quantity",
        "days_supply",
        "sig",
        "route_concept_id",
        "lot_number",
        "provider_id",
        "visit_occurrence_id",
        "visit_detail_id",
        "drug_source_value",
        "drug_source_concept_id",
        "route_source_value",
        "dose_unit_source_value",
    ),
    "procedure_occurrence": (
        "person_id",
        "procedure_occurrence_id",
        "procedure_concept_id",
        "procedure_date",
        "procedure_datetime",
        "procedure_type_concept_id",
        "modifier_concept_id",
        "quantity",
        "provider_id",
        "visit_occurrence_id",
        "visit_detail_id",
        "procedure_source_value",
        "procedure_source_concept_id",
        "modifier_source_value",
    ),
    "measurement": (
        "person_id",
        "measurement_id",
        "measurement_concept_id",
        "measurement_date",
        "measurement_datetime",
        "measurement_time",
        "measurement_type_concept_id",
        "operator_concept_id",
        "value_as_number",
        "value_as_concept_id",
        "unit_concept_id",
        "range_low",
        "range_high",
        "provider_id",
        "visit_occurrence_id",
        "visit_detail_id",
        "measurement_source_value",
        "measurement_source_concept_id",
        "unit_source_value",
        "value_source_value",
    ),
    "observation": (
        "person_id",
        "observation_id",
        "observation_concept_id",
        "observation_date",
        "observation_datetime",
        "observation_type_concept_id",
        "value_as_number",
        "value_as_string",
        "value_as_concept_id",
        "qualifier_concept_id",
        "unit_concept_id",
        "provider_id",
        "visit_occurrence_id",
        "visit_detail_id",
        "observation_source_value",
        "observation_source_concept_id",
        "unit_source_value",
        "qualifier_source_value",
    ),
    "device_exposure": (
        "person_id",
        "device_exposure_id",
        "device_concept_id",
        "device_exposure_start_date",
        "device_exposure_start_datetime",
        "device_exposure_end_date",
        "device_exposure_end_datetime",
        "device_type_concept_id",
        "unique_device_id",
        "quantity",
        "provider_id",
        "visit_occurrence_id",
        "visit_detail_id",
        "device_source_value",
        "device_source_concept_id",
    ),
    "death": (
        "person_id",
        "death_date",
        "death_datetime",
        "death_type_concept_id",
        "cause_concept_id",
        "cause_source_value",
        "cause_source_concept_id",
    ),
}

# The columns of the remaining tables, which a ready split may also contain.
_SECONDARY_TABLE_COLUMNS = {
    "visit_detail": """person_id visit_detail_id visit_detail_concept_id visit_detail_start_date
        visit_detail_start_datetime visit_detail_end_date visit_detail_end_datetime
        visit_detail_type_concept_id provider_id care_site_id visit_detail_source_value
        visit_detail_source_concept_id admitting_source_value admitting_source_concept_id
        discharge_to_source_value discharge_to_concept_id preceding_visit_detail_id
        visit_detail_parent_id visit_occurrence_id""",
    "condition_era": """person_id condition_era_id condition_concept_id condition_era_start_date
        condition_era_end_date condition_occurrence_count""",
    "drug_era": """person_id drug_era_id drug_concept_id drug_era_start_date drug_era_end_date
        drug_exposure_count gap_days""",
    "dose_era": """person_id dose_era_id drug_concept_id unit_concept_id dose_value
        dose_era_start_date dose_era_end_date""",
    "specimen": """person_id specimen_id specimen_concept_id specimen_type_concept_id specimen_date
        specimen_datetime quantity unit_concept_id anatomic_site_concept_id
        disease_status_concept_id specimen_source_id specimen_source_value unit_source_value
        anatomic_site_source_value disease_status_source_value""",
    "note": """person_id note_id note_date note_datetime note_type_concept_id note_class_concept_id
        note_title note_text encoding_concept_id language_concept_id provider_id
        visit_occurrence_id visit_detail_id note_source_value""",
    "payer_plan_period": """person_id payer_plan_period_id payer_plan_period_start_date
        payer_plan_period_end_date payer_concept_id payer_source_value payer_source_concept_id
        plan_concept_id plan_source_value plan_source_concept_id sponsor_concept_id
        sponsor_source_value sponsor_source_concept_id family_source_value stop_reason_concept_id
        stop_reason_source_value stop_reason_source_concept_id""",
    "data_dictionary": "concept_id concept_name table",
    "concept": """concept_id concept_name domain_id vocabulary_id concept_class_id standard_concept
        concept_code valid_start_date valid_end_date invalid_reason""",
    "concept_ancestor": """ancestor_concept_id descendant_concept_id min_levels_of_separation
        max_levels_of_separation""",
    "concept_relationship": """concept_id_1 concept_id_2 relationship_id valid_start_date
        valid_end_date invalid_reason""",
    "location": "location_id address_1 address_2 city state zip county location_source_value",
    "care_site": """care_site_id care_site_name place_of_service_concept_id location_id
        care_site_source_value place_of_service_source_value""",
    "provider": """provider_id provider_name npi dea specialty_concept_id care_site_id year_of_birth
        gender_concept_id provider_source_value specialty_source_value specialty_source_concept_id
        gender_source_value gender_source_concept_id""",
}
ALL_TABLE_COLUMNS = PRIMARY_TABLE_COLUMNS | {
    table: tuple(names.split()) for table, names in _SECONDARY_TABLE_COLUMNS.items()
}

# The main concept column of each table that a question can refer to.
CONCEPT_COLUMN_BY_TABLE = {
    "visit_occurrence": "visit_concept_id",
    "condition_occurrence": "condition_concept_id",
    "drug_exposure": "drug_concept_id",
    "procedure_occurrence": "procedure_concept_id",
    "measurement": "measurement_concept_id",
    "observation": "observation_concept_id",
    "device_exposure": "device_concept_id",
    "death": "cause_concept_id",
}

# The column that gives a record's date. In each table, this is the first `*_date` column.
DATE_COLUMN_BY_TABLE = {
    table: next(name for name in ALL_TABLE_COLUMNS[table] if name.endswith("_date"))
    for table in PATIENT_TABLES
    if table != "person"
}
