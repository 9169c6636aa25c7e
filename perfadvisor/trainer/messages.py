"""The messages that a rank of `train` receives, and the events that it reports in a file."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from perfadvisor.process.target import Launch
from perfadvisor.protocol import Message, Mode, Status
from perfadvisor.trainer.out_folder import identity
from perfadvisor.trainer.progress import Progress
from perfadvisor.workload.target import WorkloadTarget

#: Both files are in the worker's folder. The ranks save and stop when the stop file appears.
EVENTS_FILE, STOP_FILE = "events", "stop"


class TrainPlan(Message):
    out: str
    steps: int | None = None
    resume_from: str | None = None
    timeout: float | None = None
    #: For `check-resume`: report each step's fingerprint, and kill the first rank at `crash_at`.
    fingerprints: bool = False
    crash_at: int | None = None


class TrainTarget(WorkloadTarget, kw_only=True):
    plan: TrainPlan
    optimizations: list[str]

    def launch(self, folder: Path, mode: Mode) -> Launch:
        (folder / EVENTS_FILE).touch()
        launch = super().launch(folder, mode)
        if self.plan.fingerprints:
            launch.variables["CUBLAS_WORKSPACE_CONFIG"] = os.environ.get(
                "CUBLAS_WORKSPACE_CONFIG", ":4096:8"
            )
        return replace(launch, program="perfadvisor.trainer.rank")

    def identity(self) -> dict[str, Any]:
        return identity(self.config, self.data.classes, self.data.checksum)


class Notice(Message):
    text: str
    is_warning: bool = False


class Refused(Message):
    text: str
    exit_code: int


class Started(Message):
    steps: int
    last_step: int
    steps_per_epoch: int


class Stepped(Message):
    steps: int
    at_seconds: float
    #: The loss is only read in the steps that are logged.
    loss: float | None


class Fingerprint(Message):
    step: int
    rank: int
    #: The data's checksum, the gradient norm and the weight norm, in that order of cause and
    #: effect. They are text, so that the NaN of a step that overflowed equals itself.
    values: dict[str, str]


class Score(Message):
    loss: float | None
    top1: float
    samples: int


class Ended(Message):
    stopped: bool
    steps: int
    steps_per_epoch: int
    weights_sha256: str
    score: Score | None
    progress: Progress
    statuses: list[Status]
