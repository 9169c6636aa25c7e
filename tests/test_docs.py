import json
import os
import re
import runpy
import shlex
import sys
import tomllib
from pathlib import Path

import pytest
from helpers import ROOT, perfadvisor, result_of
from traces import Trace, advise, ids


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.splitlines())
    return [
        shlex.split(line, comments=True)[1:] for line in lines if line.startswith("perfadvisor ")
    ]


def test_the_generated_pages_are_current():
    for path, content in runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]().items():
        assert path.read_text() == content, "run python docs/generate.py"


def slug(heading):
    """Returns the anchor that GitHub gives a heading."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def test_every_link_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            headings = re.findall("^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in map(slug, headings), (page, anchor)


def run_briefly(words, *flags):
    """Runs a documented command with extra flags, and with this Python as its `python`."""
    end = words.index("--") if "--" in words else len(words)
    script = [sys.executable if word == "python" else word for word in words[end:]]
    return perfadvisor(*words[:end], *flags, *script)


@pytest.mark.slow
def test_the_readmes_commands_run_on_the_example():
    Path("examples").symlink_to(ROOT / "examples")
    found = [words for words in commands("README.md") if "examples/scripts/slow.py" in words]
    assert [words[0] for words in found] == ["optimize", "advise", "ladder"]
    for words in found:
        one_optimization = [] if words[0] == "advise" else ["--opt", "anomaly_off"]
        run_briefly(words, "--allow-unprotected", *one_optimization)
    assert "anomaly_off" in Path("report.html").read_text()


@pytest.mark.slow
def test_the_plugin_page_leads_to_a_rung_in_ten_lines_and_to_a_finding(images):
    plugin, rule = blocks("docs/plugins.md", "python")
    assert len([line for line in plugin.splitlines() if line]) <= 10
    Path("mine.py").write_text(plugin)
    result, done = result_of(*commands("docs/plugins.md")[0], "--data", images)
    assert result["rungs"][1]["numerics"] == "same" and result["rungs"][1]["speedup"]
    assert "inplace_relu" in done.stdout
    Path("rule.py").write_text(rule)
    trace = Trace().steps(lambda t: t.host("aten::clamp_min", 400, "cpu_op"))
    assert ids(advise(trace.save(), plugins=[Path("rule.py")])) == ["relu_copies"]


@pytest.mark.slow
def test_the_integration_pages_files_lead_to_the_frameworks_own_option(monkeypatch):
    integration, framework, script = blocks("docs/integrations.md", "python")
    project = tomllib.loads(blocks("docs/integrations.md", "toml")[0])["project"]
    [(group, entries)] = project["entry-points"].items()
    # Lay the package out as pip would.
    site = Path("site-packages").resolve()
    (metadata := site / "perfadvisor_mill-1.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Name: {project['name']}\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[{group}]\nmill = {entries['mill']}\n")
    (site / "perfadvisor_mill.py").write_text(integration)
    (site / "mill.py").write_text(framework)
    monkeypatch.setenv("PYTHONPATH", f"{site}:{os.environ['PYTHONPATH']}")
    Path("train.py").write_text(script)
    run_briefly(commands("docs/integrations.md")[0], "--allow-unprotected", "--json", "r.json")
    result = json.loads(Path("r.json").read_text())
    assert (result["header"]["Framework"], result["total_steps"]) == ("Mill", 48)
    assert "epochs=3, half=True)" in Path("mill.patch").read_text()


def test_the_shell_completes_commands_optimizations_and_configs():
    for typed, expected in (
        ("la", "ladder"),
        ("ladder --opt amp,nh", "amp,nhwc"),
        ("train --config fast", "fastresnet"),
    ):
        words = {"COMP_WORDS": f"perfadvisor {typed}", "COMP_CWORD": str(len(typed.split()))}
        variables = os.environ | words | {"_PERFADVISOR_COMPLETE": "complete_bash"}
        assert perfadvisor(env=variables).stdout.split() == [expected]
