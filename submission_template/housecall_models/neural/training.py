"""Trains any network that turns a batch into one logit for each person."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

from housecall_models.neural.batches import Batch
from housecall_models.shared import omop
from housecall_models.shared.options import Options
from housecall_models.shared.visits import Histories, IntArray, Tokenizer

Loss = Callable[[Tensor, Tensor], Tensor]

VALIDATION_SHARE = 0.15
INFERENCE_BATCH_SIZE = 512


@dataclass(frozen=True)
class NeuralOptions(Options):
    fewest_people: int = 100
    most_visits: int = 200
    # Drop non-cases until cases are this fraction of the training set.
    positive_share: float = 0.0
    width: int = 128
    dropout: float = 0.3
    epochs: int = 30
    # Stop after this many epochs without a better validation AUROC.
    patience: int = 4
    batch_size: int = 256
    learning_rate: float = 1e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("most_visits", "width", "epochs", "batch_size"):
            self.check_option(name, getattr(self, name) > 0, "1 or more")
        for name in ("positive_share", "dropout"):
            self.check_option(name, getattr(self, name) < 1, "under 1")


@dataclass(frozen=True)
class Examples:
    histories: Histories
    labels: omop.Labels

    def take(self, rows: IntArray) -> Examples:
        return Examples(self.histories.take(rows), self.labels[rows])


@dataclass(frozen=True)
class Model[Network: nn.Module]:
    tokenizer: Tokenizer
    # The network is stored on the CPU, so that it loads on any machine.
    network: Network


def initialize_torch(seed: int) -> torch.device:
    """Seed PyTorch, make it deterministic, and return the GPU if there is one, else the CPU."""
    # `torch.use_deterministic_algorithms` has the same effect as this call, but also imports
    # PyTorch's compiler.
    torch.set_deterministic_debug_mode("error")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    # With TF32, cuDNN's recurrent layers round mantissas to 10 bits, and a patient's score depends
    # on the other patients in the batch.
    torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(seed)
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def load_examples(
    data_directory: Path, options: NeuralOptions
) -> tuple[Tokenizer, Examples, Examples]:
    """Return the tokenizer, the training examples, and the validation examples."""
    cohort, labels = omop.read_labelled_cohort(data_directory, with_visits=True)
    tokenizer = Tokenizer.fit(
        cohort, min_patient_count=options.fewest_people, max_visit_count=options.most_visits
    )
    excess_records = cohort.records.filter(pl.col("visit") >= options.most_visits)
    truncated_count = excess_records["row"].n_unique()
    print(
        f"{truncated_count} of {len(labels)} patients are truncated "
        f"to their latest {options.most_visits} visits."
    )
    examples = Examples(tokenizer.encode(cohort), labels)
    patient_ids = read_patient_ids(data_directory, cohort)
    train_rows, validation_rows = split_by_patient(labels, patient_ids, options.seed)
    train_rows = train_rows[undersample_non_cases(labels[train_rows], options.positive_share)]
    return tokenizer, examples.take(train_rows), examples.take(validation_rows)


def read_patient_ids(data_directory: Path, cohort: omop.Cohort) -> IntArray:
    """Return an id for each row of `cohort`, which is equal for the samples of one patient."""
    links = omop.scan_table(data_directory, "index_dates", "patient_id").select(
        omop.parse_integer("person_id"), omop.parse_integer("patient_id")
    )
    people = cohort.people.join(links.collect(), on="person_id", how="left", maintain_order="left")
    return people["patient_id"].fill_null(people["person_id"]).to_numpy()


def split_by_patient(
    labels: omop.Labels, patient_ids: IntArray, seed: int
) -> tuple[IntArray, IntArray]:
    """Return the training rows and the validation rows, each in a random order of patients.

    A patient's samples stay together. Otherwise validation would reward memorizing patients.
    """
    patients, patient_indices = np.unique(patient_ids, return_inverse=True)
    has_case = np.isin(patients, patient_ids[labels])
    if min(has_case.sum(), (~has_case).sum()) * VALIDATION_SHARE < 1:
        print("A class is too small for a validation set, so validation uses the training set.")
        return np.arange(len(labels)), np.arange(len(labels))
    train_patients, validation_patients = train_test_split(
        np.arange(len(patients)), test_size=VALIDATION_SHARE, stratify=has_case, random_state=seed
    )
    positions = np.argsort(np.append(train_patients, validation_patients))[patient_indices]
    rows = np.argsort(positions, kind="stable")
    train_row_count = np.count_nonzero(positions < len(train_patients))
    return rows[:train_row_count], rows[train_row_count:]


def undersample_non_cases(labels: omop.Labels, positive_share: float) -> omop.Labels:
    """Return a mask that keeps all cases, and drops the last non-cases.

    It drops just enough non-cases for cases to be at least `positive_share` of the kept rows.
    """
    return np.where(
        labels, True, np.cumsum(~labels) * positive_share <= labels.sum() * (1 - positive_share)
    )


def create_rmsprop(parameters: Iterable[Tensor], learning_rate: float) -> torch.optim.Optimizer:
    # `alpha` and `eps` have the default values of Keras.
    return torch.optim.RMSprop(parameters, lr=learning_rate, alpha=0.9, eps=1e-7)


def run_optimizer_step(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    torch.autograd.backward(loss)
    optimizer.step()


def get_device(network: nn.Module) -> torch.device:
    return next(network.parameters()).device


def run_epoch(
    network: nn.Module,
    examples: Examples,
    loss: Loss,
    optimizer: torch.optim.Optimizer,
    batch_size: int,
) -> None:
    """Train for one epoch.

    Batches are drawn at random, and patients are bucketed by history length only within a batch.
    History length predicts the label, so a whole batch of patients with similar history lengths
    would be a biased sample.
    """
    network.train()
    for rows in torch.split(torch.randperm(len(examples.labels)), batch_size):
        batch_examples = examples.take(rows.numpy())
        batch = Batch(batch_examples.histories, get_device(network))
        run_optimizer_step(optimizer, loss(network(batch), batch.to_tensor(batch_examples.labels)))


def fit(
    network: nn.Module,
    train_examples: Examples,
    validation_examples: Examples,
    loss: Loss,
    options: NeuralOptions,
) -> None:
    """Train with early stopping, and restore the weights of the best epoch."""
    optimizer = create_rmsprop(network.parameters(), options.learning_rate)
    best_auroc, best_epoch, best_state = -1.0, 0, network.state_dict()
    for epoch in range(1, options.epochs + 1):
        run_epoch(network, train_examples, loss, optimizer, options.batch_size)
        auroc = roc_auc_score(
            validation_examples.labels, predict_scores(network, validation_examples.histories)
        )
        print(f"Epoch {epoch} on {get_device(network).type}: validation AUROC {auroc:.4f}")
        if auroc > best_auroc:
            best_auroc, best_epoch, best_state = auroc, epoch, copy.deepcopy(network.state_dict())
        if epoch - best_epoch >= options.patience:
            break
    network.load_state_dict(best_state)


def iterate_batches(histories: Histories, device: torch.device) -> Iterator[Batch]:
    for start in range(0, len(histories), INFERENCE_BATCH_SIZE):
        rows = np.arange(start, min(start + INFERENCE_BATCH_SIZE, len(histories)))
        yield Batch(histories.take(rows), device)


@torch.no_grad()
def compute_outputs(network: nn.Module, histories: Histories) -> Tensor:
    network.eval()
    return torch.cat([network(batch) for batch in iterate_batches(histories, get_device(network))])


def predict_scores(network: nn.Module, histories: Histories) -> NDArray[np.float64]:
    return compute_outputs(network, histories).double().sigmoid().cpu().numpy()


def infer[Network: nn.Module](
    model: Model[Network], data_directory: Path, options: Options
) -> pl.DataFrame:
    cohort = omop.read_cohort(data_directory, with_visits=True, visit_share=options.visit_share)
    network = model.network.to(initialize_torch(options.seed))
    return cohort.people.select(
        "person_id", score=predict_scores(network, model.tokenizer.encode(cohort))
    )
