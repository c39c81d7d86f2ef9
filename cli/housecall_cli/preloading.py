"""Loads the scoring code in the background, while `housecall test` waits for Docker.

Importing DuckDB, Polars and Numba takes about as long as a cached image build. Loading Numba's
compiled kernels takes about as long as a short container.
"""

import gc
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module

# With Python's default of 5 ms, the main thread would wait that long after every call to Docker.
_SWITCH_INTERVAL_SECONDS = 0.0002


@contextmanager
def load_in_background(load_code: Callable[[], None]) -> Iterator[None]:
    """Call `load_code` in a thread during the block, and wait for it if the block succeeds."""

    def load_quickly() -> None:
        switch_interval = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
        gc.disable()
        try:
            # The main thread reports a missing library when it imports the same code.
            with suppress(ImportError):
                load_code()
        finally:
            gc.freeze()
            gc.enable()
            sys.setswitchinterval(switch_interval)

    thread = threading.Thread(target=load_quickly, daemon=True)
    thread.start()
    yield
    thread.join()


def import_scoring_libraries() -> None:
    import_module("housecall_data.readers.person_files")
    # Importing Polars makes blocking system calls restart after Ctrl-C (see `main`).
    signal.siginterrupt(signal.SIGINT, True)
    import_module("housecall_stats.bootstrap.evaluation")


def load_scoring_kernels() -> None:
    import numpy as np

    from housecall_stats.bootstrap.evaluation import draw_bootstrap_plan, evaluate_predictions

    plan = draw_bootstrap_plan(np.array([False, True]), seed=0)
    evaluate_predictions(plan, np.array([0.0, 1.0]))
