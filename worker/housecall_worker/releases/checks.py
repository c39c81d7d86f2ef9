"""The checks that can reject a release, whether its source is an OMOP export or a split."""

from collections.abc import Iterable

import polars as pl

from housecall_core.contract import EVALUATION_PARTITION, TRAINING_PARTITION
from housecall_core.disclosure import MIN_CELL_COUNT
from housecall_core.errors import InputError
from housecall_data.cohorts.predicates import build_in_sql
from housecall_data.splitting.service import SplitSummary
from housecall_data.workspace import Workspace
from housecall_worker.store.data_version import DataVersion
from housecall_worker.store.pseudonyms import read_pseudonym_ledger
from housecall_worker.store.site_store import SiteStore
from housecall_worker.store.source_ids import PATIENT_LIST_FILES, read_patients

_MAX_LISTED_CONCEPT_COUNT = 10

# These queries read the workspace tables that `housecall_data.splitting.concept_counts` describes.
_CLASS_COUNTS_SQL = """SELECT evaluation, count(*) FILTER (status) AS case_total,
    count(*) FILTER (NOT status) AS non_case_total FROM {} GROUP BY ALL"""
# Counts the sampled cases and non-cases who have each text value of a concept. For numeric values,
# every distinct value is a cut-off: the query counts the cases and non-cases at or below the
# cut-off, and those at or above it.
_VALUE_COUNTS_SQL = r"""WITH value_counts AS (
        SELECT concept_id, "table", evaluation, field, text, number,
            count(*) FILTER (status) AS cases, count(*) FILTER (NOT status) AS non_cases
        FROM sampled_values JOIN sampled_people USING (person_id) GROUP BY ALL
    )
    SELECT concept_id, "table", evaluation, cases, non_cases,
        format(' with the {} "{}"', field, regexp_replace(text[:40], '\pC', ' ', 'g')) AS qualifier
    FROM value_counts WHERE text NOTNULL
    UNION ALL SELECT concept_id, "table", evaluation, sum(cases) OVER beyond_cut_off,
        sum(non_cases) OVER beyond_cut_off, format(' with a number of {} or {}', number, side)
    FROM value_counts, (VALUES ('less', 1), ('more', -1)) AS sides(side, direction)
    WHERE number NOTNULL
    WINDOW beyond_cut_off AS (
        PARTITION BY concept_id, "table", evaluation, side ORDER BY number * direction
    )"""


def check_min_class_counts(summary: SplitSummary) -> None:
    """Raise InputError unless each partition has `MIN_CELL_COUNT` patients of each class.

    A patient with several samples counts as a case if any of those samples is a case.
    """
    sizes = {TRAINING_PARTITION: summary.training, EVALUATION_PARTITION: summary.evaluation}
    for partition, size in sizes.items():
        case_count = size.case_patient_count
        non_case_count = size.people - case_count
        if min(case_count, non_case_count) < MIN_CELL_COUNT:
            counts = (
                f"{case_count} cases and {non_case_count} non-cases"
                if size.samples is None
                else f"{case_count} patients with a case and {non_case_count} without"
            )
            exclusions = "".join(
                f" Left out, {reason}: {count:,}."
                for reason, count in summary.exclusion_counts.items()
            )
            raise InputError(
                f"The {partition} partition has {counts}. "
                f"It needs {MIN_CELL_COUNT} of each, or scores would describe single patients."
                f"{exclusions}"
            )


