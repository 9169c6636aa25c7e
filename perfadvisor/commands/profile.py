"""`perfadvisor.profile`: advice on steps that run in the caller's own process."""

import contextlib
import os
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from perfadvisor.advisor.advice import Subject, advise_on
from perfadvisor.advisor.live.live_profile import LiveProfile
from perfadvisor.advisor.reading import read_timelines
from perfadvisor.advisor.rules import rule_locations
from perfadvisor.errors import BadInput, plural
from perfadvisor.measure.between_steps import ObservedRun
from perfadvisor.measure.environment import describe_environment
from perfadvisor.protocol import FOLDER_VARIABLE
from perfadvisor.report.displayed import AdviseResult
from perfadvisor.report.terminal import warn
from perfadvisor.script import summary
from perfadvisor.script.target import ScriptTarget

_is_open = threading.Lock()
_UNSEEN_WORKERS = (
    "The loader's workers were not forked inside the block, so their lines are unseen."
)


@contextlib.contextmanager
def profile_here() -> Iterator[AdviseResult]:
    from perfadvisor.worker.probe.block import FEWEST_STEPS, Block  # which imports torch

    if _is_open.locked() or threading.current_thread() is not threading.main_thread():
        raise BadInput("use one perfadvisor.profile() at a time, and in the main thread.")
    result = AdviseResult.model_construct()
    if FOLDER_VARIABLE in os.environ:  # a command is running this script, and has its own probe
        yield result
        return
    with tempfile.TemporaryDirectory(prefix="perfadvisor-", ignore_cleanup_errors=True) as name:
        with _is_open, Block(folder := Path(name)) as block:
            yield result
        if block.fault:  # not raised, since the caller may be about to save its training
            warn(f"perfadvisor.profile() has no result: {block.fault}.")
            return
        if block.found is None or block.steps < FEWEST_STEPS:
            raise BadInput(
                f"perfadvisor.profile() saw {plural(block.steps, 'training step')}, and needs "
                f"{FEWEST_STEPS}. Run more inside the block; 20 are enough."
            )
        status, facts, lines = block.found
        before, watched = max(block.watched, key=lambda each: (len(each[1].laps), each[0]))
        watching = ObservedRun(before, status.steps_per_epoch, [watched])
        watching.tail = block.watched[-1][1].tail
        live = LiveProfile(block.traces, [status], [watching], lines=[lines], facts=[facts])
        live.read_loaders(folder)
        is_unseen = status.loader_workers and not live.loaders
        warnings = [_UNSEEN_WORKERS] if is_unseen else []
        timelines = read_timelines([block.traces], warnings.append)
        found = advise_on(timelines, rule_locations([]), Subject(), warnings, live)
    target = ScriptTarget([], {}, folder, None)
    found.environment, found.settings = describe_environment(target, [status], pinned=False), {}
    if status.script:
        found.header = summary.describe(status.script, status.steps_per_epoch)
    AdviseResult.__init__(result, **dict(found))
