"""`perfadvisor.profile`: gives advice on steps that run in the caller's own process."""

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
    "The loader's workers were not forked inside the block, so their code was not profiled."
)


@contextlib.contextmanager
def profile_here() -> Iterator[AdviseResult]:
    """Yield an empty result, and fill it in when the `with` block ends."""
    from perfadvisor.worker.probe.block import FEWEST_STEPS, Block  # This imports torch.

    if _is_open.locked() or threading.current_thread() is not threading.main_thread():
        raise BadInput("use one perfadvisor.profile() at a time, and in the main thread.")
    result = AdviseResult.model_construct()
    # A perfadvisor command is running this script, and has its own probe.
    if FOLDER_VARIABLE in os.environ:
        yield result
        return
    with tempfile.TemporaryDirectory(prefix="perfadvisor-", ignore_cleanup_errors=True) as name:
        with _is_open, Block(folder := Path(name)) as block:
            yield result
        if block.fault:  # Only warn, since the caller may be about to save its training.
            warn(f"perfadvisor.profile() has no result: {block.fault}.")
            return
        if block.found is None or block.steps < FEWEST_STEPS:
            raise BadInput(
                f"perfadvisor.profile() saw {plural(block.steps, 'training step')}, and needs "
                f"{FEWEST_STEPS}. Run more inside the block; 20 are enough."
            )
        status, facts, lines = block.found
        # Use the observation with the most steps. On a tie, use the later one.
        steps_before, observed = max(
            block.watched, key=lambda entry: (len(entry[1].laps), entry[0])
        )
        observed_run = ObservedRun(steps_before, status.steps_per_epoch, [observed])
        observed_run.tail = block.watched[-1][1].tail
        profile = LiveProfile(block.traces, [status], [observed_run], lines=[lines], facts=[facts])
        profile.read_loaders(folder)
        is_unseen = status.loader_workers and not profile.loaders
        warnings = [_UNSEEN_WORKERS] if is_unseen else []
        timelines = read_timelines([block.traces], warnings.append)
        advice = advise_on(timelines, rule_locations([]), Subject(), warnings, profile)
    target = ScriptTarget([], {}, folder, None)
    advice.environment, advice.settings = describe_environment(target, [status], pinned=False), {}
    if status.script:
        advice.header = summary.describe(status.script, status.steps_per_epoch)
    AdviseResult.__init__(result, **dict(advice))
