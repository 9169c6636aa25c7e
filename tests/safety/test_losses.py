"""Measuring loses none of the user's files, processes or output."""

import gzip
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import make_job, perfadvisor, result_of, squeezed

from perfadvisor.advisor import reading
from perfadvisor.commands._setup import _ask_about_gaps
from perfadvisor.errors import BadInput, Failure
from perfadvisor.files import require_writable, state_folder
from perfadvisor.process.scratch import Scratch, require_room
from perfadvisor.script import protection
from perfadvisor.script.network_policy import Network

CHECK = ["ladder", "--no-measure", "--allow-unprotected", "--opt", "fused_adam"]
SCRIPT = ["--", sys.executable, "train.py"]
LOOP = """
model = torch.nn.Linear(4, 1)
optimizer = make(model.parameters())
for step in range(10**6):
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
"""


def sandboxed(method, shell):
    """Returns what it printed."""
    with Scratch() as scratch:
        if cause := protection._refusal(method, scratch, closes_network=False):
            pytest.skip(cause)
        command = method.wrap(["sh", "-c", shell], scratch.new_folder(), scratch.folder, {})
        done = subprocess.run(command, capture_output=True, text=True, start_new_session=True)
        return done.stdout


@pytest.mark.parametrize("method", protection.METHODS, ids=lambda each: each.method)
def test_a_script_can_end_its_own_processes_and_no_other(method):
    with subprocess.Popen(["sleep", "600"], start_new_session=True) as real_run:
        shell = f"kill {real_run.pid} || kill -TERM -{real_run.pid} || echo gone"
        said = sandboxed(method, f"{shell}; sleep 600 & kill $! && echo own")
        is_alive = real_run.poll() is None
        real_run.kill()
    assert (said, is_alive) == ("gone\nown\n", True)


@pytest.mark.parametrize("start", [".", "inside", "../linked"])
def test_a_commit_in_a_copy_stays_out_of_the_real_repository(start, monkeypatch):
    git = "git -c user.name=a -c user.email=a@example.com"
    setup = f"git init -q real && cd real && mkdir inside && {git} commit -qm one --allow-empty"
    subprocess.run(f"{setup} && git worktree add -q ../linked", shell=True, check=True)
    files = {
        path: path.read_bytes() for path in Path("real/.git").resolve().rglob("*") if path.is_file()
    }
    monkeypatch.chdir(Path("real", start))
    said = sandboxed(
        protection.METHODS[-1], f"{git} commit -qm two --allow-empty; git log --format=%s"
    )
    assert said == "two\none\n"
    assert all(path.read_bytes() == content for path, content in files.items())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", '{"schema": 1, "lr": 0.01}'),
        ("README.md", "# Mine"),
        ("index.html", "<!doctype html><title>Mine</title>"),
        ("mine.patch", "diff --git a/x b/x\n--- a/x\n+++ b/x\n@@ -1 +1 @@\n"),
        ("best.yaml", "version: 1\nopt: []\n"),
    ],
)
def test_an_output_replaces_no_file_of_the_users(name, content):
    Path(name).write_text(content)
    with pytest.raises(BadInput, match="perfadvisor did not write it"):
        require_writable(Path(name))


def test_an_output_replaces_an_earlier_one():
    Path("train.py").write_text("import torch" + LOOP.replace("make", "torch.optim.Adam"))
    result_of(*CHECK, "--html", "a", "--markdown", "b", "--patch", "c", *SCRIPT)
    for name in ("result.json", "a", "b", "c"):
        assert Path(name).stat().st_size
        require_writable(Path(name))


def test_no_patch_reaches_outside_the_folder(monkeypatch):
    Path("shared.py").write_text("import torch\ndef make(p):\n    return torch.optim.Adam(p)\n")
    Path("project").mkdir(), monkeypatch.chdir("project")
    start = "import sys, torch\nsys.path.append('..')\nfrom shared import make"
    Path("train.py").write_text(start + LOOP)
    result, done = result_of(*CHECK, "--patch", "p.patch", *SCRIPT)
    assert result["left_to_run"] == ["fused_adam"] and not Path("p.patch").exists()
    # The terminal may fold a long path anywhere.
    assert "shared.pyisoutsidethisfolder" in "".join(done.stderr.split())


def test_a_failed_scripts_log_is_whole_and_its_message_names_the_networks_flag():
    Path("train.py").write_text("import torch\nprint('first', 'x\\n' * 2**20)\nraise SystemExit(3)")
    done = perfadvisor(*CHECK, *SCRIPT, code=1)
    [log] = state_folder().glob("*/*.log")
    assert "first x" in log.read_text() and "add --allow-network" in squeezed(done.stderr)


def test_a_network_that_cannot_be_closed_is_asked_about():
    arguments = protection.METHODS[0], Network("this system cannot close it")
    with pytest.raises(BadInput, match=r"network stays open.*add --allow-network"):
        _ask_about_gaps(make_job(["python"]), *arguments)
    _ask_about_gaps(make_job(["python"], allow_network=True), *arguments)


def test_a_full_tmpdir_is_named():
    with pytest.raises(Failure, match="no space left in TMPDIR"):
        require_room(".", 2**62)


def test_a_packed_trace_past_the_limit_is_refused_before_any_event_is_read(monkeypatch):
    monkeypatch.setattr(reading, "MAX_BYTES", 2**20)
    monkeypatch.setattr(reading, "read_kineto", None)
    # The last member's size is all that the file's end tells.
    Path("t.json.gz").write_bytes(
        gzip.compress(b"[" + b'{"ph":"X"},' * 10**5) + gzip.compress(b"]")
    )
    with pytest.raises(BadInput, match="unpacks to"):
        list(reading.read_timelines([Path("t.json.gz")], print))
