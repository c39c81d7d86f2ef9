"""Write the files of a split for the samples in the workspace's `cohort` table."""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path

import polars as pl

from housecall_core.contract import EVALUATION_PARTITION, GOLD_STANDARD_FILE, TRAINING_PARTITION
from housecall_core.omop import ALL_TABLE_COLUMNS
from housecall_core.split_layout import INDEX_DATES_FILE, SAMPLES_FILE, format_batch_name
from housecall_data.readers.omop_export import OmopExport
from housecall_data.splitting.concept_counts import ConceptCounter
from housecall_data.splitting.layout import DICTIONARY_FILE
from housecall_data.splitting.numbering import (
    TRAINING_BATCH,
    NumberingOptions,
    create_numbered_cohort,
)
from housecall_data.splitting.partition_size import PartitionSize
from housecall_data.workspace import Workspace

_STAGED_CHUNK_ROW_COUNT = 1_000_000
PARTITION_PREDICATES = {TRAINING_PARTITION: "NOT evaluation", EVALUATION_PARTITION: "evaluation"}


class SplitWriter:
    """Writes a split. The constructor creates the workspace table `numbered_cohort`.

    Without `has_training`, every sample must be in the evaluation partition.
    """

    def __init__(
        self,
        workspace: Workspace,
        output_directory: Path,
        options: NumberingOptions,
        *,
        has_training: bool = True,
    ) -> None:
        self._workspace = workspace
        self._has_batches = options.has_batches
        self.output_directory = output_directory
        create_numbered_cohort(workspace, options)
        # `patient_id` is the `person_id` of the patient's first sample.
        self.samples = workspace.fetch_dataframe(
            """SELECT output_id AS person_id, source_person_id, index_date, batch, evaluation,
                status::INT AS status, first(output_id) OVER (
                    PARTITION BY source_person_id ORDER BY index_date
                ) AS patient_id
            FROM numbered_cohort ORDER BY output_id"""
        )
        evaluation_directory = output_directory / EVALUATION_PARTITION
        # The directories that inference mounts, by batch number.
        self.batch_directories = {1: evaluation_directory}
        if options.has_batches:
            self.batch_directories = {
                batch: evaluation_directory / format_batch_name(batch)
                for batch in self.samples.filter("evaluation")["batch"].unique().sort()
            }
        self._training_directory = output_directory / TRAINING_PARTITION
        self._directories = dict(self.batch_directories)
        if has_training:
            self._directories[TRAINING_BATCH] = self._training_directory
        for directory in (evaluation_directory, *self._directories.values()):
            directory.mkdir(parents=True, exist_ok=True)
            directory.chmod(0o755)
        self._concept_counter = ConceptCounter(workspace)

    def write_table(self, table: str, *partitions: str, chunks: Iterable[pl.DataFrame]) -> None:
        """Write `table` to `partitions` (by default, both), and count its concepts.

        The rows of `chunks` are sorted by their column `batch`, and all rows of a sample are in one
        chunk.
        """
        columns = ALL_TABLE_COLUMNS[table]
        paths = {
            batch: directory / f"{table}.csv"
            for batch, directory in self._directories.items()
            if (TRAINING_PARTITION if batch == TRAINING_BATCH else EVALUATION_PARTITION)
            in (partitions or PARTITION_PREDICATES)
        }
        for path in paths.values():
            path.write_bytes(f"{','.join(columns)}\n".encode())
        # A second thread writes one chunk while this thread sorts the next.
        with ThreadPoolExecutor(1) as pool:
            pending_write: Future[None] = pool.submit(lambda: None)
            for rows in chunks:
                pending_write.result()
                pending_write = pool.submit(_append_rows, rows, columns, paths)
                self._concept_counter.add_chunk(table, rows)
            pending_write.result()
        self._concept_counter.flush_table(table)

    def write_labels(self) -> dict[str, PartitionSize]:
        """Write each partition's gold standard, and return the sizes by partition name.

        With batches, also write `samples.csv`. The evaluation partition's gold standard, which no
        container receives, then has `patient_id`, so that scoring the file resamples patients.
        """
        sizes = {}
        for partition in PARTITION_PREDICATES:
            is_evaluation = partition == EVALUATION_PARTITION
            labels = self.samples.filter(evaluation=is_evaluation).drop_nulls("status")
            patient_columns = ["patient_id"] if self._has_batches and is_evaluation else []
            write_rows(
                self.output_directory / partition / GOLD_STANDARD_FILE,
                labels.select("person_id", "status", *patient_columns),
            )
            cases = labels.filter(status=1)
            size = PartitionSize(people=labels["patient_id"].n_unique(), cases=len(cases))
            if self._has_batches:
                size.samples, size.people_with_case = len(labels), cases["patient_id"].n_unique()
                size.batches = len(self.batch_directories) if is_evaluation else None
            sizes[partition] = size
        if self._has_batches:
            write_rows(
                self.output_directory / SAMPLES_FILE,
                self.samples.select("person_id", "source_person_id", "index_date"),
            )
        return sizes

    def write_index_dates(self) -> None:
        """Write `index_dates.csv` beside the tables. Only the training file has `patient_id`."""
        for batch, directory in self._directories.items():
            patient_columns = ["patient_id"] if batch == TRAINING_BATCH else []
            samples = self.samples.filter(batch=batch)
            write_rows(
                directory / INDEX_DATES_FILE,
                samples.select("person_id", "index_date", *patient_columns),
            )

    def write_dictionary(self, vocabulary: OmopExport) -> None:
        """Write the same data_dictionary.csv to both partitions.

        The file lists only the concepts of the training patients' first samples. It therefore
        depends neither on the evaluation partition nor on any later sample.
        """
        vocabulary.query_table(
            "concept",
            """CREATE OR REPLACE TEMP TABLE concept_names AS
            SELECT concept_id, min(concept_name) AS concept_name FROM @rows
            WHERE concept_id IN (SELECT concept_id FROM concept_counts) GROUP BY ALL""",
            columns=("concept_id", "concept_name"),
        )
        dictionary = self._workspace.fetch_dataframe(
            """SELECT concept_id, concept_name, "table"
            FROM concept_counts LEFT JOIN concept_names USING (concept_id)
            WHERE NOT evaluation AND value_id ISNULL AND is_in_first_sample ORDER BY ALL"""
        )
        write_rows(self._training_directory / DICTIONARY_FILE, dictionary)
        self.copy_to_batches(DICTIONARY_FILE)

    def copy_to_batches(self, file_name: str) -> None:
        """Copy a file of the training partition to each directory that inference mounts."""
        for directory in self.batch_directories.values():
            shutil.copyfile(self._training_directory / file_name, directory / file_name)

    def iterate_staged_chunks(self) -> Iterator[pl.DataFrame]:
        """Yield the rows of the workspace table `staged_rows`, in order."""
        for start in range(0, self._workspace.count_rows("staged_rows"), _STAGED_CHUNK_ROW_COUNT):
            yield self._workspace.fetch_dataframe(
                f"""SELECT *, if(evaluation, 1, {TRAINING_BATCH}) AS batch FROM staged_rows
                WHERE rowid >= {start} AND rowid < {start + _STAGED_CHUNK_ROW_COUNT}"""
            )


