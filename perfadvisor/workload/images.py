"""A data set as the ranks get it: arrays of 32×32 colour images."""

import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

SIDE = 32
Split = tuple[NDArray[np.uint8], NDArray[np.int64]]


@dataclass
class Images:
    pixels: NDArray[np.uint8]
    labels: NDArray[np.int64]
    classes: int
    description: str
    test: Split | None = None
    #: Settings that suit this data set better than the recipe's.
    defaults: dict[str, Any] = field(default_factory=dict)
    is_generated: bool = False

    def _arrays(self) -> dict[str, NDArray[Any]]:
        test: dict[str, Any] = (
            {"test-pixels": self.test[0], "test-labels": self.test[1]} if self.test else {}
        )
        return {"pixels": self.pixels, "labels": self.labels, **test}

    def save(self, folder: Path) -> None:
        for name, array in self._arrays().items():
            np.save(folder / f"{name}.npy", array)

    def checksum(self) -> str:
        """Identify the data set by its content, since its folder may move between two runs."""
        total = 0
        for array in self._arrays().values():
            total = zlib.crc32(np.ascontiguousarray(array).data, total)
        return f"{total:08x}"


def read_split(folder: Path, prefix: str = "") -> Split:
    pixels = np.load(folder / f"{prefix}pixels.npy", mmap_mode="r").view(np.ndarray)
    return pixels, np.load(folder / f"{prefix}labels.npy")
