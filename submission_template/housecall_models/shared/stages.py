"""Runs a model's two functions as the train and infer stages of the container contract."""

import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import polars as pl

from housecall_models.shared.options import Options, read_options

# Polars raises the same exception types for an invalid table and for a bug in a model.
_PARSE_ERROR_PREFIXES = ("conversion from `str`", "invalid utf-8", "CSV ", "could not parse")


@contextmanager
def _exit_on_invalid_value() -> Iterator[None]:
    """Exit with a message, and no traceback, if a table cannot be parsed."""
    try:
        yield
    except pl.exceptions.PolarsError as error:
        if not str(error).startswith(_PARSE_ERROR_PREFIXES):
            raise
        sys.exit(
            f"A table does not follow the contract: {str(error).splitlines()[0]}. "
            "`housecall test --data` and `housecall data split` convert other formats."
        )


@_exit_on_invalid_value()
def run[Model, OptionsT: Options](
    train: Callable[[Path, OptionsT], Model],
    infer: Callable[[Model, Path, OptionsT], pl.DataFrame],
    options_class: type[OptionsT],
) -> None:
    """Run the stage named on the command line. `infer` returns person_id and score."""
    options = read_options(options_class, Path(sys.argv[0]).parent)
    data_directory = Path(os.environ.get("DATA_DIR", "/data"))
    model_path = Path(os.environ.get("MODEL_DIR", "/model")) / "model.pickle"
    output_directory = Path(os.environ.get("OUTPUT_DIR", "/output"))
    match sys.argv[1:]:
        case ["train"]:
            model_path.write_bytes(pickle.dumps(train(data_directory, options)))
            print("Trained.")
        case ["infer"]:
            predictions = infer(pickle.loads(model_path.read_bytes()), data_directory, options)
            predictions.write_csv(output_directory / "predictions.csv")
            print(f"Scored {len(predictions)} patients.")
        case _:
            sys.exit(f"usage: {sys.argv[0]} train|infer")
