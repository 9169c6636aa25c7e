"""`perfadvisor.profile`: advice on steps that run in the caller's own process."""

import contextlib
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from perfadvisor.advisor.advice import Subject, advise_on
from perfadvisor.advisor.live.study import Study
from perfadvisor.advisor.reading import read_timelines
from perfadvisor.advisor.rules import rule_locations
from perfadvisor.errors import BadInput, plural
from perfadvisor.measure.environment import describe_environment
from perfadvisor.measure.whole_run import Watching
from perfadvisor.report.displayed import AdviseResult
from perfadvisor.script import summary
from perfadvisor.script.target import ScriptTarget

_is_open = threading.Lock()


@contextlib.contextmanager
def profile_here() -> Iterator[AdviseResult]:
    from perfadvisor.worker.probe.block import FEWEST_STEPS, Block  # which imports torch

    if _is_open.locked():
        raise BadInput("perfadvisor.profile() is already on. Use one block at a time.")
    result = AdviseResult.model_construct()
    with tempfile.TemporaryDirectory(prefix="perfadvisor-", ignore_cleanup_errors=True) as name:
        with _is_open, Block(folder := Path(name)) as block:
            yield result
        if block.found is None:
            raise BadInput(
                f"perfadvisor.profile() saw {plural(block.steps, 'training step')}, and needs "
                f"{FEWEST_STEPS}. Run more inside the block, each ending with optimizer.step()."
            )
        status, facts, lines = block.found
        before, watched = max(block.watched, key=lambda each: len(each[1].laps))
        watching = Watching(before, status.steps_per_epoch, [watched])
        study = Study(block.traces, [status], [watching], lines=[lines], facts=[facts])
        study.read_loaders(folder)
        warnings: list[str] = []
        timelines = read_timelines([block.traces], warnings.append)
        found = advise_on(timelines, rule_locations([]), Subject(), warnings, study)
    target = ScriptTarget([], {}, folder, None)
    found.environment, found.settings = describe_environment(target, [status], pinned=False), {}
    if status.script:
        found.header = summary.describe(status.script, status.steps_per_epoch)
    AdviseResult.__init__(result, **dict(found))
