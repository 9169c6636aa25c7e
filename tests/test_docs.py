import json
import os
import re
import runpy
import shlex
import sys
from pathlib import Path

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
    """The anchor that GitHub gives it."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def test_every_link_leads_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            headings = re.findall("^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in map(slug, headings), (page, anchor)


def test_the_readmes_commands_run(images):
    """With flags added that make each one brief and offline."""
    Path("examples").symlink_to(ROOT / "examples")
    brief = {
        "optimize": ["--allow-unprotected", "--opt", "anomaly_off"],
        "advise": ["--allow-unprotected"],
        "ladder": ["--allow-unprotected", "--opt", "anomaly_off"],
        "search": ["--opt", "tf32", "--device", "cpu", "--data", images],
        "train": ["--steps", 2, "--data", images],
    }
    found = commands("README.md")
    assert [words[0] for words in found] == list(brief)
    for words in found:
        end = words.index("--") if "--" in words else len(words)
        script = [sys.executable if word == "python" else word for word in words[end:]]
        perfadvisor(*words[:end], *brief[words[0]], *script)
    assert "anomaly_off" in Path("report.html").read_text()
    assert json.loads(Path("runs/best/result.json").read_text())["parameters"] < 200_000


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


def test_the_shell_completes_commands_optimizations_and_configs():
    for typed, expected in (
        ("la", "ladder"),
        ("ladder --opt amp,nh", "amp,nhwc"),
        ("train --config fast", "fastresnet"),
    ):
        words = {"COMP_WORDS": f"perfadvisor {typed}", "COMP_CWORD": str(len(typed.split()))}
        variables = os.environ | words | {"_PERFADVISOR_COMPLETE": "complete_bash"}
        assert perfadvisor(env=variables).stdout.split() == [expected]
