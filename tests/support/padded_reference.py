"""A reference implementation of CONAN's forward pass on padded, masked tensors."""

import numpy as np
import torch
from torch import nn


class PaddedConan(nn.Module):
    """Runs a network's own weights, with each batch padded to its longest history and visit."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, batch):
        encoder = self.network.encoder
        tokens = batch.to_tensor(pad_histories(batch.histories))
        patient_count, visit_count, _ = tokens.shape
        has_code = tokens.flatten(0, 1) != 0
        has_visit = tokens[:, :, 0] != 0
        # Attention over a fully masked visit is undefined.
        has_code[:, 0] = True

        codes = encoder.visits.dropout(encoder.visits.embedding(tokens.flatten(0, 1)))
        for layer in encoder.visits.layers:
            codes = layer(codes, src_key_padding_mask=~has_code)
        means = (codes * has_code[..., None]).sum(1) / has_code.sum(1, keepdim=True)
        sequences = encoder.dropout(means).view(patient_count, visit_count, -1)

        times = torch.arange(visit_count, device=tokens.device)
        reverse_indices = ((has_visit.sum(1, keepdim=True) - 1 - times) % visit_count)[..., None]
        lstm = encoder.patients
        reversed_states = lstm.backward_lstm(sequences.take_along_dim(reverse_indices, 1))[0]
        states = [
            lstm.forward_lstm(sequences)[0],
            reversed_states.take_along_dim(reverse_indices, 1),
        ]
        states = torch.cat(states, dim=2)
        weights = lstm.attention(states).masked_fill(~has_visit[..., None], -torch.inf).softmax(1)
        return self.network.detector((weights * states).sum(1))


def pad_histories(histories):
    visit_counts, code_counts = np.diff(histories.person_starts), np.diff(histories.visit_starts)
    sizes = np.zeros((len(visit_counts), visit_counts.max()), int)
    sizes[np.arange(visit_counts.max()) < visit_counts[:, None]] = code_counts
    tokens = np.zeros((*sizes.shape, code_counts.max()), np.int64)
    tokens[np.arange(code_counts.max()) < sizes[..., None]] = histories.tokens
    return tokens
