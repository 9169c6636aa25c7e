"""Records how far a training has come. Checkpoints store this beside the tensors."""

import math

from pydantic import BaseModel

from perfadvisor.protocol import Sendable
from perfadvisor.results.training import Epoch


class Sums(BaseModel, Sendable):
    """Totals over the current epoch's steps, on all ranks."""

    loss: float = 0
    correct: float = 0
    samples: float = 0


class Timing(BaseModel, Sendable):
    """The time of the steps since the optimizations or the number of ranks last changed."""

    optimizations: list[str] = []
    ranks: int = 0
    steps: int = 0
    samples: float = 0
    seconds: float = 0


class Progress(BaseModel, Sendable):
    history: list[Epoch] = []
    sums: Sums = Sums()
    timing: Timing = Timing()
    #: Wall time, including validation and saving, summed over all resumed runs.
    seconds: float = 0
    #: The epochs whose models are kept, the best first.
    best: list[int] = []


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
