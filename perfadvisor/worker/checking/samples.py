"""Stands a sample in for a large tensor, so that the check's record does not grow with the model.

Two workers must still start a step from the same values, sampled or not. So what was not sampled
goes back to its first value, which seeded runs share, or is filled with repeats of the sample.
"""

from __future__ import annotations

import functools

import torch

#: The values that are sampled from all the weights together, and the fewest from each.
SAMPLED_VALUES, FEWEST = 2**20, 256


def most_values(tensors: int) -> int:
    """For each tensor. It is odd, so that its repeats do not line up with the rows of a matrix."""
    return max(FEWEST, SAMPLED_VALUES // max(1, tensors)) | 1


@functools.cache
def _positions(size: int, most: int, device: torch.device) -> torch.Tensor:
    """One at random from each of `most` equal stretches, in an order that no layout changes."""
    generator = torch.Generator().manual_seed(size)
    within = torch.randint(size // most, (most,), generator=generator, device="cpu")
    return (torch.arange(most, device="cpu") * size // most + within).to(device)


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """A dense copy."""
    tensor = tensor.detach()
    return (tensor.to_dense() if tensor.is_sparse else tensor).to("cpu", copy=True)


def sample(tensor: torch.Tensor, most: int) -> torch.Tensor:
    """A copy on the host: of all of it, if it is small."""
    if tensor.numel() <= most:
        return on_host(tensor)
    return tensor.detach().to_dense().take(_where(tensor, most)).cpu()


def root_mean_square(tensor: torch.Tensor) -> torch.Tensor:
    values = (tensor.coalesce().values() if tensor.is_sparse else tensor).detach()
    wide = torch.promote_types(values.dtype, torch.float32)
    return torch.div(torch.linalg.vector_norm(values, dtype=wide).cpu(), tensor.numel() ** 0.5)


def _where(tensor: torch.Tensor, most: int) -> torch.Tensor:
    return _positions(tensor.numel(), most, tensor.device)


def is_sample_of(values: torch.Tensor, tensor: torch.Tensor, most: int) -> bool:
    return values.shape == ((most,) if tensor.numel() > most else tensor.shape)


def repeated(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return fill(torch.empty(like.shape, dtype=values.dtype, device=like.device), values)


def fill(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """With repeats of `values`, in place."""
    if not tensor.is_contiguous():
        return tensor.copy_(repeated(values, tensor))
    flat, values = tensor.view(-1), values.reshape(-1).to(tensor.device)
    times, rest = divmod(len(flat), max(1, len(values)))
    flat[: len(flat) - rest].view(times, len(values)).copy_(values)
    flat[len(flat) - rest :] = values[:rest]
    return tensor


def put(values: torch.Tensor, tensor: torch.Tensor, most: int) -> None:
    if tensor.numel() <= most:
        tensor.copy_(values)
    elif not tensor.is_sparse:
        # Not `put_`, which raises in a script that asks for deterministic algorithms.
        flat = tensor.reshape(-1)
        flat[_where(tensor, most)] = values.to(tensor)
        if flat.data_ptr() != tensor.data_ptr():
            tensor.copy_(flat.view(tensor.shape))
