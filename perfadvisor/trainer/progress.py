"""How far a training has come: all that a checkpoint holds besides tensors."""

import math

from pydantic import BaseModel

from perfadvisor.protocol import Sendable
from perfadvisor.results.training import Epoch


class Sums(BaseModel, Sendable):
    """Over the current epoch's steps, on all ranks."""

    loss: float = 0
    correct: float = 0
    samples: float = 0


class Timing(BaseModel, Sendable):
    """Of the latest steps that ran with the same optimizations and ranks, and of those alone."""

    optimizations: list[str] = []
    ranks: int = 0
    steps: int = 0
    samples: float = 0
    seconds: float = 0


class Progress(BaseModel, Sendable):
    history: list[Epoch] = []
    sums: Sums = Sums()
    timing: Timing = Timing()
    #: Wall time, with validation and saving, over all the commands that led here.
    seconds: float = 0
    #: The epochs whose models are kept, the best first.
    best: list[int] = []


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
