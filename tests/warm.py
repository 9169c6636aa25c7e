"""Starts Python programs in a fork of one process that has imported torch.

Importing torch takes seconds, and a ladder starts many processes. What runs after the fork is the
real thing: the command, the sandbox, the probe and the script. Only the interpreter's own start is
left out, so a test of that starts its command cold.

`python -m warm ARGUMENT...` is a perfadvisor in a process of its own, whose workers are such forks.
"""

import atexit
import contextlib
import ctypes
import importlib
import json
import os
import pkgutil
import runpy
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import psutil

import perfadvisor.commands
from perfadvisor.measure import runner, scale, timed_worker
from perfadvisor.measure.benchmark import cross_process, in_process
from perfadvisor.measure.ladder import forecast, ladder
from perfadvisor.optimize import rehearsal, trials
from perfadvisor.process import scratch
from perfadvisor.script import real_run
from perfadvisor.script.startup import SAW_TORCH
from perfadvisor.script.target import ScriptTarget
from perfadvisor.workload import sources

_SOCKET, _SERVING = "PERFADVISOR_TEST_SOCKET", "PERFADVISOR_TEST_SERVING"
_FLAGS = ("-P", "-I", "-S")
_cold = {name: getattr(scratch.Scratch, name) for name in ("start", "fork_server", "fork")}
_cold_plan = ScriptTarget.plan_fork_server
_cold_start, _cold_run, _cold_execvp = scratch.Scratch.start, subprocess.run, os.execvp
#: Names a network namespace for a fork to enter.
NETWORK = "PERFADVISOR_TEST_NETWORK"
_CLONE_NEWNET = 0x40000000
_servers = []


def serve(owner):
    """For as long as the scratch space `owner` lasts."""
    os.environ[_SOCKET] = str(owner.folder / "socket")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as requests:
        requests.bind(os.environ[_SOCKET])
        command = [*scratch.entry_command("warm"), str(requests.fileno())]
        variables = os.environ | {_SERVING: "1"}
        _servers.append(_cold_start(owner, command, variables, 2, [requests.fileno()]))
    install()


def _send(command, variables, output, folder=".", errors=None):
    job = [list(map(str, command)), dict(variables), str(Path(folder).resolve()), errors]
    control, theirs = socket.socketpair()
    with theirs, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as requests:
        requests.connect(os.environ[_SOCKET])
        message = json.dumps({"JOB": json.dumps(job)}).encode()
        socket.send_fds(requests, [message], [theirs.fileno(), output])
    return scratch.ProcessTree(control)


class Process:
    """As much of `subprocess.Popen` as the tests need, with text in pipes."""

    def __init__(self, command, env=None, cwd="."):
        self._files = [tempfile.NamedTemporaryFile() for _ in range(2)]  # noqa: SIM115
        output, errors = self._files
        self._tree = _send(command, env or os.environ, output.fileno(), cwd, errors.name)
        self.poll, self.kill = self._tree.exit_code, self._tree.kill

    def communicate(self, timeout=None):
        self.returncode = self.poll(timeout)
        self.kill()
        with self._files[0], self._files[1]:
            return [Path(file.name).read_text() for file in self._files]


def _run(command, **options):
    if list(command[:3]) != [sys.executable, "-P", "-m"]:
        return _cold_run(command, **options)
    printed = (process := Process(command)).communicate()
    return subprocess.CompletedProcess(command, process.returncode, *printed)


def _start(owner, command, variables, output):
    owner._trees.append(_send(command, variables, getattr(output, "fileno", lambda: output)()))
    return owner._trees[-1]


def _fork(owner, fork_server, own, output):
    return _start(owner, fork_server[0], fork_server[1] | own, output)


def _run_script(command, variables, cold=real_run._run_passing_signals):
    if command[0] != sys.executable or not command[1].endswith(".py"):
        return cold(command, variables)
    return _send(command, variables, 1, errors=str(Path("/proc/self/fd/2").readlink())).exit_code(
        None
    )


def install():
    real_run._run_passing_signals = _run_script
    scratch.Scratch.start, scratch.Scratch.fork = _start, _fork
    scratch.Scratch.fork_server = lambda _, command, shared, __: (command, shared)
    ScriptTarget.plan_fork_server = lambda *_: False  # a warm start is a fork already
    subprocess.run = _run


