import contextlib
import gzip
import hashlib
import http.server
import io
import os
import pickle
import socket
import subprocess
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest
from helpers import SHARED, write_images
from PIL import Image
from torchvision.datasets import CIFAR10, CIFAR100, MNIST

from perfadvisor.errors import BadInput, Failure
from perfadvisor.workload import download, image_folders, sources
from perfadvisor.workload.published import PUBLISHED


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
    assert sources.load(str(root)).labels.tolist() == [0] * 4 + [1] * 4


def test_other_sizes_and_modes_are_converted_and_that_is_said(tmp_path):
    root = write_images(tmp_path / "set")
    Image.new("L", (64, 48), 7).save(root / "class1" / "grey.PNG")
    images = sources.load(str(root))
    assert (images.pixels[-1] == 7).all()
    assert "1 scaled to 32×32" in images.description


@pytest.mark.parametrize("given", ["data", "data/cifar-100-python", None, "cifar100"])
def test_a_torchvision_folder_is_read_and_found_without_a_flag(tmp_path, given):
    (tmp_path / "data/cifar-100-python").mkdir(parents=True)
    (tmp_path / "data/cifar-100-python/train").write_bytes(cifar_file())
    images = sources.load(given)
    assert images.pixels[2, 31, 0].tolist() == [10, 20, 30]
    assert (images.labels.tolist(), images.classes) == ([5, 0, 99], 100)


@pytest.mark.parametrize("content", [cifar_file()[:500], pickle.dumps(os.getcwd)])
def test_a_damaged_or_foreign_pickle_is_refused(tmp_path, content):
    (tmp_path / "train").write_bytes(content)
    with pytest.raises(BadInput, match="not a whole CIFAR-100 file"):
        sources.load(str(tmp_path))


def test_without_data_the_images_are_generated_and_named_so(tmp_path):
    images = sources.load(None)
    assert images.pixels.shape == (50_000, 32, 32, 3) and "generated" in images.description


def test_too_many_images_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(image_folders, "MAX_IMAGES", 5)
    with pytest.raises(BadInput, match="over 5 images"):
        sources.load(str(write_images(tmp_path / "set")))


@pytest.fixture
def archive(tmp_path, monkeypatch):
    path = tmp_path / "archive.tar.gz"
    with tarfile.open(path, "w:gz") as members:
        for name in ("train", "test", "meta"):
            member = tarfile.TarInfo(f"cifar-100-python/{name}")
            member.size = len(cifar_file())
            members.addfile(member, io.BytesIO(cifar_file()))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(CIFAR100, "url", f"http://127.0.0.1:{server.server_port}/{path.name}")
    monkeypatch.setattr(CIFAR100, "tgz_md5", hashlib.md5(path.read_bytes()).hexdigest())
    monkeypatch.setattr(
        CIFAR100, "_check_integrity", lambda self: Path(self.root, "cifar-100-python").exists()
    )
    monkeypatch.setattr(CIFAR100, "_load_meta", lambda _: None)

    def run_here(command, **_):
        """So that torchvision has the address above."""
        with contextlib.redirect_stdout(io.StringIO()) as said, contextlib.suppress(SystemExit):
            download.main(*command[-2:])
            return subprocess.CompletedProcess(command, 0)
        return subprocess.CompletedProcess(command, 1, said.getvalue())

    monkeypatch.setattr(download.subprocess, "run", run_here)
    monkeypatch.setattr(download.socket, "setdefaulttimeout", lambda _: None)
    yield path
    server.shutdown()
    server.server_close()


def test_the_files_are_where_torchvision_puts_them():
    for name, theirs in (("cifar100", CIFAR100), ("cifar10", CIFAR10)):
        assert PUBLISHED[name].folder == theirs.base_folder
        assert PUBLISHED[name].train == [file for file, _ in theirs.train_list]
    mnist = PUBLISHED["mnist"]
    assert [f"{name}.gz" for name in mnist.train + mnist.test] == [f for f, _ in MNIST.resources]


