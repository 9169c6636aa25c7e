import contextlib
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import perfadvisor as command
from helpers import python, result_of, write_plugin
from traces import Trace

import perfadvisor
from perfadvisor.testing import CLAUSES, check_plugin

SCALED = """
    @hookimpl
    def perfadvisor_model(model, settings):
        model.factor = settings["factor"]
"""
APPLYING = """
import perfadvisor
perfadvisor.apply("channels_last", "set_to_none", "scaled.py", settings={"scaled.factor": "3"})

import torch
model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(STEPS):
    optimizer.zero_grad(set_to_none=False)
    assert model[0].weight.grad is None
    model(torch.randn(2, 3, 8, 8)).square().mean().backward()
    optimizer.step()
print(model[0].weight.is_contiguous(memory_format=torch.channels_last), repr(model.factor))
"""


@pytest.mark.slow
def test_ladder_works_from_a_script_without_a_main_guard(images):
    plugin = write_plugin(
        "scaled", SCALED + "        assert model.factor == 2.5", "settings={'factor': 1.0}"
    )
    Path("try.py").write_text(f"""import perfadvisor
print("once")
result = perfadvisor.ladder(model="convnet", data={str(images)!r}, keep_all=True,
                            plugin=[{str(plugin)!r}], opt=["scaled"], set={{"scaled.factor": 2.5}})
assert isinstance(result, perfadvisor.LadderResult) and result.rungs[1].speedup.value > 0
assert "<td>scaled</td>" in result._repr_html_() and "<svg" not in result._repr_html_()
print(result)
""")
    printed = python("try.py", cold=True).stdout
    assert printed.count("once") == 1 and "Recommended" in printed


@pytest.mark.slow
def test_advise_returns_its_result_and_raises_its_message():
    trace = Trace().steps(lambda t: t.host("data", 9000)).save("-odd.json")
    result = perfadvisor.advise(Path(trace))
    assert isinstance(result, perfadvisor.AdviseResult) and result.findings[0].id == "input_bound"
    with pytest.raises(perfadvisor.Failure, match=r"^cannot read nowhere\.json"):
        perfadvisor.advise("nowhere.json")
    with pytest.raises(perfadvisor.Failure, match=r"^No such option.*--bugdet"):
        perfadvisor.ladder(bugdet=1)


@pytest.mark.slow
def test_apply_blocks_optimizations_on_and_they_are_then_the_baseline():
    write_plugin("scaled", SCALED, "settings={'factor': 1.0}")
    Path("train.py").write_text(APPLYING.replace("STEPS", "6"))
    assert python("train.py", cold=True).stdout == "True 3.0\n"
    Path("train.py").write_text(APPLYING.replace("STEPS", "10**9"))
    flags = ["--opt", "nhwc", "--allow-unprotected"]
    result, _ = result_of("ladder", *flags, "--", sys.executable, "train.py")
    assert result["rungs"][1]["verdict"] == "already_on"


def test_apply_refuses_conflicts_across_calls_and_imports_only_what_is_asked_for():
    code = """import sys, perfadvisor
perfadvisor.apply("amp")
assert "perfadvisor_plugins.layers.nhwc" not in sys.modules
perfadvisor.apply("bfloat16")"""
    Path("both.py").write_text(code)
    assert "amp and bf16 conflict" in python("both.py", code=1).stderr


def test_a_plugins_setting_is_checked_against_its_metadata():
    flags = ["run", "--plugin", write_plugin("scaled", SCALED, "settings={'factor': 1.0}"), "--set"]
    assert "Did you mean factor?" in command(*flags, "scaled.facter=2", code=2).stderr
    assert "scaled.factor cannot be 'big'" in command(*flags, "scaled.factor=big", code=2).stderr


@pytest.mark.slow
def test_a_new_plugin_passes_its_own_test_and_installs(monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    command("new-plugin", "My-Idea")
    with contextlib.chdir("My-Idea"):
        assert " passed" in python("-m", "pytest", "-q").stdout
    install = "pip install -q --no-deps --no-build-isolation --no-index --target site ./My-Idea"
    subprocess.run([sys.executable, "-m", *install.split()], check=True)
    [entry_points] = Path("site").glob("*.dist-info/entry_points.txt")
    assert "my_idea = perfadvisor_my_idea" in entry_points.read_text()
    assert Path("site/perfadvisor_my_idea.py").exists()


@pytest.mark.slow
def test_the_contract_fails_a_plugin_that_does_not_take_effect_or_does_not_load():
    idle = write_plugin("idle", "@hookimpl\ndef perfadvisor_in_effect(): return False")
    with pytest.raises(AssertionError, match="workload: it was applied, but did not take effect"):
        check_plugin(idle, CLAUSES[:2])
    with pytest.raises(AssertionError, match=r"card: could not be loaded: NameError"):
        check_plugin(write_plugin("broken", "oops"))
