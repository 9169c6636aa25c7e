"""Reads CIFAR-100, CIFAR-10 and MNIST from the files that torchvision leaves on disk.

torchvision's readers would import torch, refuse a subset by its checksum, and unpickle anything.
"""

import gzip
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from perfadvisor.errors import BadInput
from perfadvisor.workload.images import SIDE, Images, Split

_MNIST_SIDE = 28
_MAX_MNIST_BYTES = 2**28  # five times the real file
_DEFAULTS: dict[str, dict[str, Any]] = {
    "cifar10": {"mean": (0.4914, 0.4822, 0.4465), "std": (0.247, 0.2435, 0.2616)},
    # A mirrored digit is no longer that digit, so MNIST is not flipped.
    "mnist": {"mean": (0.1307,) * 3, "std": (0.3081,) * 3, "flip": False},
}


class _ArrayUnpickler(pickle.Unpickler):
    """Unpickles CIFAR's files, and refuses to build any object but an array."""

    def find_class(self, module: str, name: str) -> Any:
        builds_array = name in ("_reconstruct", "_frombuffer", "ndarray", "dtype", "scalar")
        if module.partition(".")[0] == "numpy" and builds_array:
            return super().find_class(module, name)
        if (module, name) == ("_codecs", "encode"):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


def _read_cifar(paths: Sequence[Path]) -> Split:
    pixels, labels = [], []
    for path in paths:
        with path.open("rb") as file:
            stored = _ArrayUnpickler(file, encoding="latin1").load()
        stored = {k.decode() if isinstance(k, bytes) else k: v for k, v in stored.items()}
        pixels.append(np.asarray(stored["data"], np.uint8).reshape(-1, 3, SIDE, SIDE))
        labels.append(np.asarray(stored.get("fine_labels", stored.get("labels")), np.int64))
    channels_last = np.concatenate(pixels).transpose(0, 2, 3, 1)
    return np.ascontiguousarray(channels_last), np.concatenate(labels)


def _read_mnist(paths: Sequence[Path]) -> Split:
    arrays = []
    for path, header_bytes in zip(paths, (16, 8), strict=True):
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            arrays.append(np.frombuffer(file.read(_MAX_MNIST_BYTES), np.uint8)[header_bytes:])
    border = [(SIDE - _MNIST_SIDE) // 2] * 2
    grey = np.pad(arrays[0].reshape(-1, _MNIST_SIDE, _MNIST_SIDE), [[0, 0], border, border])
    return np.repeat(grey[..., None], 3, axis=3), arrays[1].astype(np.int64)


@dataclass
class Published:
    name: str
    title: str
    classes: int
    folder: str
    train: Sequence[str]
    test: Sequence[str]
    read_files: Callable[[Sequence[Path]], Split]

    def _paths(self, folder: Path, names: Sequence[str]) -> list[Path]:
        packed = [folder / f"{name}.gz" for name in names]
        return packed if all(map(Path.is_file, packed)) else [folder / name for name in names]

    def is_for_training(self, file: Path) -> bool:
        return file.name.removesuffix(".gz") in self.train

    def folder_under(self, root: Path) -> Path | None:
        for folder in (root / self.folder, root / Path(self.folder).name, root):
            if all(map(Path.is_file, self._paths(folder, self.train))):
                return folder
        return None

    def _split(self, folder: Path, names: Sequence[str]) -> Split:
        paths = self._paths(folder, names)
        try:
            pixels, labels = self.read_files(paths)
            if len(labels) != len(pixels) or labels.min() < 0 or labels.max() >= self.classes:
                raise ValueError("its labels do not match its images")
        except Exception as error:  # a damaged pickle can raise almost anything
            raise BadInput(
                f"{' or '.join(map(str, paths))} is not a whole {self.title} file ({error}). "
                f"Delete the folder and get it again with --data {self.name}."
            ) from None
        return pixels, labels

    def read(self, folder: Path, with_test: bool) -> Images:
        pixels, labels = self._split(folder, self.train)
        description = f"{self.title}, {len(labels):,} images in {folder}"
        test = self._split(folder, self.test) if with_test else None
        return Images(pixels, labels, self.classes, description, test, _DEFAULTS.get(self.name, {}))


_CIFAR10 = [f"data_batch_{number}" for number in range(1, 6)], ["test_batch"]
_MNIST = [[f"{part}-images-idx3-ubyte", f"{part}-labels-idx1-ubyte"] for part in ("train", "t10k")]
_ALL = (
    Published("cifar100", "CIFAR-100", 100, "cifar-100-python", ["train"], ["test"], _read_cifar),
    Published("cifar10", "CIFAR-10", 10, "cifar-10-batches-py", *_CIFAR10, _read_cifar),
    Published("mnist", "MNIST", 10, "MNIST/raw", _MNIST[0], _MNIST[1], _read_mnist),
)
PUBLISHED = {dataset.name: dataset for dataset in _ALL}
