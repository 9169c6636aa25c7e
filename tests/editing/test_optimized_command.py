"""Every gain ends in one command. The runs that check the edits are stood in for."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from edit_helpers import plugin_info, site, status_of, write
from helpers import ENVIRONMENT

from perfadvisor import Edit
from perfadvisor.process.worker import OutOfTime
from perfadvisor.protocol import Observation, Option
from perfadvisor.report.ladder_page import ladder_page
from perfadvisor.results.plugin_info import PluginInfo
from perfadvisor.results.timing import LadderResult, Rung
from perfadvisor.script.editing import patching
from perfadvisor.script.editing.confirming import Confirmation
from perfadvisor.script.target import ScriptTarget

WORKERS, FUSED, WORDS = (
    plugin_info("workers", "2"),
    plugin_info("fused_sgd"),
    PluginInfo(name="words", choice="7"),
)


def model_edit(**more):
    return PluginInfo(name="mine", patch=[Edit("model", "{model}.eval()")], **more)


@pytest.fixture
def hand_over(monkeypatch, tmp_path):
    def call(*stack, patch="p.patch", failing=(), is_late=False):
        def objection(self, methods):
            if is_late:
                raise OutOfTime
            if any(method.plugin.name in failing for method in methods):
                return "it fails"
            self.numerics = "same"

        monkeypatch.setattr(Confirmation, "_objection", objection)
        write("net = Net()\nSGD(p)\nDataLoader(rows, num_workers=args.jobs)")
        status = status_of(
            Observation("model", [site("Net()", "net")]),
            Observation("optimizer", [site("SGD(p)")], "SGD"),
            Observation("loader", [site("jobs)")]),
            options=[Option("--jobs", "value", "jobs")],
        )
        target = ScriptTarget(["python", "train.py"], {}, tmp_path, None)
        runner = SimpleNamespace(target=target, scratch=SimpleNamespace(new_folder=Path.cwd))
        rungs = [Rung(name="baseline", verdict="baseline")]
        result = LadderResult(environment=ENVIRONMENT, settings={}, rungs=rungs)

        def run_words(stack):
            return ["perfadvisor", "run", "--opt", ",".join(each.label for each in stack), "--"]

        edits = patching.prepare(stack, status, runner, bool(patch), result.warnings)
        patching.deliver(edits, result, patch and Path(patch), run_words)
        return result

    return call


@pytest.mark.parametrize(
    ("stack", "how", "plugins", "options"),
    [
        ([WORKERS, FUSED], {}, "", " --jobs 2"),
        ([WORKERS, FUSED, WORDS], {}, "words=7", " --jobs 2"),
        ([WORKERS, FUSED], {"patch": None}, "fused_sgd", " --jobs 2"),
        ([WORKERS, FUSED], {"failing": ["workers"]}, "workers=2", ""),
        ([WORKERS, FUSED], {"is_late": True}, "workers=2,fused_sgd", ""),
        ([WORDS, FUSED, model_edit(after=["words"])], {}, "words=7,mine", ""),
        (
            [FUSED, model_edit(requires=["fused_sgd"])],
            {"failing": ["fused_sgd"]},
            "fused_sgd,mine",
            "",
        ),
        ([WORKERS, PluginInfo(name="w", requires=["workers"])], {}, "workers=2,w", " --jobs 2"),
    ],
)
def test_what_no_edit_reaches_is_turned_on_by_run(hand_over, stack, how, plugins, options):
    run = f"perfadvisor run --opt {plugins} -- " if plugins else ""
    assert " ".join(hand_over(*stack, **how).optimized_command) == f"{run}python train.py{options}"
    assert not Path("p.patch").exists() or "eval" not in Path("p.patch").read_text()


def test_with_nothing_to_keep_there_is_no_command(hand_over):
    assert hand_over().optimized_command is None


def ending(result):
    [steps] = [each for each in ladder_page(result).sections if each.title == "What to do"]
    return [block.text for block in steps.blocks]


def test_a_page_ends_with_the_patch_and_then_the_command(hand_over):
    assert ending(hand_over(FUSED, WORDS)) == [
        "Apply the patch:",
        "patch -p1 < p.patch",
        "Then run your training, with perfadvisor turning on words:",
        "perfadvisor run --opt words=7 -- python train.py",
    ]
