"""Samples large tensors, so that the check's record does not grow with the model.

Two workers must still start a step from the same values, including the unsampled ones. So those are
reset to their initial values, which seeded runs share, or filled with repeats of the sample.
"""

from __future__ import annotations

import functools

import torch

#: How many values are sampled from all weights together, and at least from each tensor.
SAMPLED_VALUES, MIN_SAMPLE_SIZE = 2**20, 256


def max_sample_size(tensors: int) -> int:
    """Return how many values to sample from each tensor.

    The number is odd, so that the sample's repeats do not line up with the rows of a matrix.
    """
    return max(MIN_SAMPLE_SIZE, SAMPLED_VALUES // max(1, tensors)) | 1


@functools.cache
def _positions(size: int, limit: int, device: torch.device) -> torch.Tensor:
    """Return one random position in each of `limit` equal ranges, whatever the memory layout."""
    generator = torch.Generator().manual_seed(size)
    within = torch.randint(size // limit, (limit,), generator=generator, device="cpu")
    return (torch.arange(limit, device="cpu") * size // limit + within).to(device)


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Return a dense copy on the host."""
    tensor = tensor.detach()
    return (tensor.to_dense() if tensor.is_sparse else tensor).to("cpu", copy=True)


def sample(tensor: torch.Tensor, limit: int) -> torch.Tensor:
    """Return a sample of the tensor on the host. A small tensor is copied whole."""
    if tensor.numel() <= limit:
        return on_host(tensor)
    return tensor.detach().to_dense().take(_positions_in(tensor, limit)).cpu()


def root_mean_square(tensor: torch.Tensor) -> torch.Tensor:
    values = (tensor.coalesce().values() if tensor.is_sparse else tensor).detach()
    wide = torch.promote_types(values.dtype, torch.float32)
    return torch.div(torch.linalg.vector_norm(values, dtype=wide).cpu(), tensor.numel() ** 0.5)


def _positions_in(tensor: torch.Tensor, limit: int) -> torch.Tensor:
    return _positions(tensor.numel(), limit, tensor.device)


def is_sample_of(values: torch.Tensor, tensor: torch.Tensor, limit: int) -> bool:
    return values.shape == ((limit,) if tensor.numel() > limit else tensor.shape)


def repeated(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return fill(torch.empty(like.shape, dtype=values.dtype, device=like.device), values)


def fill(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Fill the tensor in place with repeats of `values`."""
    if not tensor.is_contiguous():
        return tensor.copy_(repeated(values, tensor))
    flat, values = tensor.view(-1), values.reshape(-1).to(tensor.device)
    times, rest = divmod(len(flat), max(1, len(values)))
    flat[: len(flat) - rest].view(times, len(values)).copy_(values)
    flat[len(flat) - rest :] = values[:rest]
    return tensor


def put(values: torch.Tensor, tensor: torch.Tensor, limit: int) -> None:
    """Write a sample back to the positions that it was taken from."""
    if tensor.numel() <= limit:
        tensor.copy_(values)
    elif not tensor.is_sparse:
        # `put_` would raise in a script that asks for deterministic algorithms.
        flat = tensor.reshape(-1)
        flat[_positions_in(tensor, limit)] = values.to(tensor)
        if flat.data_ptr() != tensor.data_ptr():
            tensor.copy_(flat.view(tensor.shape))
