"""The CONAN paper's hierarchical embedding network F (Eq. 1 to 3) and disease detector D."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from housecall_models.conan.options import ConanOptions
from housecall_models.neural.batches import Batch, Timelines
from housecall_models.neural.embedding import create_token_embedding
from housecall_models.shared.visits import PADDING_TOKEN


class PackedLayer(nn.TransformerEncoderLayer):
    """A Transformer layer on the concatenated buckets of `Batch.visit_tokens`.

    Attention is computed separately for each bucket. The other operations run once for all buckets.
    """

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__(width, head_count, width, dropout=0.0, batch_first=True, norm_first=True)

    def project(self, codes: Tensor) -> Tensor:
        """Return each code's attention query, key and value, concatenated."""
        attention = self.self_attn
        return functional.linear(
            self.norm1(codes), attention.in_proj_weight, attention.in_proj_bias
        )

    def attend(
        self, codes: Tensor, projected: Tensor, masks: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return the residual and the feed-forward activations.

        The layer's output is `residual + linear2(activations)`. The caller applies `linear2`.
        """
        attention, attended = self.self_attn, []
        for group, mask in _split_groups(projected, masks):
            chunks = group.view(*mask.shape, 3, attention.num_heads, -1).unbind(2)
            query, key, value = (chunk.transpose(1, 2) for chunk in chunks)
            heads = functional.scaled_dot_product_attention(query, key, value, mask[:, None, None])
            attended.append(heads.transpose(1, 2).reshape(mask.numel(), -1))
        codes = codes + attention.out_proj(torch.cat(attended))
        return codes, self.linear1(self.norm2(codes)).relu()


class VisitEncoder(nn.Module):
    """Eq. 1: a Transformer without positional encoding, then the mean over a visit's codes."""

    def __init__(self, token_count: int, options: ConanOptions) -> None:
        super().__init__()
        self.embedding = create_token_embedding(token_count, options.width)
        self.dropout = nn.Dropout1d(options.code_dropout)
        self.layers = nn.ModuleList(
            PackedLayer(options.width, options.heads) for _ in range(options.layers)
        )

    def forward(self, groups: list[Tensor]) -> Tensor:
        masks = [group != PADDING_TOKEN for group in groups]
        layers = [layer for layer in self.layers if isinstance(layer, PackedLayer)]
        tokens = torch.cat([group.flatten() for group in groups])
        embedding_table = self.embedding(
            torch.arange(self.embedding.num_embeddings, device=tokens.device)
        )
        # Code dropout replaces a code with the padding token, whose vector is zero.
        if self.training:
            is_retained = self.dropout(embedding_table.new_ones(len(tokens), 1))[:, 0] > 0
            tokens = tokens.where(is_retained, PADDING_TOKEN)
            embedding_table = embedding_table / (1 - self.dropout.p)
        # Matrix products dominate the run time. The first layer's `project` gives the same result
        # for every occurrence of a code, so it is computed once per vocabulary entry. The last
        # layer's `linear2` commutes with the mean over a visit's codes, so `linear2` is applied
        # after the mean, once per visit.
        codes, projected = (
            functional.embedding(tokens, rows)
            for rows in (embedding_table, layers[0].project(embedding_table))
        )
        codes, hidden = layers[0].attend(codes, projected, masks)
        for previous_layer, layer in pairwise(layers):
            codes = codes + previous_layer.linear2(hidden)
            codes, hidden = layer.attend(codes, layer.project(codes), masks)
        mean_residuals = _compute_visit_means(codes, masks)
        visits: Tensor = mean_residuals + layers[-1].linear2(_compute_visit_means(hidden, masks))
        return visits


class PatientEncoder(nn.Module):
    """Eq. 2 and 3: a Bi-LSTM over a patient's visits, and attention over the LSTM's states."""

    def __init__(self, width: int) -> None:
        super().__init__()
        # Two LSTMs replace PyTorch's bidirectional LSTM, whose backward direction would read the
        # padding first. A `PackedSequence` would skip the padding, but is far slower on a CPU.
        self.forward_lstm = nn.LSTM(width, width // 2, batch_first=True)
        self.backward_lstm = nn.LSTM(width, width // 2, batch_first=True)
        self.attention = nn.Sequential(
            nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1, bias=False)
        )

    def forward(self, visits: Tensor, timelines: Timelines) -> tuple[Tensor, Tensor]:
        """Return each patient's embedding, and the attention weight of each of their visits."""
        backward_states = timelines.reverse(self.backward_lstm(timelines.reverse(visits))[0])
        states = torch.cat([self.forward_lstm(visits)[0], backward_states], dim=2)
        weights = timelines.softmax(self.attention(states).squeeze(2))
        return (weights.unsqueeze(2) * states).sum(1), weights


class Encoder(nn.Module):
    """The embedding network F, which maps each patient's history to one vector."""

    def __init__(self, token_count: int, options: ConanOptions) -> None:
        super().__init__()
        self.visits = VisitEncoder(token_count, options)
        self.dropout = nn.Dropout(options.dropout)
        self.patients = PatientEncoder(options.width)

    def forward(self, batch: Batch) -> Tensor:
        return batch.restore_order([embeddings for embeddings, _ in self.attend(batch)])

    def attend(self, batch: Batch) -> list[tuple[Tensor, Tensor]]:
        """Return the embeddings and the attention weights of each of `batch.timelines`."""
        visits = self.dropout(self.visits(batch.visit_tokens))
        return [self.patients(group.gather(visits), group) for group in batch.timelines]


class Conan(nn.Module):
    """The encoder followed by the detector. The output is one logit per patient."""

    def __init__(self, token_count: int, options: ConanOptions) -> None:
        super().__init__()
        self.encoder = Encoder(token_count, options)
        self.detector = build_classifier_head(options.width)

    def forward(self, batch: Batch) -> Tensor:
        logits: Tensor = self.detector(self.encoder(batch))
        return logits


def build_classifier_head(width: int) -> nn.Module:
    """Build a perceptron that maps each embedding to one logit."""
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1), nn.Flatten(0))


def _compute_visit_means(codes: Tensor, masks: list[Tensor]) -> Tensor:
    return torch.cat(
        [
            (group * mask.unsqueeze(2)).sum(1) / mask.sum(1, keepdim=True)
            for group, mask in _split_groups(codes, masks)
        ]
    )


def _split_groups(codes: Tensor, masks: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each bucket's view of `codes`, shaped (visits, codes, features), and its mask."""
    chunks = torch.split(codes, [mask.numel() for mask in masks])
    return ((chunk.view(*mask.shape, -1), mask) for chunk, mask in zip(chunks, masks, strict=True))
