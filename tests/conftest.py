import os

import pytest
import torch
import two_hosts
import warm
from helpers import CHILD_MARK, IS_WARM, ROOT, write_images
from hypothesis import HealthCheck, settings

from perfadvisor.process.scratch import Scratch
from perfadvisor.worker import repeatable, torch_compat
from perfadvisor.workload import sources

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Tests run side by side on few cores, where spinning threads would slow all of them.
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("PYTHONPATH", f"{ROOT}/tests/site:{ROOT}/tests")
        patch.setenv("COLUMNS", "80")
        patch.delenv("FORCE_COLOR", raising=False)
        with Scratch() as scratch:
            if IS_WARM:
                warm.serve(scratch)
            yield


@pytest.fixture(autouse=True)
def own_folder(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv(CHILD_MARK, f"{os.getpid()}-{request.node.name}")


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("images"), classes=4, each=64)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


def pytest_collection_modifyitems(config, items):
    # `-m gpu` and `-m slow` choose for themselves.
    if not (config.getoption("--slow") or config.getoption("markexpr")):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def arrays(tmp_path_factory, images):
    folder = tmp_path_factory.mktemp("arrays")
    sources.load(str(images), with_test=True).save(folder)
    return folder


@pytest.fixture
def undo_check_patches(monkeypatch):
    """The numerics check patches torch for the life of a worker."""
    for name in (*repeatable._DROPOUTS, "scaled_dot_product_attention"):
        monkeypatch.setattr(torch.nn.functional, name, getattr(torch.nn.functional, name))
    for owner, name in (
        (torch_compat.IndexFetcher, "fetch"),
        (torch_compat.StreamFetcher, "__init__"),
        (torch_compat.StreamFetcher, "fetch"),
        (repeatable.RandomSampler, "__iter__"),
    ):
        monkeypatch.setattr(owner, name, getattr(owner, name))


@pytest.fixture
def hosts(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    yield from two_hosts.make_hosts()
