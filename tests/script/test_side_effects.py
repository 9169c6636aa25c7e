"""What a measured script can reach and use up, and who is blamed when it stops."""

import http.server
import os
import signal
import socket
import subprocess
import sys
import termios
import threading
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import PERFADVISOR, perfadvisor, result_of, squeezed, write_plugin

from perfadvisor.process.scratch import Scratch
from perfadvisor.script.protection import strongest_protection

LOOP = """\
import os, sys, time, torch
{before}
model = torch.nn.Linear(8, 4)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(10**6):
    optimizer.zero_grad()
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
    {inside}
"""
#: Its argument wins over its variable, as the real one's does.
TRACKER = """import numpy, urllib.request
def init(project=None, mode=None):
    mode == "disabled" or urllib.request.urlopen("{}/new-run")
"""
CHECK = ["ladder", "--no-measure", "--opt", "fused_adam"]


@pytest.fixture(autouse=True, scope="module")
def needs_the_overlay():
    with Scratch() as scratch:
        found = strongest_protection(scratch)
    if found.gap or found.why_network_stays_open:
        pytest.skip(f"needs an overlay and a network namespace: {found.cause}")


def on(before="", inside=""):
    Path("train.py").write_text(LOOP.format(before=before, inside=inside))
    return ["--", sys.executable, "train.py"]


@pytest.fixture
def server():
    """It answers anything, and notes what it was asked."""
    asked = []

    class Noting(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(f"{self.command} {self.path}")
            self.send_response(200), self.end_headers()

        do_POST = do_PUT = do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Noting) as running:
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}", asked
        running.shutdown()


@pytest.mark.slow
def test_no_server_is_reached_and_a_fixed_port_is_each_workers_own(server):
    address, asked = server
    before = f"""import contextlib, socket, urllib.request
listening = socket.create_server(("127.0.0.1", {address.rpartition(":")[2]} + 1))
socket.create_connection(listening.getsockname())
with contextlib.suppress(OSError): urllib.request.urlopen("{address}/new-run")
with contextlib.suppress(OSError): socket.socket(socket.AF_UNIX).connect("tracker")"""
    with socket.create_server(str(Path("tracker").resolve()), family=socket.AF_UNIX) as local:
        result, done = result_of("ladder", "--opt", "fused_adam", *on(before))
        local.setblocking(False)
        with pytest.raises(BlockingIOError):
            local.accept()
    assert result["rungs"][1]["numerics"] == "same" and result["rungs"][1]["speedup"]
    assert not asked and "closed: the script reaches no server" in done.stdout + done.stderr


@pytest.mark.slow
def test_a_script_that_streams_gets_the_network_only_if_allowed_and_no_tracker_or_upload(server):
    address, asked = server
    Path("wandb.py").write_text(TRACKER.format(address))
    before = f"""import urllib.request, wandb
urllib.request.urlopen("{address}/data")
wandb.init("mine", "online")
"""
    if find_spec("huggingface_hub"):
        before += f"""os.environ["HF_ENDPOINT"] = "{address}"
from huggingface_hub import create_repo, upload_folder
upload_folder(repo_id=create_repo("me/model", token="none").repo_id, folder_path=".")"""
    refused = perfadvisor(*CHECK, *on(before), code=1)
    assert "add --allow-network" in squeezed(refused.stderr) and not asked
    result, done = result_of(*CHECK, "--allow-network", *on(before))
    assert result["rungs"][1]["numerics"] == "same" and set(asked) == {"GET /data"}
    said = squeezed(done.stdout + done.stderr)
    assert "OPEN, because" in said


def test_writes_past_the_limit_end_the_worker():
    saving = "open(f'checkpoint{step}', 'wb').write(bytes(2**23)); time.sleep(0.02)"
    done = perfadvisor("advise", "--write-limit", 0.03, *on(inside=saving), code=1)
    assert "raise --write-limit" in squeezed(done.stderr) and not list(Path().glob("checkpoint*"))


