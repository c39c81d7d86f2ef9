"""The DuckDB databases in which small files are read."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import duckdb

from housecall_data import workspace


def run_query(query):
    with workspace.connect_in_memory(csv_size_bytes=1) as db:
        return db.execute(query).fetchall()


def test_a_fatal_error_affects_no_other_thread_and_no_later_file():
    def read_after_fatal_error():
        run_query("CREATE TABLE marker (id INT)")
        assert run_query("SHOW TABLES") == [("marker",)]
        with ThreadPoolExecutor() as other_pool:
            assert other_pool.submit(run_query, "SHOW TABLES").result() == []
        workspace._thread_state.database = Mock(execute=Mock(side_effect=duckdb.FatalException))
        assert run_query("SHOW TABLES") == []

    with ThreadPoolExecutor() as pool:
        pool.submit(read_after_fatal_error).result()