def write_rows(path: Path, rows: pl.DataFrame) -> None:
    with path.open("wb") as file:
        rows.write_csv(file)


def _append_rows(rows: pl.DataFrame, columns: Iterable[str], paths: Mapping[int, Path]) -> None:
    """Append `rows` to their batches' files. Polars formats CSV faster than DuckDB does."""
    formatted_rows = rows.with_columns(
        map(_format_datetimes, rows.select(pl.col(pl.Date, pl.Datetime)))
    )
    output_rows = formatted_rows.select(
        name if name in rows.columns else pl.lit(None).alias(name) for name in columns
    )
    start = 0
    for row_count, batch in rows["batch"].rle().struct.unnest().iter_rows():
        with paths[batch].open("ab") as file:
            output_rows.slice(start, row_count).write_csv(file, include_header=False)
        start += row_count


def _format_datetimes(values: pl.Series) -> pl.Series:
    """Format dates or datetimes as text. A lookup table takes half the time of `strftime`."""
    epoch_days = values.dt.date().to_physical()
    first_day, last_day = epoch_days.min(), epoch_days.max()
    # The lookup table has one entry for each day from `first_day` to `last_day`. It is used only if
    # that span, in days, is at most the length of `values`.
    if not (
        isinstance(first_day, int)
        and isinstance(last_day, int)
        and last_day - first_day <= len(epoch_days)
    ):
        return values.dt.strftime("%F" if values.dtype == pl.Date else "%F %T")
    dates = pl.int_range(first_day, last_day + 1, eager=True).cast(pl.Date)
    strings = dates.cast(pl.String)[epoch_days - first_day]
    if values.dtype != pl.Date:
        strings += _get_time_strings()[values.dt.epoch("s") % len(_get_time_strings())]
    return strings.alias(values.name)


@cache
def _get_time_strings() -> pl.Series:
    """Return " HH:MM:SS" for each second of a day."""
    return pl.time_range(interval="1s", eager=True).dt.strftime(" %T")
