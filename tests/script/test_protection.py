import ctypes
import os
import subprocess
from pathlib import Path

import pytest
from helpers import make_job

from perfadvisor.commands._setup import protected_script
from perfadvisor.errors import BadInput
from perfadvisor.process.scratch import Scratch
from perfadvisor.protocol import Mode
from perfadvisor.script import protection

# Through the shell and its tools, none of which Python's own hooks would see.
CARELESS = """
test "$(cat kept ../data/rows)" = "$(printf 'one\\ntwo')" && test ! -e made || exit 9
echo new > made; echo changed > kept; rm -r old; mv doomed renamed
test "$(cat made kept)" = "$(printf 'new\\nchanged')" || exit 8
if [ "$1" = anywhere ]; then
  echo changed > link; echo new > ../data/made; rm ../data/rows; echo changed > "$2/kept"
fi
exit 0
"""


def system_allows(method):
    """Asked without our sandbox, so that a broken one fails instead of being skipped."""
    if method == "overlay":
        layers = (
            "mkdir l u w && mount -t overlay none -o userxattr,lowerdir=l,upperdir=u,workdir=w l"
        )
        trial = ["unshare", "-Urm", "sh", "-c", f"mount -t tmpfs none /tmp && cd /tmp && {layers}"]
        return subprocess.run(trial, capture_output=True).returncode == 0
    # The kernel's version of Landlock. Before the third, it does not stop a truncation.
    return method == "copy" or ctypes.CDLL(None).syscall(444, None, 0, 1) >= 3


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("method", protection.METHODS, ids=lambda each: each.method)
def test_a_script_sees_its_own_changes_and_nobody_else_does(tmp_path, monkeypatch, method):
    if not system_allows(method.method):
        pytest.skip(f"this system does not allow {method.method}")
    project = tmp_path / "my project, a:b"
    for name, text in {
        "kept": "one\n",
        "old/checkpoint": "",
        "doomed": "",
        "../data/rows": "two\n",
    }.items():
        (project / name).parent.resolve().mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)
    (project / "link").symlink_to(tmp_path / "data/rows")
    monkeypatch.chdir(project)
    before = contents(tmp_path)
    reach = "inside" if method.method == "copy" else "anywhere"
    with Scratch() as scratch:
        for _ in range(2):
            command = ["sh", "-c", CARELESS, "sh", reach, f"/{project}"]
            subprocess.run(
                method.wrap(command, scratch.new_folder(), scratch.folder, {}), check=True
            )
    assert contents(tmp_path) == before


def test_with_a_gap_it_says_what_is_unprotected_and_needs_a_flag(monkeypatch, capsys):
    monkeypatch.setattr(protection, "METHODS", protection.METHODS[2:])
    monkeypatch.delenv("WANDB_MODE", raising=False)
    with Scratch() as scratch:
        with pytest.raises(BadInput, match=r"every file outside this folder.*--allow-unprotected"):
            protected_script(make_job(["true"]), [], scratch)
        target = protected_script(make_job(["true"], allow_unprotected=True), [], scratch)
        assert target.launch(scratch.new_folder(), Mode()).variables["WANDB_MODE"] == "disabled"
    assert "Unprotected:" in capsys.readouterr().err
    assert "WANDB_MODE" not in os.environ and not list(Path().iterdir())
