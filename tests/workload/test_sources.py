import hashlib
import io
import os
import pickle
import tarfile

import numpy as np
import pytest
from helpers import SHARED, write_images
from PIL import Image
from torchvision.datasets import CIFAR100

from perfadvisor.errors import BadInput, Failure
from perfadvisor.workload import download, sources


def cifar_file():
    planes = np.repeat(np.array([10, 20, 30], np.uint8), 1024)
    return pickle.dumps({"data": np.stack([planes] * 3), "fine_labels": [5, 0, 99]}, protocol=2)


@pytest.mark.parametrize("layout", ["", "train", "wrapper/train", "Train"])
def test_image_folders_in_every_layout(tmp_path, layout):
    root = tmp_path / "set"
    classes = write_images(root / layout)
    if layout:
        write_images(classes.parent / "val", each=1)
    (classes / ".ipynb_checkpoints").mkdir()
    (classes / "class0" / "._0.png").write_bytes(b"a resource fork")
    (classes / "class0" / "Thumbs.db").write_bytes(b"")
    assert sources.load(str(root), tmp_path).labels.tolist() == [0] * 4 + [1] * 4


def test_other_sizes_and_modes_are_converted_and_that_is_said(tmp_path):
    root = write_images(tmp_path / "set")
    Image.new("L", (64, 48), 7).save(root / "class1" / "grey.PNG")
    images = sources.load(str(root), tmp_path)
    assert (images.pixels[-1] == 7).all()
    assert "1 scaled to 32×32" in images.description


@pytest.mark.parametrize("given", ["data", "data/cifar-100-python", None, "cifar100"])
def test_a_torchvision_folder_is_read_and_found_without_a_flag(tmp_path, given):
    (tmp_path / "data/cifar-100-python").mkdir(parents=True)
    (tmp_path / "data/cifar-100-python/train").write_bytes(cifar_file())
    images = sources.load(given, tmp_path)
    assert images.pixels[2, 31, 0].tolist() == [10, 20, 30]
    assert (images.labels.tolist(), images.classes) == ([5, 0, 99], 100)


@pytest.mark.parametrize("content", [cifar_file()[:500], pickle.dumps(os.getcwd)])
def test_a_damaged_or_foreign_pickle_is_refused(tmp_path, content):
    (tmp_path / "train").write_bytes(content)
    with pytest.raises(BadInput, match="not a whole CIFAR-100 file"):
        sources.load(str(tmp_path), tmp_path)


def test_without_data_the_images_are_generated_and_named_so(tmp_path):
    images = sources.load(None, tmp_path)
    assert images.pixels.shape == (50_000, 32, 32, 3) and "generated" in images.description


def test_too_many_images_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_IMAGES", 5)
    with pytest.raises(BadInput, match="over 5 images"):
        sources.load(str(write_images(tmp_path / "set")), tmp_path)


@pytest.fixture
def archive(tmp_path, monkeypatch):
    path = tmp_path / "archive.tar.gz"
    with tarfile.open(path, "w:gz") as members:
        for name in ("train", "test", "meta"):
            member = tarfile.TarInfo(f"cifar-100-python/{name}")
            member.size = len(cifar_file())
            members.addfile(member, io.BytesIO(cifar_file()))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(download, "URL", path.as_uri())
    monkeypatch.setattr(download, "MD5", hashlib.md5(path.read_bytes()).hexdigest())
    return path


def test_the_download_is_the_file_that_torchvision_expects():
    assert CIFAR100.tgz_md5 == download.MD5
    assert CIFAR100.base_folder == download.CIFAR100_FOLDER


def test_the_download_happens_once(tmp_path, archive):
    assert len(sources.load("cifar100", tmp_path).labels) == 3
    archive.unlink()
    assert len(sources.load("cifar100", tmp_path).labels) == 3


@pytest.mark.parametrize(
    "damage", [lambda path: path.unlink(), lambda path: path.write_text("<html>")]
)
def test_a_failed_download_says_how_to_go_on_offline(tmp_path, archive, damage):
    damage(archive)
    with pytest.raises(Failure, match="To go on offline, use --data synthetic"):
        sources.load("cifar100", tmp_path)
    assert "generated" in sources.load(None, tmp_path).description


def test_the_real_sample(tmp_path):
    sample = SHARED / "data/cifar100-sample.tar.gz"
    if not sample.exists():
        pytest.skip("needs the CIFAR-100 sample beside the checkout")
    with tarfile.open(sample) as members:
        members.extractall(tmp_path / "unpacked", filter="data")
    images = sources.load(str(tmp_path / "unpacked"), tmp_path)
    assert np.bincount(images.labels).tolist() == [80] * 100
    assert images.pixels.mean(axis=(0, 1, 2)) / 255 == pytest.approx(
        [0.507, 0.487, 0.441], abs=0.01
    )
