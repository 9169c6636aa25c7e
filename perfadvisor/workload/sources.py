"""Turns `--data` into arrays of 32×32 images, once, before any rank starts."""

from pathlib import Path

import numpy as np

from perfadvisor.errors import BadInput
from perfadvisor.files import cache_folder, expanded
from perfadvisor.workload.download import download
from perfadvisor.workload.image_folders import LAYOUTS, read_image_folders, subfolders
from perfadvisor.workload.images import SIDE, Images, Split
from perfadvisor.workload.published import PUBLISHED

GENERATED_IMAGES = 50_000  # as in CIFAR-100, so that an epoch is as long
GENERATED_TEST_IMAGES = 1000  # there is nothing to learn, so a short validation will do
SYNTHETIC = "synthetic: generated images in the shape of CIFAR-100"


def load(data: str | None, data_path: str | None = None, with_test: bool = False) -> Images:
    name = (data or "cifar100").lower().replace("-", "")
    is_local_folder = data not in (None, name) and Path(data or "").exists()
    try:
        if name == "synthetic" and not is_local_folder:
            return _generate(with_test)
        if name not in PUBLISHED or is_local_folder:
            return _read_folder(expanded(data or ""), with_test)
        dataset, given_root = PUBLISHED[name], expanded(data_path) if data_path else None
        for root in filter(None, (given_root, Path("data"), cache_folder())):
            if folder := dataset.folder_under(root):
                return dataset.read(folder, with_test)
        if data is None and given_root is None:
            return _generate(with_test)
        if data is None and given_root and (given_root / "train").is_dir():
            return _read_folder(given_root, with_test)
        return dataset.read(download(dataset, given_root or cache_folder()), with_test)
    except OSError as error:
        raise BadInput(f"cannot read {error.filename}: {error.strerror}.") from None


def _generate(with_test: bool) -> Images:
    generator = np.random.default_rng(0)

    def split(count: int) -> Split:
        pixels = generator.integers(0, 256, (count, SIDE, SIDE, 3), dtype=np.uint8)
        return pixels, generator.integers(0, 100, count)

    train = split(GENERATED_IMAGES)
    test = split(GENERATED_TEST_IMAGES) if with_test else None
    return Images(*train, 100, SYNTHETIC, test, is_generated=True)


def _read_folder(root: Path, with_test: bool) -> Images:
    if not root.is_dir():
        problem = "is a file; if it is an archive, unpack it" if root.exists() else "does not exist"
        raise BadInput(
            f"--data {root} {problem}. {LAYOUTS} Or use {', '.join(PUBLISHED)} or synthetic."
        )
    for published in PUBLISHED.values():
        if folder := published.folder_under(root):
            return published.read(folder, with_test)
    folders = subfolders(root)
    # Unpacking an archive often leaves one folder around the data set.
    if len(folders) == 1 and (folders[0] / "train").exists():
        return _read_folder(folders[0], with_test)
    return read_image_folders(root, with_test)
