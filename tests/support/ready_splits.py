"""Write small ready splits by hand, and rewrite them as a release does."""

import csv

from housecall_data.splitting.presplit import PresplitDataset
from housecall_data.workspace import open_workspace
from tests.support.omop_factories import get_date, write_export

PARTITIONS = ("training", "evaluation")


def write_csv(path, rows, *, encoding="utf-8"):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file).writerows(rows)


def write_ready_split(directory, records, labels_by_partition, *, has_index_dates=True):
    """Write each partition's records and labels. Every index date is the base date.

    A person whose label is None is in `person` but not in the gold standard. A record without a
    person_id is written to both partitions.
    """
    for partition, labels in zip(PARTITIONS, labels_by_partition, strict=True):
        partition_records = [
            (table, row)
            for table, row in records
            if "person_id" not in row or row["person_id"] in labels
        ]
        write_export(directory / partition, partition_records, person_ids=list(labels))
        label_rows = [row for row in labels.items() if row[1] is not None]
        write_csv(
            directory / partition / "goldstandard.csv", [("person_id", "status"), *label_rows]
        )
        if has_index_dates:
            date_rows = [(person_id, get_date(0)) for person_id in labels]
            write_csv(
                directory / partition / "index_dates.csv", [("person_id", "index_date"), *date_rows]
            )
    return directory


def rewrite_ready_split(
    split_directory, output_directory, *, encoding="utf-8", is_real_data=True, **options
):
    """Check and rewrite the split, and return its summary."""
    with open_workspace(output_directory.parent) as workspace:
        dataset = PresplitDataset(split_directory, workspace, encoding=encoding)
        return dataset.write_split(output_directory, is_real_data=is_real_data, **options)


def read_partition_files(directory):
    """Return the text of each file of both partitions that can be part of a data version."""
    return {
        f"{partition}/{path.name}": path.read_text()
        for partition in PARTITIONS
        for path in (directory / partition).iterdir()
    }