@contextlib.contextmanager
def cold():
    with (
        mock.patch.multiple(scratch.Scratch, **_cold),
        mock.patch.object(ScriptTarget, "plan_fork_server", _cold_plan),
    ):
        yield


def _measure_briefly():
    """No test asserts a speed."""
    for module, name, value in (
        (forecast, "IN_PROCESS_SECONDS", 0.1),
        (forecast, "CROSS_PROCESS_SECONDS", 0.1),
        (ladder, "LONE_BASELINE_SECONDS", 0.1),
        (scale, "SECONDS_PER_BENCHMARK", 0.1),
        (rehearsal, "SECONDS", 0.1),
        (trials, "TRIAL_SECONDS", 0.1),
        (cross_process, "SECONDS_WANTED", 0.1),
        (cross_process, "ROUNDS_WANTED", 3),
        (in_process, "GROUP_SECONDS", 0.05),
        (runner, "CHECK_LEAD_SECONDS", 0.05),
        (timed_worker, "ROUGH_SECONDS", 0.05),
    ):
        assert hasattr(module, name), name
        setattr(module, name, value)


def running():
    """The forks that are still alive."""
    fork_servers = [each for server in _servers for each in psutil.Process(server.pid).children()]
    forks = [fork for each in fork_servers for fork in each.children(recursive=True)]
    return psutil.wait_procs(forks, timeout=0.5)[1]


def _start_site():
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    if "PERFADVISOR_WORKER" in os.environ:
        del sys.modules["sitecustomize"]
        Path(os.environ["PERFADVISOR_WORKER"], SAW_TORCH).touch()
        importlib.import_module("sitecustomize")  # which finds torch there, and attaches


def _execute(program, command):
    """In place of `os.execvp`."""
    words = command[1:]
    flags = [words.pop(0) for word in command[1:3] if word in _FLAGS and word == words[0]]
    if program != sys.executable or (words[0].startswith("-") and words[0] != "-m"):
        _cold_execvp(program, command)
    code = 0
    try:
        if "-S" not in flags:
            _start_site()
        sys.argv = words[1:] if words[0] == "-m" else words
        if not flags:
            sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
        if words[0] == "-m":
            sys.modules.pop(words[1], None)
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(str(Path(words[0]).resolve()), run_name="__main__")
    except SystemExit as end:
        code = end.code if isinstance(end.code, int | None) else print(end, file=sys.stderr) or 1
    except BaseException:
        sys.excepthook(*sys.exc_info())
        code = 1
    atexit._run_exitfuncs()
    os._exit(code or 0)


def main():
    command, variables, folder, errors = json.loads(os.environ["JOB"])
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    if errors:
        os.dup2(os.open(errors, os.O_WRONLY | os.O_APPEND), 2)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(write_through=True)
    sys.modules["torch"].seed(), sys.modules["numpy"].random.seed()  # as in a new process
    if NETWORK in os.environ:
        with Path("/run/netns", os.environ[NETWORK]).open() as network:
            assert ctypes.CDLL(None).setns(network.fileno(), _CLONE_NEWNET) == 0
    _measure_briefly()
    if "--data" not in command:
        sources.GENERATED_IMAGES = 2000
    atexit._clear()
    install()
    os.execvp = _execute
    _execute(command[0], command)


# Or the probe would take these for frames of the user's script.
for function in (main, _execute):
    function.__code__ = function.__code__.replace(co_filename="<warm>")
if __name__ == "__main__":
    install(), _measure_briefly()
    runpy.run_module("perfadvisor", run_name="__main__")
elif _SERVING in os.environ:
    importlib.import_module("perfadvisor.worker.limits")._MATRIX_SIZES["cpu"] = (256,)
    commands = pkgutil.iter_modules(perfadvisor.commands.__path__, "perfadvisor.commands.")
    for name in (
        "torch._dynamo",
        "perfadvisor.trainer.rank",
        "typer.main",
        *(each.name for each in commands),
    ):
        importlib.import_module(name)
