"""`perfadvisor run -- COMMAND`: the real run, which keeps its files, terminal and exit code."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from perfadvisor.errors import BadInput
from perfadvisor.measure.single_run import run_result
from perfadvisor.process.launcher import instruct
from perfadvisor.protocol import FOLDER_VARIABLE, Mode, RunSummary, decode
from perfadvisor.results.cards import Card
from perfadvisor.results.races import RunResult
from perfadvisor.script.target import ScriptTarget, why_no_step
from perfadvisor.worker.process import die_with_parent

_PASSED_ON = {signal.Signals[f"SIG{n}"] for n in ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2")}


def _run_passing_signals(command: Sequence[str], variables: dict[str, str]) -> int:
    # An ignored signal, as under nohup, must stay ignored in the script.
    passed_on = {number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN}
    watched = {*passed_on, signal.SIGCHLD}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, watched)

    def in_child() -> None:
        die_with_parent()
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

    # Threads that libraries started do not have this mask; a signal that lands there comes here.
    handlers = {n: signal.signal(n, lambda number, _: child.send_signal(number)) for n in passed_on}
    try:
        child = subprocess.Popen(command, env=variables, preexec_fn=in_child)
        while child.poll() is None:
            arrived = signal.sigtimedwait(watched, 0.5)
            # The terminal, which has no pid, sends its signals to the script as well.
            if arrived and arrived.si_signo != signal.SIGCHLD and arrived.si_pid:
                child.send_signal(arrived.si_signo)
        return child.returncode
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        for number, handler in handlers.items():
            signal.signal(number, handler)


def run_script(
    target: ScriptTarget, cards: Sequence[Card], mode: Mode, folder: Path
) -> tuple[int, RunResult | None]:
    """Returns the exit code, negative for a signal, and the figures if it took any step."""
    instruct(folder, launch := target.launch(folder, mode), cards, mode)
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
        target, cards, mode, statuses, ranks[0].seconds / steps, samples / steps
    )
