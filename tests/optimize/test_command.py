"""Whole `optimize` commands. The planted gain is a sleep, so no test depends on a speed."""

import subprocess
import sys
from pathlib import Path

import pytest
from helpers import SMALL, perfadvisor, python, result_of, rungs_of, squeezed, write_plugin

SCRIPT = ["--allow-unprotected", "--", sys.executable, "train.py"]
SOURCE = """\
import time, torch
class Net(torch.nn.Linear):
    waits = True
    def forward(self, x):
        time.sleep(0.1 * self.waits)
        return super().forward(x)
net = Net(4, 4)
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
loader = torch.utils.data.DataLoader(torch.randn(1203, 4), 4, shuffle=True)
for epoch in range(2):
    net.train()
    for x in loader:
        optimizer.zero_grad()
        net(x).square().mean().backward()
        optimizer.step()
    net.eval()
    with torch.no_grad():
        net(x)
    assert not hasattr(net, "breaks"), "at the epoch's end"
    torch.save(net.state_dict(), "net.pt")
print("done")
"""


def plugin(name, line, edit=None, has_trial=True):
    """One that is slow to start gets no trial, so noise cannot keep it from the later stages."""
    body = "from perfadvisor import Edit\n@hookimpl\ndef perfadvisor_model(model):\n    model."
    metadata = f"patch=[Edit('model', {'{model}.' + (edit or line)!r})], slow_start={not has_trial}"
    return ["--plugin", write_plugin(name, body + line, metadata)]


@pytest.mark.slow
def test_the_gain_is_handed_over_without_what_fails_later_or_trains_otherwise():
    Path("train.py").write_text(SOURCE)
    flags = [*plugin("quick", "waits = False"), *plugin("late", "breaks = True", has_trial=False)]
    flags += [*plugin("frozen", "bias.requires_grad = False", has_trial=False)]
    flags += ["--opt", "quick,late,frozen"]
    pages = ["--html", "r.html", "--markdown", "r.md", "--patch", "p.patch"]
    result, done = result_of("optimize", *flags, *pages, *SCRIPT)
    assert (result["recommended"], result["total_steps"]) == (["quick"], 602), result["dropped"]
    assert result["run_seconds"]["before"] > 60 > result["run_seconds"]["after"]
    assert result["went_through"] == ["an epoch's end", "validation", "a save", "the script's end"]
    assert "at the epoch's end" in result["dropped"]["late"]
    assert "changes the training" in result["dropped"]["frozen"]
    answer = squeezed(done.stdout).partition(" GiB.")[0]
    assert answer.startswith("Your run: about") and "Same training." in answer
    assert answer in Path("r.html").read_text() and "Your run: about" in Path("r.md").read_text()
    assert squeezed(perfadvisor("report", "result.json").stdout).startswith(answer)
    assert not Path("net.pt").exists()
    subprocess.run(["patch", "-p1", "-i", "p.patch"], check=True)
    assert python(*result["optimized_command"][1:]).stdout == "done\n"


@pytest.mark.slow
def test_what_is_not_in_effect_is_left_out_of_a_stack_that_gains():
    Path("train.py").write_text(SOURCE)
    body = "@hookimpl\ndef perfadvisor_in_effect():\n    return False\n"
    # An optimization of validation is kept without a trial.
    flags = ["--plugin", write_plugin("idle", body, "saves={'validation': 0.5}")]
    result, _ = result_of(
        "optimize", *flags, *plugin("quick", "waits = False"), "--opt", "quick,idle", *SCRIPT
    )
    assert result["recommended"] == ["quick"] and "no effect" in result["dropped"]["idle"]


@pytest.mark.slow
def test_with_nothing_to_gain_nothing_is_written():
    Path("train.py").write_text(SOURCE)
    flags = [*plugin("idle", "label = 1"), "--opt", "idle", "--patch", "p.patch"]
    result, done = result_of("optimize", *flags, *SCRIPT)
    assert (result["recommended"], result["optimized_command"], result["speedup"]) == (
        [],
        None,
        None,
    )
    assert done.stdout.startswith("No change was shown") and "idle" in done.stdout
    assert not Path("p.patch").exists()