def check_label_leakage(workspace: Workspace, *, accepted_concept_ids: Iterable[int]) -> None:
    """Raise InputError if one concept nearly determines the label.

    The concepts in `accepted_concept_ids` are exempt. Every other concept is tested alone, and with
    each coded value, text value and numeric cut-off. A concept leaks the label if, in either
    partition, one of these conditions holds:

    - Its rates among cases and non-cases differ by at least 0.8, so it has an AUROC of 0.9.
    - At least half of the cases and at most 2% of the non-cases have the concept. In addition, the
      cases who have it number at least `MIN_CELL_COUNT`, and are at least 95% of all who have it.
    """
    leaks = workspace.db.execute(
        f"""WITH totals AS ({_CLASS_COUNTS_SQL.format("cohort")}),
        sample_totals AS ({_CLASS_COUNTS_SQL.format("sampled_people")}),
        rates AS (
            SELECT concept_id, "table", coalesce(' with the value ' || value_id, '') AS qualifier,
                evaluation, cases / case_total AS case_rate,
                (people - cases) / non_case_total AS non_case_rate
            FROM concept_counts JOIN totals USING (evaluation)
            UNION ALL SELECT concept_id, "table", qualifier, evaluation, cases / case_total,
                non_cases / non_case_total
            FROM ({_VALUE_COUNTS_SQL}) JOIN sample_totals USING (evaluation)
        )
        SELECT concept_id, "table", qualifier, case_rate, non_case_rate, evaluation
        FROM rates JOIN totals USING (evaluation)
        WHERE NOT {build_in_sql("concept_id", accepted_concept_ids)} AND (
            abs(case_rate - non_case_rate) >= 0.8 OR (
                round(case_rate * case_total) >= {MIN_CELL_COUNT} AND case_rate >= 0.5
                AND round(case_rate * case_total) >= 19 * round(non_case_rate * non_case_total)
                AND non_case_rate <= 0.02
            )
        )
        QUALIFY row_number() OVER (
            PARTITION BY concept_id
            ORDER BY abs(case_rate - non_case_rate) DESC, length(qualifier), qualifier
        ) = 1
        ORDER BY abs(case_rate - non_case_rate) DESC, concept_id"""
    ).fetchall()
    if not leaks:
        return
    listed_leaks = leaks[:_MAX_LISTED_CONCEPT_COUNT]
    lines = ["Each of these concepts nearly determines the label:"]
    for concept_id, table, qualifier, case_rate, non_case_rate, is_evaluation in listed_leaks:
        partition = EVALUATION_PARTITION if is_evaluation else TRAINING_PARTITION
        lines.append(
            f"  {concept_id} in {table}{qualifier}: {case_rate:.0%} of cases and "
            f"{non_case_rate:.0%} of non-cases in the {partition} partition"
        )
    if unlisted_count := len(leaks) - len(listed_leaks):
        lines.append(f"  and {unlisted_count:,} more")
    example_id = leaks[0][0]
    lines.append(
        f"Remove one with --hide {example_id} or, if a model may fairly use it, keep it with "
        f"--accept {example_id}. A question can list them under [hide] and accept."
    )
    raise InputError("\n".join(lines))


def check_source_is_not_pseudonymized(staged_version: DataVersion, store: SiteStore) -> None:
    """Raise InputError if at least half of the source's ids are pseudonyms of one challenge.

    Such a source was copied from a real data version. The other checks recognize patients by their
    source ids, so they would mistake the copied patients for new patients.
    """
    source_ids = _read_demographics(staged_version).select("person_id")
    for challenge in sorted({version.challenge for version in store.list_versions()}):
        ledger = read_pseudonym_ledger(store.get_pseudonym_ledger_path(challenge))
        if len(source_ids.join(ledger, on="person_id", how="semi")) >= len(source_ids) / 2:
            raise InputError(
                f"The source's person ids are pseudonyms of the challenge {challenge}, so the "
                "source is a copy of real data from the site store. Release the original export "
                "or split, which has the source's ids."
            )


def check_synthetic_flag_consistency(staged_version: DataVersion, store: SiteStore) -> None:
    """Raise InputError if the same patients would be both real and synthetic data in `store`."""
    for stored_version in store.list_versions():
        is_synthetic = stored_version.metadata.synthetic
        if is_synthetic == staged_version.metadata.synthetic:
            continue
        if _has_same_patients(stored_version, staged_version):
            raise InputError(
                f"These people were released as {'synthetic' if is_synthetic else 'real'} data, in "
                f"{stored_version.directory}. A split cannot be both real and synthetic, because "
                "participants can read the logs of runs on synthetic data."
            )


def _has_same_patients(stored_version: DataVersion, staged_version: DataVersion) -> bool:
    if stored_version.is_purged:
        # Only the hashes of a purged version's files remain.
        return not _get_patient_list_hashes(stored_version).isdisjoint(
            _get_patient_list_hashes(staged_version)
        )
    # Unrelated data sets can share person ids, but few of those ids will have the same date of
    # birth and sex in both data sets. The versions therefore have the same patients only if at
    # least half of the shared ids match in this way.
    shared_people = _read_demographics(stored_version).join(
        _read_demographics(staged_version), on="person_id"
    )
    is_match = pl.col("demographics") == pl.col("demographics_right")
    matches = shared_people.filter(is_match)["demographics"]
    return len(matches) >= len(shared_people) / 2 and matches.n_unique() >= MIN_CELL_COUNT


def _get_patient_list_hashes(version: DataVersion) -> set[str]:
    """Return the hashes that `PATIENT_LIST_FILES` have, or would have, with the source's ids."""
    metadata = version.metadata
    pseudonymization = metadata.pseudonymization
    hashes = pseudonymization.source_id_hashes if pseudonymization else metadata.source_id_hashes
    return {(hashes or metadata.files)[name] for name in PATIENT_LIST_FILES}


def _read_demographics(version: DataVersion) -> pl.DataFrame:
    """Return each source id, with the date of birth and sex as one string in `demographics`."""
    demographics = pl.concat_str(
        "^.*_of_birth$", "gender_concept_id", separator=" ", ignore_nulls=True
    )
    people = read_patients(version)
    return people.select("person_id", demographics=demographics).unique("person_id")
