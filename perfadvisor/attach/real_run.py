"""`perfadvisor run -- COMMAND`: the real run, which keeps its files, terminal and exit code."""

import json
import os
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from perfadvisor.attach.host import ScriptHost
from perfadvisor.measure.cards import Card, describe_stack, stack_label
from perfadvisor.measure.environment import describe_environment
from perfadvisor.report.results import RunResult
from perfadvisor.worker.process import FOLDER_VARIABLE, die_with_parent

_PASSED_ON = {
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
}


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
    host: ScriptHost,
    cards: Sequence[Card],
    folder: Path,
    options: dict[str, Any],
    trace_into: Path | None,
) -> tuple[int, RunResult | None]:
    """Returns the exit code, negative for a signal, and the figures if it took any step."""
    instructions = {
        "measuring": False,
        "checking": False,
        "copied_under": "",
        "label": stack_label(cards),
        "plugins": [card.to_load() for card in cards],
        "trace_into": trace_into and str(trace_into),
        **options,
    }
    (folder / "instructions.json").write_text(json.dumps(instructions))
    code = _run_passing_signals(
        host.command, {**os.environ, **host.staged, FOLDER_VARIABLE: str(folder)}
    )
    ranks = [json.loads(file.read_bytes()) for file in sorted(folder.glob("summary-*"))]
    if not ranks or not ranks[0]["steps"] or ranks[0]["seconds"] <= 0:
        return code, None
    first = ranks[0]
    return code, RunResult(
        environment=describe_environment(host, ranks, pinned=False),
        settings={**host.settings(), **describe_stack(cards), **options},
        header=host.header(first),
        details={c.name: str(d) for c, d in zip(cards, first["details"], strict=True) if d},
        step_ms=1000 * first["seconds"] / first["steps"],
        samples_per_second=sum(rank["samples"] for rank in ranks) / first["seconds"] or None,
        peak_memory_bytes=max(rank["memory_bytes"] for rank in ranks),
        parameters=first["parameters"],
        warm_up_losses=[],
        losses=[],
    )