def test_with_no_network_the_download_names_the_cause_and_leaves_nothing(tmp_path, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        with pytest.raises(Failure, match=r"Connection refused.*To go on offline"):
            sources.load("cifar10", "mine")
    assert not [path for path in Path("mine").rglob("*") if path.is_file()]


def test_the_tutorials_data_path_is_where_it_downloads_to(tmp_path, archive):
    assert len(sources.load(None, "mine", with_test=True).test[1]) == 3
    assert (tmp_path / "mine/cifar-100-python/train").exists()


def test_cifar10_is_read_from_its_five_batches(tmp_path):
    (folder := tmp_path / "data/cifar-10-batches-py").mkdir(parents=True)
    for label, name in enumerate([*PUBLISHED["cifar10"].train, "test_batch"]):
        batch = {b"data": np.full((2, 3072), label, np.uint8), b"labels": [label] * 2}
        (folder / name).write_bytes(pickle.dumps(batch, protocol=2))
    images = sources.load("CIFAR-10", with_test=True)
    assert images.labels.tolist() == images.pixels[:, 0, 0, 0].tolist() == sorted([*range(5)] * 2)
    assert (images.classes, images.test[1].tolist()) == (10, [5, 5])


@pytest.mark.parametrize("packed", [False, True])
def test_mnist_is_padded_and_never_mirrored(tmp_path, packed):
    (folder := tmp_path / "set/MNIST/raw").mkdir(parents=True)
    files = [bytes(16) + bytes([9]) * 784 * 2, bytes(8) + bytes([3, 7])] * 2
    for name, content in zip(
        PUBLISHED["mnist"].train + PUBLISHED["mnist"].test, files, strict=True
    ):
        (folder / (f"{name}.gz" if packed else name)).write_bytes(
            gzip.compress(content) if packed else content
        )
    images = sources.load("set", with_test=True)
    assert images.pixels[0, 1:3, 2].tolist() == [[0, 0, 0], [9, 9, 9]]
    assert (images.test[1].tolist(), images.defaults["flip"]) == ([3, 7], False)


def test_test_labels_go_by_the_class_name(tmp_path):
    write_images(tmp_path / "set/train", classes=3)
    write_images(tmp_path / "set/test", classes=1, each=2)
    (tmp_path / "set/test/class0").rename(tmp_path / "set/test/class2")
    assert sources.load("set", with_test=True).test[1].tolist() == [2, 2]
    (tmp_path / "set/test/class2").rename(tmp_path / "set/test/other")
    with pytest.raises(BadInput, match="other is not a class of the training images"):
        sources.load("set", with_test=True)


def test_without_a_test_folder_a_tenth_is_held_out(tmp_path):
    images = sources.load(str(write_images(tmp_path / "set", each=10)), with_test=True)
    assert (len(images.labels), images.test[1].tolist()) == (18, [0, 1])
    assert not any((images.pixels == held).all(axis=(1, 2, 3)).any() for held in images.test[0])
    assert "2 are held out" in images.description


def test_the_download_happens_once(tmp_path, archive):
    assert len(sources.load("cifar100").labels) == 3
    archive.unlink()
    assert len(sources.load("cifar100").labels) == 3


@pytest.mark.parametrize(
    "damage", [lambda path: path.unlink(), lambda path: path.write_text("<html>")]
)
def test_a_failed_download_says_how_to_go_on_offline(tmp_path, archive, damage):
    damage(archive)
    with pytest.raises(Failure, match="To go on offline, use --data synthetic"):
        sources.load("cifar100")
    assert "generated" in sources.load(None).description


@pytest.mark.slow
def test_the_real_sample(tmp_path):
    sample = SHARED / "data/cifar100-sample.tar.gz"
    if not sample.exists():
        pytest.skip("needs the CIFAR-100 sample beside the checkout")
    with tarfile.open(sample) as members:
        members.extractall(tmp_path / "unpacked", filter="data")
    images = sources.load(str(tmp_path / "unpacked"))
    assert np.bincount(images.labels).tolist() == [80] * 100
    assert images.pixels.mean(axis=(0, 1, 2)) / 255 == pytest.approx(
        [0.507, 0.487, 0.441], abs=0.01
    )
