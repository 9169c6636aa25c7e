"""PyTorch Geometric by hand: dropout on non-zero inputs alone, and the graph normalized once."""

import functools

import torch
from shared import run_script, set_defaults
from torch_geometric.nn import GCNConv

dropout = torch.nn.functional.dropout


@functools.cache
def non_zero(features: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return features.nonzero(as_tuple=True)


def sparse_dropout(features: torch.Tensor, p: float, training: bool) -> torch.Tensor:
    """Only the input needs no gradient, and it is the same tensor in every step."""
    if not training or features.requires_grad:
        return dropout(features, p, training)
    places = non_zero(features)
    return torch.zeros_like(features).index_put_(places, dropout(features[places], p))


torch.nn.functional.dropout = sparse_dropout
set_defaults(GCNConv, "__init__", cached=True)
run_script()