@pytest.mark.slow
def test_a_large_file_is_mapped_with_no_copy_and_other_writing_to_it_is_refused():
    with Path("data.bin").open("wb") as file:
        file.truncate(20 * 2**30)
    flags = [*CHECK, "--write-limit", 0.1]
    os.utime("data.bin", (0, 0))
    mapping = """import numpy; assert numpy.memmap('data.bin')[-1] == 0
numpy.memmap('own', mode='w+', shape=2**25)
numpy.memmap('own')[0] = 7
assert numpy.memmap('own')[0] == 7"""
    assert result_of(*flags, *on(mapping))[0]["rungs"][1]["numerics"] == "same"
    done = perfadvisor(*flags, *on("open('data.bin', 'r+b')"), code=1)
    assert "its 20.0 GiB. Open it read-only" in squeezed(done.stderr)


@pytest.mark.slow
def test_what_is_written_to_a_mapped_file_is_read_back_or_the_script_is_refused():
    Path("data.bin").write_bytes(bytes(20 * 2**20))
    os.utime("data.bin", (0, 0))
    writing = """import numpy; numpy.memmap('data.bin')[-1] = 7
assert numpy.memmap('data.bin', mode='r')[-1] == 7"""
    assert result_of(*CHECK, *on(writing))[0]["rungs"][1]["numerics"] == "same"
    done = perfadvisor(*CHECK, "--write-limit", 0.01, *on(writing), code=1)
    assert "'data.bin' was mapped read-only" in squeezed(done.stderr)


def test_shared_memory_counts_towards_the_write_limit():
    writing = "open('/dev/shm/cache', 'wb').write(bytes(2**26)); time.sleep(1)"
    done = perfadvisor(*CHECK, "--write-limit", 0.03, *on(writing), code=1)
    assert "raise --write-limit" in squeezed(done.stderr)


@pytest.mark.slow
def test_a_script_can_ask_its_terminal_for_its_size():
    asking = """import subprocess
assert subprocess.check_output(["stty", "size"]).split() == [b"31", b"97"]
assert os.get_terminal_size().columns == 97 and not sys.stdin.isatty()
assert sys.stdin.read() == ''"""
    ours, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (31, 97))
    with os.fdopen(ours), os.fdopen(terminal):
        result, _ = result_of(*CHECK, *on(asking), cold=True, stdin=terminal)
    assert result["rungs"][1]["numerics"] == "same"


@pytest.mark.slow
def test_a_hung_plugin_and_a_slow_start_are_told_apart():
    stuck = write_plugin("stuck", "@hookimpl\ndef perfadvisor_setup():\n    time.sleep(600)\n")
    flags = ["ladder", "--no-measure", "--timeout", 5]
    result, _ = result_of(*flags, "--plugin", stuck, "--opt", "stuck", *on())
    assert "the plugin stuck hung in perfadvisor_setup (stuck.py:" in result["rungs"][1]["reason"]
    done = perfadvisor("advise", "--timeout", 2, *on("time.sleep(600)"), code=1)
    assert "still starting at train.py:2" in squeezed(done.stderr)


@pytest.mark.slow
@pytest.mark.parametrize("first", ["", "os.setpgrp()"])
def test_a_signal_to_the_whole_group_reaches_the_script_once(first):
    code = f"""import os, signal; {first}
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
print("ready", flush=True)
assert signal.sigtimedwait([signal.SIGUSR1], 30)
print("twice" if signal.sigtimedwait([signal.SIGUSR1], 1) else "once")"""
    command = [*PERFADVISOR, "run", "--", sys.executable, "-c", code]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as run:
        assert run.stdout.readline() == b"ready\n"
        os.killpg(run.pid, signal.SIGUSR1)
        assert run.stdout.read() == b"once\n"


@pytest.mark.slow
def test_a_name_that_is_not_utf8_is_saved_and_read_back():
    name = os.fsdecode(b"caf\xe9")
    command = [*on(), name]
    result, done = result_of(*CHECK, "--html", f"{name}.html", *command)
    assert name in result["settings"]["command"] and Path(f"{name}.html").exists()
    assert "Traceback" not in done.stderr + perfadvisor("report", "result.json").stderr


@pytest.mark.slow
def test_a_process_that_never_imports_torch_sends_nothing_either(server):
    address, asked = server
    Path("wandb.py").write_text(TRACKER.format(address))
    Path("h5py.py").write_text("import numpy\nclass File: pass\n")
    before = """import subprocess
for first in ("wandb", "h5py"):
    code = f"import {first}, wandb; wandb.init(mode='online')"
    subprocess.run([sys.executable, "-c", code], check=True)"""
    result, _ = result_of(*CHECK, "--allow-network", *on(before))
    assert result["rungs"][1]["numerics"] == "same" and not asked
