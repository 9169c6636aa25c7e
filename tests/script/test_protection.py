import ctypes
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import make_job

from perfadvisor.commands._setup import protected_script
from perfadvisor.errors import BadInput
from perfadvisor.process.scratch import Scratch
from perfadvisor.protocol import Mode
from perfadvisor.script import protection
from perfadvisor.script.sandbox import copying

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


#: As root, in mounts of its own, it lays a project out. Then it is another user, in that group.
SHARED_MACHINE = """
set -e
mount -t tmpfs none /mnt && cp -r "$1" /mnt/sandbox && mkdir -m 777 /mnt/scratch /mnt/scratch/own
mkdir -p /mnt/project/logs /mnt/project/volume && cd /mnt/project
test "$2" = group || mount -t tmpfs none volume
echo one > kept; echo one > logs/kept; echo one > volume/kept
chown -R 1234:5678 . && chmod -R g+ws .
echo '["overlay", "/mnt/scratch", {}, true, 10000000]' > /mnt/scratch/own/sandbox.json
test "$3" = root || user="setpriv --reuid 4321 --regid 4321 --groups 5678 env HOME=/mnt/none"
$user /usr/bin/python3 -I -S /mnt/sandbox/__main__.py /mnt/scratch/own/sandbox.json sh -ec '
for folder in . logs volume; do echo two >> $folder/kept; echo new > $folder/made; done
cat kept logs/kept volume/kept volume/made'
cat kept logs/kept volume/kept; find . -name made
"""


@pytest.mark.parametrize("user", ["root", "member"])
@pytest.mark.parametrize("layout", ["group", "volume"])
def test_in_a_groups_folder_and_over_a_volume(layout, user):
    if os.geteuid() or not system_allows("overlay") or not Path("/usr/bin/python3").exists():
        pytest.skip("needs root, an overlay, and a Python that any user can run")
    sandbox = Path(protection.__file__).with_name("sandbox")
    command = ["unshare", "-m", "sh", "-c", SHARED_MACHINE, "sh", sandbox, layout, user]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.split() == ["one", "two"] * 3 + ["new"] + ["one"] * 3, done.stderr


def test_with_an_open_network_a_socket_in_the_project_answers():
    if not system_allows("overlay"):
        pytest.skip("this system does not allow overlay")
    code = "import socket; socket.socket(socket.AF_UNIX).connect('database')"
    address = str(Path("database").resolve())
    with Scratch() as scratch, socket.create_server(address, family=socket.AF_UNIX):
        for closes in (False, True):
            wrap, command = protection.METHODS[0].wrap, [sys.executable, "-S", "-c", code]
            command = wrap(command, scratch.new_folder(), scratch.folder, {}, closes)
            assert subprocess.run(command, capture_output=True).returncode == closes


def test_a_copy_links_a_data_set_but_never_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(copying, "MAX_FILES", 5)
    names = [f"{folder}/{number}.png" for folder in ("data/cat", "runs") for number in range(6)]
    for path in (tmp_path / "project" / name for name in [*names, "runs/a.log", "runs/ck/0.pt"]):
        path.parent.mkdir(parents=True, exist_ok=True), path.touch()
    copying.copy_project(tmp_path / "project", tmp_path / "root", tmp_path, link_large=False)
    copy = Path(f"{tmp_path}/root{tmp_path}/project")
    assert (copy / "data").is_symlink() and (copy / "runs/ck/0.pt").resolve().is_relative_to(copy)