@pytest.mark.slow
def test_a_ladder_withholds_what_fails_at_an_epochs_end():
    Path("train.py").write_text(SOURCE.replace("0.1 *", "0 *"))
    flags = [*plugin("late", "breaks = True"), "--opt", "late,fused_sgd", "--patch", "p.patch"]
    result, _ = result_of("ladder", "--no-measure", *flags, *SCRIPT)
    late = rungs_of(result)["late"]
    assert late["verdict"] == "failed" and "(train.py:19)" in late["reason"]
    assert (
        "fused=True" in Path("p.patch").read_text() and "breaks" not in Path("p.patch").read_text()
    )


@pytest.mark.slow
def test_an_edit_that_alone_fails_later_gives_way_to_its_plugin():
    Path("train.py").write_text(SOURCE.replace("0.1 *", "0 *"))
    flags = [*plugin("mine", "label = 1", edit="breaks = True"), "--patch", "p.patch"]
    result, _ = result_of("ladder", "--no-measure", *flags, "--opt", "mine,fused_sgd", *SCRIPT)
    assert result["left_to_run"] == ["mine", "fused_sgd"] and not Path("p.patch").exists()
    assert "at the epoch's end" in result["edits"][0]["withheld"]


@pytest.mark.slow
def test_a_ladder_does_not_recommend_a_faster_step_that_makes_the_run_longer():
    Path("train.py").write_text(SOURCE.replace("1203", "40"))
    slow_start = plugin("dear", "waits = False; __import__('time').sleep(4)", has_trial=False)
    result, done = result_of("ladder", *slow_start, "--opt", "dear", "--patch", "p.patch", *SCRIPT)
    assert rungs_of(result)["dear"]["verdict"] == "faster" and not Path("p.patch").exists()
    assert (result["recommended"], result["optimized_command"]) == ([], None)
    assert "the whole run does not" in squeezed(done.stdout)


@pytest.mark.slow
def test_the_step_time_is_the_scripts_own_with_its_dropout():
    slow = "\nreal = torch.dropout\ndef slow(*a): time.sleep(0.1); return real(*a)\n"
    slow += "torch._VF.dropout = slow\nclass"
    source = SOURCE.replace("\nclass", slow).replace("time.sleep(0.1 * self.waits)", "")
    Path("train.py").write_text(source.replace("forward(x)", "forward(torch.nn.Dropout()(x))"))
    result, _ = result_of("optimize", "--opt", "none", *SCRIPT)
    assert result["step_ms"]["before"] > 100 and result["run_seconds"]["before"] > 60


@pytest.mark.slow
def test_search_tries_the_scripts_own_switches():
    Path("train.py").write_text("import sys\n" + SOURCE.replace("True\n", "len(sys.argv) < 2\n", 1))
    result, _ = result_of("search", "--opt", "none", "--try=--quick", *SCRIPT)
    assert result["recommended"] == ["try --quick"] and result["total"]["low"] > 1
    assert result["optimized_command"][-2:] == ["train.py", "--quick"]
    assert [rung["name"] for rung in result["rungs"]] == ["baseline", "try --quick"]


@pytest.mark.slow
def test_the_built_in_workload_has_no_length_unless_it_is_given(images):
    flags = [*SMALL, "--data", images, "--opt", "tf32"]
    result, _ = result_of("optimize", *flags)
    assert result["complete"] and result["run_seconds"] == {"before": None, "after": None}


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--patch", "p"], "edits your own script"),
        (["--opt", "bucket_by_length"], "changes the batches"),
    ],
)
def test_what_it_is_not_for_is_refused(flags, said):
    assert said in squeezed(perfadvisor("optimize", *flags, code=2).stderr)


@pytest.mark.slow
def test_a_slower_start_is_charged_to_the_run():
    slow = "import sys\nif sys.argv[1:]: __import__('time').sleep(5)\n"
    source = SOURCE.replace("1203", "60").replace("True\n", "len(sys.argv) < 2\n", 1)
    Path("train.py").write_text(slow + source)
    result, _ = result_of("search", "--opt", "none", "--try=--cache", *SCRIPT)
    assert (
        not result["recommended"]
        and "but the whole run may not" in result["dropped"]["try --cache"]
    )


