"""Make 30-day readmission labels with ACES. `readmission.py` runs this in ACES's own environment.

    python aces_labels.py MEDS_DIRECTORY OUTPUT_FILE

The script uses ACES's Python API, because its command does not start on Python 3.14.
"""

import sys
from pathlib import Path

import polars as pl
from aces import config, predicates, query
from omegaconf import DictConfig

TASK_YAML = """
predicates:
  admission: {code: Visit/IP}
  discharge: {code: Benchmark/DISCHARGE}
trigger: discharge
windows:
  target:
    start: trigger
    end: start + 30d
    start_inclusive: false
    end_inclusive: true
    index_timestamp: start
    label: admission
"""


def write_labels(meds_directory, output_path):
    task_path = meds_directory / "task.yaml"
    task_path.write_text(TASK_YAML)
    task = config.TaskExtractorConfig.load(task_path)
    shard_labels = []
    for path in sorted(meds_directory.glob("data/*.parquet")):
        data_config = DictConfig({"standard": "meds", "path": str(path)})
        labels = query.query(task, predicates.get_predicates_df(task, data_config))
        shard_labels.append(labels.select("subject_id", "index_timestamp", "label"))
    pl.concat(shard_labels).write_parquet(output_path)


if __name__ == "__main__":
    write_labels(*map(Path, sys.argv[1:]))
