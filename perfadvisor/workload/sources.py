"""Turns `--data` into arrays of 32×32 images, once, before any rank starts."""

import os
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from perfadvisor.errors import BadInput
from perfadvisor.files import cache_folder
from perfadvisor.workload.download import CIFAR100_FOLDER, download_cifar100

SIDE = 32
GENERATED_IMAGES = 50_000  # as in CIFAR-100, so that an epoch is as long
MAX_IMAGES = 2_000_000  # they are held in memory, at 3 kB each
_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_LAYOUTS = (
    "Give a torchvision CIFAR-100 folder, a folder with train/CLASS/IMAGE, or one with CLASS/IMAGE."
)


@dataclass
class Images:
    pixels: NDArray[np.uint8]
    labels: NDArray[np.int64]
    classes: int
    description: str

    def save(self, folder: Path) -> None:
        np.save(folder / "pixels.npy", self.pixels)
        np.save(folder / "labels.npy", self.labels)


def load(data: str | None, scratch: Path) -> Images:
    if data == "synthetic":
        return _generate()
    if data in (None, "cifar100"):
        for root in (Path("data"), cache_folder()):
            if (root / CIFAR100_FOLDER / "train").is_file():
                return _read_cifar100(root / CIFAR100_FOLDER)
        return _generate() if data is None else _read_cifar100(download_cifar100(scratch))
    try:
        return _read_folder(Path(data or "").expanduser())
    except OSError as error:
        raise BadInput(f"cannot read {error.filename}: {error.strerror}.") from None


def _generate() -> Images:
    generator = np.random.default_rng(0)
    pixels = generator.integers(0, 256, (GENERATED_IMAGES, SIDE, SIDE, 3), dtype=np.uint8)
    labels = generator.integers(0, 100, GENERATED_IMAGES)
    return Images(pixels, labels, 100, "synthetic: generated images in the shape of CIFAR-100")


def _read_folder(root: Path) -> Images:
    if not root.is_dir():
        problem = "is a file; if it is an archive, unpack it" if root.exists() else "does not exist"
        raise BadInput(f"--data {root} {problem}. {_LAYOUTS} Or use cifar100 or synthetic.")
    for folder in (root / CIFAR100_FOLDER, root):
        if (folder / "train").is_file():
            return _read_cifar100(folder)
    folders = _subfolders(root)
    # Unpacking an archive often leaves one folder around the data set.
    if len(folders) == 1 and (folders[0] / "train").exists():
        return _read_folder(folders[0])
    train = next((folder for folder in folders if folder.name.lower() == "train"), None)
    if train and _subfolders(train):
        return _read_classes(train, root)
    return _read_classes(root, root)


class _ArrayUnpickler(pickle.Unpickler):
    """CIFAR's files are pickles. This one builds arrays and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        builds_array = name in ("_reconstruct", "_frombuffer", "ndarray", "dtype", "scalar")
        if module.partition(".")[0] == "numpy" and builds_array:
            return super().find_class(module, name)
        if (module, name) == ("_codecs", "encode"):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


def _read_cifar100(folder: Path) -> Images:
    try:
        with (folder / "train").open("rb") as file:
            stored = _ArrayUnpickler(file, encoding="latin1").load()
        stored = {k.decode() if isinstance(k, bytes) else k: v for k, v in stored.items()}
        pixels = np.asarray(stored["data"], np.uint8).reshape(-1, 3, SIDE, SIDE)
        labels = np.asarray(stored["fine_labels"], np.int64)
        if len(labels) != len(pixels) or labels.min() < 0 or labels.max() >= 100:
            raise ValueError("its labels do not match its images")
    except Exception as error:  # a damaged pickle can raise almost anything
        raise BadInput(
            f"{folder / 'train'} is not a whole CIFAR-100 file ({error}). "
            "Delete the folder and get it again with --data cifar100."
        ) from None
    pixels = np.ascontiguousarray(pixels.transpose(0, 2, 3, 1))
    return Images(pixels, labels, 100, f"CIFAR-100, {len(labels):,} images in {folder}")


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not _is_hidden(path.name))


def _image_files(folder: Path, room: int) -> list[Path]:
    found: list[Path] = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not _is_hidden(name)]
        paths = (Path(parent, name) for name in names if not _is_hidden(name))
        found += (path for path in paths if path.suffix.lower() in _SUFFIXES)
        if len(found) > room:
            raise BadInput(f"{folder.parent} has over {MAX_IMAGES:,} images. Give a sample of it.")
    return sorted(found)


def _read_classes(folder: Path, root: Path) -> Images:
    classes = _subfolders(folder)
    paths: list[Path] = []
    labels: list[int] = []
    for label, class_folder in enumerate(classes):
        paths += _image_files(class_folder, MAX_IMAGES - len(paths))
        labels += [label] * (len(paths) - len(labels))
    if not paths:
        raise BadInput(f"--data {root} has no images in class folders. {_LAYOUTS}")
    if len(set(labels)) == 1:
        only = classes[labels[0]]
        raise BadInput(f"--data {root} has only one class, {only.name!r}. {_LAYOUTS}")
    pixels = np.empty((len(paths), SIDE, SIDE, 3), np.uint8)
    resized = 0
    for index, path in enumerate(paths):
        try:
            with Image.open(path) as image:
                colour = image.convert("RGB")
        except Exception as error:  # each of PIL's decoders has its own errors
            raise BadInput(
                f"cannot read the image {path} ({error}). Remove or replace it."
            ) from None
        if colour.size != (SIDE, SIDE):
            colour = ImageOps.fit(colour, (SIDE, SIDE))
            resized += 1
        pixels[index] = np.asarray(colour)
    description = f"{len(paths):,} images of {len(classes)} classes in {root}"
    if resized:
        description += f" ({resized:,} scaled to {SIDE}×{SIDE})"
    return Images(pixels, np.asarray(labels, np.int64), len(classes), description)
