"""Data sets that are folders of images, one for each class."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from perfadvisor.errors import BadInput
from perfadvisor.workload.images import SIDE, Images, Split

MAX_IMAGES = 2_000_000  # they are held in memory, at 3 kB each
#: Without a test folder, training keeps one image in this many back for validation.
HOLD_OUT_EVERY = 10
LAYOUTS = (
    "Give a torchvision CIFAR or MNIST folder, a folder with train/CLASS/IMAGE, or one with "
    "CLASS/IMAGE."
)
_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_TEST_NAMES = ("val", "valid", "validation", "test")


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not _is_hidden(path.name))


def _image_files(folder: Path, max_files: int) -> list[Path]:
    files: list[Path] = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not _is_hidden(name)]
        paths = (Path(parent, name) for name in names if not _is_hidden(name))
        files += (path for path in paths if path.suffix.lower() in _SUFFIXES)
        if len(files) > max_files:
            raise BadInput(f"{folder.parent} has over {MAX_IMAGES:,} images. Give a sample of it.")
    return sorted(files)


def _read_split(folder: Path, classes: Sequence[str]) -> tuple[Split, int]:
    """Return the split, and the number of images that had to be resized.

    Labels are assigned by class name, since a split may lack a class.
    """
    label_of = {name: label for label, name in enumerate(classes)}
    paths: list[Path] = []
    labels: list[int] = []
    for class_folder in subfolders(folder):
        if class_folder.name not in label_of:
            raise BadInput(
                f"{class_folder} is not a class of the training images. Rename or move it."
            )
        paths += _image_files(class_folder, MAX_IMAGES - len(paths))
        labels += [label_of[class_folder.name]] * (len(paths) - len(labels))
    if not paths:
        raise BadInput(f"--data {folder} has no images in class folders. {LAYOUTS}")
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
    return (pixels, np.asarray(labels, np.int64)), resized


def read_image_folders(root: Path, with_test: bool) -> Images:
    splits = {folder.name.lower(): folder for folder in subfolders(root) if subfolders(folder)}
    train = splits.get("train", root)
    classes = [folder.name for folder in subfolders(train)]
    (pixels, labels), resized = _read_split(train, classes)
    if labels[0] == labels[-1]:
        raise BadInput(f"--data {root} has only one class, {classes[labels[0]]!r}. {LAYOUTS}")
    description = f"{len(labels):,} images of {len(classes)} classes in {root}"
    if resized:
        description += f" ({resized:,} scaled to {SIDE}×{SIDE})"
    test = None
    test_folders = [splits[name] for name in _TEST_NAMES if name in splits and train != root]
    if with_test and test_folders:
        test = _read_split(test_folders[0], classes)[0]
        description += f"; validation on {test_folders[0].name}/"
    elif with_test:
        is_held_out = np.arange(len(labels)) % HOLD_OUT_EVERY == 0
        test, pixels, labels = (
            (pixels[is_held_out], labels[is_held_out]),
            pixels[~is_held_out],
            labels[~is_held_out],
        )
        description += (
            f"; it has no test folder, so {is_held_out.sum():,} are held out for validation"
        )
    return Images(pixels, labels, len(classes), description, test)
