"""What a release wrote, and what programs were written against, keeps working."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
from helpers import perfadvisor, result_of, rungs_of

from perfadvisor.report.formats import to_html, to_markdown
from perfadvisor.report.pages import build_page
from perfadvisor.results.store import KINDS, read_result
from perfadvisor.testing import check_plugin

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/surface.json"))
RESULTS = sorted(HERE.glob("*/results/*.json"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def stored(release, name):
    return json.loads((release / name).read_text())


def assert_holds(new, old):
    """Keys may have been added."""
    if isinstance(old, dict):
        for key in old:
            assert_holds(new[key], old[key])
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_holds(*pair)
    else:
        assert new == old


@each_release
def test_every_name_hook_and_flag_is_still_there(release):
    now = runpy.run_path(str(HERE / "surface.py"))["surface"]()
    for thing, parts in stored(release, "surface.json").items():
        if thing.startswith("entry points"):  # users give the name, never the module behind it
            parts = [part.partition(" = ")[0] for part in parts]
        assert set(parts) <= set(now[thing]), thing
        by_position = [part for part in parts if part.startswith("positional")]
        assert now[thing][: len(by_position)] == by_position, thing
        added = set(now[thing]) - set(parts)
        assert all(p.endswith("=") for p in added if p.startswith(("positional", "keyword"))), thing


@pytest.mark.parametrize("file", RESULTS, ids=lambda path: f"{path.parents[1].name}-{path.stem}")
def test_a_result_opens_whole_and_is_shown(file):
    result = read_result(file)
    assert_holds(json.loads(result.to_json()), json.loads(file.read_text()))
    assert perfadvisor("report", file).stdout.count("\n") > 3
    page = build_page(result)
    assert result.created in to_html(page, whole=False) and "Environment" in to_markdown(page)


def test_there_is_a_result_of_every_kind():
    assert {read_result(file).kind for file in RESULTS} == set(KINDS)


def test_a_rung_that_was_judged_by_memory_is_still_known_as_that():
    rungs = read_result(HERE / "8ec4526/results/ladder.json").rungs
    assert [rung.name for rung in rungs if rung.goal == "memory"] == ["activation_checkpointing"]


@each_release
def test_an_interrupted_ladder_goes_on(release, images):
    earlier = stored(release, "results/ladder-interrupted.json")
    earlier["settings"]["asked"]["folder"] = str(Path.cwd())
    (folder := Path("state/perfadvisor/1-ladder-1")).mkdir(parents=True)
    (folder / "result.json").write_text(json.dumps(earlier))
    Path("images").symlink_to(images)
    result, _ = result_of("ladder", "--resume")
    assert result["complete"] and list(rungs_of(result))[1:] == earlier["settings"]["optimizations"]
    assert result["rungs"][1]["rounds"] == earlier["rungs"][1]["rounds"]


@each_release
def test_a_training_resumes_with_its_weights_and_a_config_is_taken(release, images):
    Path("images").symlink_to(images)
    shutil.copytree(release / "training", "out")
    trained = stored(release, "results/train.json")
    flags = ["--model", "convnet", "--data", "images", "--workers", 0, "--batch-size", 64]
    flags += ["--opt", "amp=fp16,nhwc", "--device", "cpu", "--out", "out", "--steps"]
    same, done = result_of("train", *flags, 4)
    assert "Resuming at step 4" in done.stderr
    assert (same["weights_sha256"], same["epochs"]) == (trained["weights_sha256"], trained["epochs"])
    assert result_of("train", *flags, 5)[0]["weights_sha256"] != trained["weights_sha256"]
    settings = result_of("run", "--config-file", release / "best.yaml")[0]["settings"]
    assert (settings["model"], settings["batch_size"], settings["lr"]) == ("convnet", 64, 0.05)


@each_release
def test_a_package_from_new_plugin_keeps_the_contract(release):
    outcomes = check_plugin(release / "my_idea/perfadvisor_my_idea.py", ["card", "workload"])
    assert set(outcomes.values()) == {"passed"}
