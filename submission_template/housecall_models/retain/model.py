"""RETAIN: two recurrent layers read a patient's visits in reverse order.

One layer computes an attention weight for each visit, and the other layer computes a weight for
each feature of a visit.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from housecall_models.neural import training
from housecall_models.neural.batches import Batch, Timelines
from housecall_models.neural.embedding import create_token_embedding
from housecall_models.neural.losses import Averaging, compute_focal_loss
from housecall_models.shared import stages


@dataclass(frozen=True)
class RetainOptions(training.NeuralOptions):
    averaging: Averaging = "by-class"


class Retain(nn.Module):
    def __init__(self, token_count: int, options: RetainOptions) -> None:
        super().__init__()
        width = options.width
        self.embedding = create_token_embedding(token_count, width)
        self.dropout = nn.Dropout(options.dropout)
        self.visit_gru = nn.GRU(width, width, batch_first=True)
        self.visit_weight = nn.Linear(width, 1)
        self.feature_gru = nn.GRU(width, width, batch_first=True)
        self.feature_weights = nn.Linear(width, width)
        self.output = nn.Linear(width, 1)

    def forward(self, batch: Batch) -> Tensor:
        visits = torch.cat([self.embedding(group).sum(1) for group in batch.visit_tokens])
        visits = self.dropout(visits)
        contexts = batch.restore_order(
            [self.compute_context(visits, group) for group in batch.timelines]
        )
        logits: Tensor = self.output(contexts).squeeze(1)
        return logits

    def compute_context(self, visits: Tensor, timelines: Timelines) -> Tensor:
        latest_first = timelines.reverse(timelines.gather(visits))
        alpha = timelines.softmax(self.visit_weight(self.visit_gru(latest_first)[0]).squeeze(2))
        beta = torch.tanh(self.feature_weights(self.feature_gru(latest_first)[0]))
        return (alpha.unsqueeze(2) * beta * latest_first).sum(1)


def train(data_directory: Path, options: RetainOptions) -> training.Model[Retain]:
    device = training.initialize_torch(options.seed)
    tokenizer, train_examples, validation_examples = training.load_examples(data_directory, options)
    network = Retain(tokenizer.size, options).to(device)
    loss = partial(compute_focal_loss, averaging=options.averaging)
    training.fit(network, train_examples, validation_examples, loss, options)
    return training.Model(tokenizer, network.cpu())


if __name__ == "__main__":
    stages.run(train, training.infer, RetainOptions)
