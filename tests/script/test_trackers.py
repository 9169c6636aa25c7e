"""Stand-ins have each tracker's own signatures, and note what a real one would have been told."""

import json
import sys
from pathlib import Path

import pytest
from helpers import perfadvisor

from perfadvisor.worker.probe.side_effect_guards import _TRACKER_CALLS

#: For each tracker: its stand-in, what a script calls to go online, and what must arrive instead.
TRACKERS = {
    "wandb": (
        "def init(project=None, mode=None): note(mode)\ndef login(key=None): note('login')",
        "wandb.login('key'); wandb.init('mine', 'online')",
        ["disabled"],
    ),
    "mlflow": (
        "def set_tracking_uri(uri): note(uri)\n"
        "class MlflowClient:\n"
        "    def __init__(self, tracking_uri=None): note(tracking_uri)",
        "mlflow.set_tracking_uri('databricks'); mlflow.MlflowClient('databricks')",
        [None],
    ),
    "neptune": (
        "class Run:\n    def __init__(self, with_id=None, *, mode=None): note(mode)",
        "neptune.Run(mode='async')",
        ["offline"],
    ),
    "neptune_scale": (
        "class Run:\n    def __init__(self, *, run_id=None, mode=None): note(mode)",
        "neptune_scale.Run(mode='async')",
        ["offline"],
    ),
    "comet_ml": (
        "def start(api_key=None, online=None): note(online)",
        "comet_ml.start(online=True)",
        [False],
    ),
    "swanlab": (
        "def init(project=None, mode=None): note(mode)",
        "swanlab.init(mode='cloud')",
        ["disabled"],
    ),
    "trackio": (
        "def init(project, space_id=None, dataset_id=None): note([space_id, dataset_id])\n"
        "def sync(project): note('sync')\ndef freeze(project): note('freeze')",
        "trackio.init('mine', 'me/space', 'me/data'); trackio.sync('mine'); trackio.freeze('mine')",
        [[None, None]],
    ),
}
VARIABLES = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "DISABLED",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "DVC_STUDIO_OFFLINE": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """What one measured script saw. It ends with that, since its files are thrown away."""
    folder = tmp_path_factory.mktemp("trackers")
    lines = [
        "import json, os, sys, torch",
        "seen = {}",
        f"names = {[*VARIABLES, 'MLFLOW_TRACKING_URI']}",
    ]
    for name, (source, calls, _) in TRACKERS.items():
        Path(folder, f"{name}.py").write_text(f"notes = []\nnote = notes.append\n{source}\n")
        lines += [f"import {name}", calls, f"seen['{name}'] = {name}.notes"]
    lines += [
        "seen['variables'] = {name: os.environ.get(name) for name in names}",
        "sys.exit('SEEN ' + json.dumps(seen))",
    ]
    Path(folder, "train.py").write_text("\n".join(lines))
    flags = ["--allow-unprotected", "--allow-network", "--", sys.executable, "train.py"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(folder / "state"))
        perfadvisor("advise", *flags, cwd=folder, code=1)
    [log] = folder.glob("state/**/*.log")
    return json.loads(log.read_text().partition("SEEN ")[2].splitlines()[0])


def test_every_guard_has_a_stand_in():
    assert set(TRACKERS) == set(_TRACKER_CALLS)


@pytest.mark.parametrize("name", TRACKERS)
def test_a_tracker_stays_offline_whatever_the_script_passes(seen, name):
    assert seen[name] == TRACKERS[name][2]


def test_the_other_trackers_are_turned_off_by_their_variables(seen):
    assert seen["variables"].items() >= VARIABLES.items()
    assert seen["variables"]["MLFLOW_TRACKING_URI"].startswith("file://")
