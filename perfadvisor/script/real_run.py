"""Runs `perfadvisor run -- COMMAND`, where the script keeps its files, terminal and exit code."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from perfadvisor.errors import BadInput
from perfadvisor.measure.single_run import run_result
from perfadvisor.process.launcher import write_instructions
from perfadvisor.protocol import FOLDER_VARIABLE, Mode, RunSummary, decode
from perfadvisor.results.plugin_info import PluginInfo
from perfadvisor.results.timing import RunResult
from perfadvisor.script.target import ScriptTarget, why_no_step
from perfadvisor.worker.process import die_with_parent, has_signal

_FORWARDED_SIGNALS = {
    signal.Signals[f"SIG{n}"] for n in ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2")
}
_WITNESS_SECONDS = 0.1


class _Witness:
    """A process beside the script that blocks signals, so that they stay pending and visible.

    A signal that reached the witness was sent to the whole job. The script then has it already, and
    must not get it twice.
    """

    def __init__(self) -> None:
        self._process = subprocess.Popen(["sleep", "infinity"], preexec_fn=self._prepare)

    @staticmethod
    def _prepare() -> None:
        die_with_parent()
        signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED_SIGNALS)

    def has_received(self, number: int) -> bool:
        """Whether the signal arrived. It waits briefly: Slurm and systemd signal one by one."""
        time.sleep(_WITNESS_SECONDS)
        return has_signal(self._process.pid, b"ShdPnd", number)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


def _run_passing_signals(command: Sequence[str], variables: dict[str, str]) -> int:
    """Run the command, forward the signals that reached only us, and return its exit code."""
    # An ignored signal, as under nohup, must stay ignored in the script.
    forwarded = {
        number for number in _FORWARDED_SIGNALS if signal.getsignal(number) != signal.SIG_IGN
    }
    arrived: list[int] = []
    handlers = {n: signal.signal(n, lambda number, _: arrived.append(number)) for n in forwarded}
    witness = _Witness()
    try:
        child = subprocess.Popen(command, env=variables, preexec_fn=die_with_parent)
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return child.wait(_WITNESS_SECONDS)
            if numbers := [arrived.pop(0) for _ in list(arrived)]:
                has_own_group = (
                    os.getpgid(child.pid) != os.getpgrp()
                )  # `timeout` makes its own group
                for number in (n for n in numbers if has_own_group or not witness.has_received(n)):
                    child.send_signal(number)
                witness.close()
                witness = _Witness()
    finally:
        witness.close()
        for number, handler in handlers.items():
            signal.signal(number, handler)


def run_script(
    target: ScriptTarget, plugins: Sequence[PluginInfo], mode: Mode, folder: Path
) -> tuple[int, RunResult | None]:
    """Return the exit code (negative for a signal), and the result if the script took a step."""
    launch = target.launch(folder, mode)
    write_instructions(folder, launch, plugins, mode)
    variables = {**os.environ, **launch.variables, FOLDER_VARIABLE: str(folder)}
    code = _run_passing_signals(target.program, variables)
    ranks = [decode(file.read_bytes(), RunSummary) for file in sorted(folder.glob("summary-*"))]
    if not ranks and (fault := why_no_step(folder)):
        if fault.kind == "too_old":
            raise BadInput(f"{fault.text}.")
        if code == 0:
            print(f"perfadvisor: nothing was applied, as {fault.text}.", file=sys.stderr)
    if not ranks or not (steps := ranks[0].steps) or ranks[0].seconds <= 0:
        return code, None
    statuses, samples = [rank.status for rank in ranks], sum(rank.samples for rank in ranks)
    return code, run_result(
        target, plugins, mode, statuses, ranks[0].seconds / steps, samples / steps
    )
