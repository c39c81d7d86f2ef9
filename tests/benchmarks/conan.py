"""Times a CONAN epoch on packed and on padded batches, and training on 100,000 patients.

Both variants use the same batches, loss and optimizer, and build their tensors inside the timed
section. Each time is a median, after one warm-up batch. The GPU is used if there is one.
"""

import argparse
import copy
import multiprocessing
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
import polars as pl
import torch

from housecall_models.conan import algorithm
from housecall_models.conan.network import Conan
from housecall_models.conan.options import ConanOptions
from housecall_models.neural import training
from housecall_models.neural.losses import compute_focal_loss
from tests.support.model_runner import run_housecall
from tests.support.padded_reference import PaddedConan

TARGET_RATIO = 5
TARGET_GB = 4
PATIENT_COUNT = 100_000
ROUND_COUNT = 3


def time_epoch(network, examples, options):
    loss = partial(compute_focal_loss, averaging=options.averaging)
    optimizer = training.create_rmsprop(network.parameters(), options.learning_rate)
    times = []
    warm_up_examples = examples.take(np.arange(options.batch_size))
    for seed, epoch_examples in enumerate([warm_up_examples] + [examples] * ROUND_COUNT):
        torch.manual_seed(seed)
        start = perf_counter()
        training.run_epoch(network, epoch_examples, loss, optimizer, options.batch_size)
        next(network.parameters()).sum().item()  # This waits for the GPU.
        times.append(perf_counter() - start)
    return median(times[1:])


def compare_epochs(data_directory, patient_count, options):
    device = training.initialize_torch(options.seed)
    tokenizer, train_examples, _ = training.load_examples(data_directory, options)
    examples = train_examples.take(np.arange(patient_count))
    histories = examples.histories
    visit_counts, code_counts = np.diff(histories.person_starts), np.diff(histories.visit_starts)
    print(f"Visits per patient: {visit_counts.mean():.1f}, at most {visit_counts.max()}.", end=" ")
    print(f"Codes per visit: {code_counts.mean():.1f}, at most {code_counts.max()}.")

    network = Conan(tokenizer.size, options).to(device)
    padded_seconds = time_epoch(PaddedConan(copy.deepcopy(network)).to(device), examples, options)
    packed_seconds = time_epoch(network, examples, options)

    first_batch = histories.take(np.arange(options.batch_size))
    scores = training.predict_scores(network, first_batch)
    reference_scores = {
        "padded": training.predict_scores(PaddedConan(network), first_batch),
        "the CPU": training.predict_scores(network.cpu(), first_batch),
    }
    for name, reference in reference_scores.items():
        print(f"Largest difference in scores from {name}: {abs(scores - reference).max():.1e}")
        np.testing.assert_allclose(scores, reference, atol=1e-5, rtol=0)
    print(
        f"An epoch of {patient_count:,} on {device}: "
        f"packed {packed_seconds:.2f} s, padded {padded_seconds:.2f} s"
    )
    return padded_seconds / packed_seconds


def train_and_measure(data_directory, epochs):
    start = perf_counter()
    algorithm.train(data_directory, ConanOptions(epochs=epochs))
    print(f"Read, trained and augmented in {perf_counter() - start:.0f} s.")
    print(f"Peak GPU memory: {torch.cuda.max_memory_allocated() / 1e9:.2f} GB")
    # getrusage would also count the parent's memory.
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9


def write_training_partition(data_directory):
    """Write every patient's full history, which is more than any question's split contains."""
    run_housecall("synth", data_directory, "--patients", PATIENT_COUNT)
    cases = pl.read_csv(data_directory / "truth.csv").filter(disease="pulmonary_fibrosis")
    cases.select("person_id", status=1).write_csv(data_directory / "goldstandard.csv")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epoch-patients", type=int, default=1024)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[ConanOptions.batch_size])
    parser.add_argument("--epochs", type=int, default=1, help="for the 100,000 patients")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        data_directory = Path(directory)
        write_training_partition(data_directory)
        ratios = {
            batch_size: compare_epochs(
                data_directory, arguments.epoch_patients, ConanOptions(batch_size=batch_size)
            )
            for batch_size in arguments.batch_sizes
        }
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            gigabytes = pool.apply(train_and_measure, (data_directory, arguments.epochs))
    targets = {
        f"{ratio:.1f}x in batches of {batch_size}; the target of {TARGET_RATIO}x": ratio
        >= TARGET_RATIO
        for batch_size, ratio in ratios.items()
    }
    targets[f"{gigabytes:.2f} GB at most; the target of {TARGET_GB} GB"] = gigabytes < TARGET_GB
    for target, is_met in targets.items():
        print(f"{target} is {'met' if is_met else 'MISSED'}")
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