@pytest.mark.slow
def test_a_change_that_makes_the_script_stop_early_is_dropped():
    Path("train.py").write_text(
        SOURCE.replace(
            'assert not hasattr(net, "breaks"), "at the epoch\'s end"',
            "if hasattr(net, 'breaks'): break",
        )
    )
    result, _ = result_of(
        "optimize", *plugin("late", "breaks = True", has_trial=False), "--opt", "late", *SCRIPT
    )
    assert "it ends early" in result["dropped"]["late"]


ACCUMULATING = """\
import argparse, time, torch
parser = argparse.ArgumentParser()
parser.add_argument("--batch_size", type=int, default=4)
parser.add_argument("--gradient_accumulation_steps", type=int, default=8)
args = parser.parse_args()
torch.manual_seed(0)
net = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
loader = torch.utils.data.DataLoader(torch.randn(3200, 4), args.batch_size)
for epoch in range({epochs}):
    for index, x in enumerate(loader):
        loss = net(x).square().mean()
        time.sleep(0.01)
        (loss / args.gradient_accumulation_steps).backward()
        if (index + 1) % args.gradient_accumulation_steps == 0:
            optimizer.step()
            optimizer.zero_grad()
"""


@pytest.mark.slow
@pytest.mark.parametrize("epochs", ["8", "args.gradient_accumulation_steps"])
def test_accumulation_is_undone_only_if_the_number_of_steps_stays(epochs):
    Path("train.py").write_text(ACCUMULATING.format(epochs=epochs))
    result, _ = result_of("optimize", "--opt", "accumulation_off", *SCRIPT)
    assert result["total_steps"] == 800
    if epochs == "8":
        assert result["recommended"] == ["accumulation_off"], result["dropped"]
        command = " ".join(result["optimized_command"]).replace("=", " ")
        assert "--batch_size 32" in command and "--gradient_accumulation_steps 1" in command
    else:
        assert result["recommended"] == []
        assert "100 steps, not 800" in str(result["dropped"])


ROLLOUTS = """\
import dataclasses, time, torch, tyro
@dataclasses.dataclass
class Settings:
    num_envs: int = 2
settings = tyro.cli(Settings)
class Environments:
    def __init__(self):
        self.num_envs = {count}
    step = time.sleep
envs = Environments()
net = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
for rollout in range(4000 // envs.num_envs):
    envs.step(0.08)
    seen = torch.randn(4 * envs.num_envs, 4)
    for update in range(4):
        optimizer.zero_grad()
        net(seen).square().mean().backward()
        optimizer.step()
"""


@pytest.mark.slow
@pytest.mark.parametrize("count", ["settings.num_envs", "2"])
def test_more_environments_are_offered_only_if_the_scripts_option_makes_them(count):
    pytest.importorskip("tyro")
    Path("train.py").write_text(ROLLOUTS.format(count=count))
    result, _ = result_of("optimize", *SCRIPT)
    assert "more_envs" not in result["recommended"]
    if count == "2":
        assert not result["offers"] and "options" in result["dropped"]["more_envs"]
    else:
        [offer] = result["offers"]
        assert offer["command"][-3:] == ["train.py", "--num-envs", "8"]


@pytest.mark.slow
def test_a_script_with_two_short_trainings_gets_the_length_of_both():
    loop = SOURCE[SOURCE.index("net = Net") : SOURCE.index("print")].replace("1203", "80")
    Path("train.py").write_text(SOURCE[: SOURCE.index("net = Net")] + 2 * loop)
    result, _ = result_of("optimize", *plugin("quick", "waits = False"), "--opt", "quick", *SCRIPT)
    assert (result["recommended"], result["total_steps"]) == (["quick"], None), result["dropped"]
    assert result["run_seconds"]["before"] > 8  # each training sleeps for 4 s


@pytest.mark.slow
def test_an_edit_that_trains_otherwise_than_its_plugin_is_withheld():
    Path("train.py").write_text(SOURCE)
    wrong = plugin("quick", "waits = False", edit="bias.requires_grad = net.waits = False")
    result, _ = result_of("optimize", *wrong, "--opt", "quick", "--patch", "p.patch", *SCRIPT)
    assert result["left_to_run"] == ["quick"] and not Path("p.patch").exists()
