"""The token embedding table that is the first layer of each network."""

from torch import nn

from housecall_models.shared.visits import PADDING_TOKEN


def create_token_embedding(token_count: int, width: int) -> nn.Embedding:
    """Create an embedding whose initial weights are small, so that training soon dominates them."""
    embedding = nn.Embedding(token_count, width, padding_idx=PADDING_TOKEN)
    embedding.weight.data *= 0.02
    return embedding
