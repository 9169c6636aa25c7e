"""Runs a script under the probe for a few steps, and returns what that saw."""

import sys
from dataclasses import dataclass
from pathlib import Path

from helpers import make_job

from perfadvisor.commands._setup import protected_script
from perfadvisor.process.scratch import Scratch
from perfadvisor.process.worker import Worker
from perfadvisor.protocol import BlockTiming, GetStatus, Mode, RunBlock, Status


@dataclass
class Observed:
    status: Status
    header: dict[str, str]
    total_steps: int | None
    #: Of the steps after the first.
    reading: BlockTiming


def observed(source, steps=3, arguments=(), **flags):
    Path("train.py").write_text(source)
    job = make_job([sys.executable, "train.py", *arguments], allow_unprotected=True, **flags)
    with Scratch() as scratch:
        target = protected_script(job, [], scratch)
        with Worker(scratch, target, [], Mode(checking=True)) as worker:
            worker.wait_until_ready(300)
            [reading] = worker.ask(RunBlock(steps), 300)
            [status] = worker.ask(GetStatus(), 300)
    return Observed(status, target.header(status), target.steps_in_the_run(status), reading)
