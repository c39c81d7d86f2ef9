"""The migration that replaces AUPRC's resamples with their interval."""

import sqlite3
from contextlib import closing

import numpy as np

from housecall_server.infrastructure.database import Database
from tests.released.installation import extract_archive


def test_the_released_database_keeps_each_interval_and_no_byte_of_the_resamples(tmp_path):
    directory = extract_archive(tmp_path) / "home/server"
    path = directory / "housecall.db"

    def query_scores(columns):
        with closing(sqlite3.connect(path)) as connection:
            query = f"SELECT {columns} FROM score UNION ALL SELECT {columns} FROM ensemble"
            return connection.execute(query).fetchall()

    old_rows = query_scores("auroc, auprc, auroc_resamples, auprc_resamples")
    Database(f"sqlite:///{path}").apply_migrations()
    new_rows = query_scores("auroc, auprc, auroc_resamples, auprc_low, auprc_high")
    content = b"".join(file.read_bytes() for file in directory.glob("housecall.db*"))
    assert old_rows
    for (*kept_values, resamples), new_row in zip(old_rows, new_rows, strict=True):
        low, high = np.percentile(np.frombuffer(resamples, "<i4"), [2.5, 97.5]) / 10_000
        assert list(new_row) == [*kept_values, 10_000 * np.floor(low), 10_000 * np.ceil(high)]
        assert not any(resamples[start : start + 40] in content for start in range(0, 4000, 400))
