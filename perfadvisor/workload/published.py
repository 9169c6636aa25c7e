"""CIFAR-100, CIFAR-10 and MNIST, in the files and folders that torchvision leaves on disk."""

import gzip
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from perfadvisor.errors import BadInput
from perfadvisor.workload.images import SIDE, Images, Split

_MNIST_SIDE = 28
_MAX_MNIST_BYTES = 2**28  # five times the real file


class _ArrayUnpickler(pickle.Unpickler):
    """CIFAR's files are pickles. This one builds arrays and nothing else."""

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
    #: The MD5 of each address.
    downloads: dict[str, str]
    defaults: dict[str, Any] = field(default_factory=dict)

    def _paths(self, folder: Path, names: Sequence[str]) -> list[Path]:
        packed = [folder / f"{name}.gz" for name in names]
        return packed if all(map(Path.is_file, packed)) else [folder / name for name in names]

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
        return Images(pixels, labels, self.classes, description, test, self.defaults)


_TORONTO = "https://www.cs.toronto.edu/~kriz/"
_MNIST = "https://ossci-datasets.s3.amazonaws.com/mnist/"
PUBLISHED = {
    each.name: each
    for each in (
        Published(
            "cifar100",
            "CIFAR-100",
            100,
            "cifar-100-python",
            ["train"],
            ["test"],
            _read_cifar,
            {_TORONTO + "cifar-100-python.tar.gz": "eb9058c3a382ffc7106e4002c42a8d85"},
        ),
        Published(
            "cifar10",
            "CIFAR-10",
            10,
            "cifar-10-batches-py",
            [f"data_batch_{number}" for number in range(1, 6)],
            ["test_batch"],
            _read_cifar,
            {_TORONTO + "cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"},
            {"mean": (0.4914, 0.4822, 0.4465), "std": (0.247, 0.2435, 0.2616)},
        ),
        Published(
            "mnist",
            "MNIST",
            10,
            "MNIST/raw",
            ["train-images-idx3-ubyte", "train-labels-idx1-ubyte"],
            ["t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"],
            _read_mnist,
            {
                _MNIST + "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
                _MNIST + "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
                _MNIST + "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
                _MNIST + "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            },
            # A mirrored digit is another shape.
            {"mean": (0.1307,) * 3, "std": (0.3081,) * 3, "flip": False},
        ),
    )
}
