"""A perceptron on code counts, trained by non-negative positive-unlabelled (nnPU) learning.

Non-cases are treated as unlabelled, since some of them may be undiagnosed cases.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from housecall_models.neural import training
from housecall_models.neural.batches import Batch
from housecall_models.neural.embedding import create_token_embedding
from housecall_models.neural.losses import compute_masked_mean
from housecall_models.shared import stages


@dataclass(frozen=True)
class NnpuOptions(training.NeuralOptions):
    # With a smaller `batch_size`, too many batches contain no case, and training drives all scores
    # to 0.
    batch_size: int = 512
    # The assumed number of undiagnosed cases for each diagnosed case.
    hidden_per_case: float = 0.5


class Perceptron(nn.Module):
    def __init__(self, token_count: int, options: NnpuOptions) -> None:
        super().__init__()
        self.embedding = create_token_embedding(token_count, options.width)
        self.output = nn.Sequential(
            nn.ReLU(), nn.Dropout(options.dropout), nn.Linear(options.width, 1), nn.Flatten(0)
        )

    def forward(self, batch: Batch) -> Tensor:
        histories, token_count = batch.histories, self.embedding.num_embeddings
        lengths = np.diff(histories.visit_starts[histories.person_starts])
        cells = np.repeat(np.arange(len(histories)), lengths) * token_count + histories.tokens
        counts = np.bincount(cells, minlength=len(histories) * token_count).astype(np.float32)
        logits: Tensor = self.output(
            batch.to_tensor(counts).view(-1, token_count).log1p() @ self.embedding.weight
        )
        return logits


def compute_nnpu_loss(logits: Tensor, labels: Tensor, prior: float) -> Tensor:
    """Compute the nnPU sigmoid loss. `prior` is the fraction of cases among unlabelled patients.

    The risks (expected losses) of the two classes have equal weight. If they were weighted by a
    small `prior`, predicting no cases at all would minimize the loss.
    """
    positive_risk = compute_masked_mean(labels, (-logits).sigmoid())
    probabilities = logits.sigmoid()
    unlabelled_risk = compute_masked_mean(~labels, probabilities)
    hidden_case_risk = prior * compute_masked_mean(labels, probabilities)
    negative_risk = (unlabelled_risk - hidden_case_risk) / (1 - prior)
    # A `negative_risk` below zero indicates overfitting. The loss is then `-negative_risk`, so that
    # the optimizer step increases `negative_risk`.
    return torch.where(negative_risk >= 0, positive_risk + negative_risk, -negative_risk) / 2


def train(data_directory: Path, options: NnpuOptions) -> training.Model[Perceptron]:
    device = training.initialize_torch(options.seed)
    tokenizer, train_examples, validation_examples = training.load_examples(data_directory, options)
    # Use the validation set's prevalence, since the training set is resampled to `positive_share`.
    prevalence = float(validation_examples.labels.mean())
    prior = min(options.hidden_per_case * prevalence / (1 - prevalence), 0.5)
    network = Perceptron(tokenizer.size, options).to(device)
    training.fit(
        network,
        train_examples,
        validation_examples,
        partial(compute_nnpu_loss, prior=prior),
        options,
    )
    return training.Model(tokenizer, network.cpu())


if __name__ == "__main__":
    stages.run(train, training.infer, NnpuOptions)
