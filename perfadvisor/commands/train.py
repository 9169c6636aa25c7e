"""`perfadvisor train`: trains the built-in workload, with validation and checkpoints."""

import contextlib
import signal
import sys
from pathlib import Path

from perfadvisor.commands._job import Job
from perfadvisor.commands._progress.training import TrainDisplay
from perfadvisor.commands._setup import choose_stack
from perfadvisor.errors import BadInput, Failure
from perfadvisor.files import expanded, require_writable
from perfadvisor.process.scratch import Scratch
from perfadvisor.registry.catalog import read_catalog
from perfadvisor.report import terminal
from perfadvisor.report.folder import ResultFolder
from perfadvisor.report.outputs import Outputs
from perfadvisor.report.printing import lines
from perfadvisor.trainer.messages import TrainPlan
from perfadvisor.trainer.out_folder import OutFolder, identity
from perfadvisor.trainer.running import RankDied, TrainingRun
from perfadvisor.trainer.summary import summarise, training_header
from perfadvisor.workload.target import WorkloadTarget

_NOTHING_TO_LEARN = (
    "CIFAR-100 is not on disk, so this trains on generated images, which have nothing to learn. "
    "Give --data cifar100, or a folder."
)
_NO_LOCK = "This file system cannot lock {out}. Make sure that no other training writes to it."


def _lock(out: Path, outputs: Outputs) -> ResultFolder:
    try:
        out.mkdir(parents=True, exist_ok=True)
        return ResultFolder(out, outputs)
    except BlockingIOError:
        raise BadInput(f"another training is using {out}. Give another --out.") from None
    except OSError as error:
        raise BadInput(
            f"cannot use {out} as a folder: {error.strerror}. Give another --out."
        ) from None


def train(
    job: Job, out: Path, steps: int | None, target_accuracy: str | None, resume_from: Path | None
) -> None:
    config, outputs = job.request.read(target_accuracy=target_accuracy), job.outputs
    out_folder = OutFolder(expanded(out))
    reserved_files = [out_folder.path / name for name in ("result.json", "run.json", "metrics.csv")]
    pages = Outputs(html=outputs.html, markdown=outputs.markdown)
    pages.refuse_overwriting([*reserved_files, *filter(None, [resume_from])])
    outputs.refuse_overwriting([*reserved_files[1:], *filter(None, [resume_from])])
    origin = str(expanded(resume_from).resolve()) if resume_from else None
    with contextlib.ExitStack() as opened:
        scratch = opened.enter_context(Scratch())
        catalog = read_catalog(scratch, job.plugins, config.plugins)
        chosen = choose_stack(job, catalog)
        target = WorkloadTarget.prepare(config, catalog.machine, scratch.folder, test=True)
        folder = None
        if target.placement.is_first:
            folder = opened.enter_context(_lock(out_folder.path, outputs))
            require_writable(folder.result_file)
            outputs.require_writable()
            if origin is None or out_folder.has_started_from(origin):
                out_folder.check(identity(target.config, target.data.classes, target.data.checksum))
        display = TrainDisplay(target.config, silent=folder is None)
        display.show_header(training_header(target, [plugin.label for plugin in chosen]))
        if config.data is None and target.data.is_generated:
            display.warn(_NOTHING_TO_LEARN)
        if folder and not folder.is_locked:
            display.warn(_NO_LOCK.format(out=out_folder.path))
        ranks = TrainingRun(scratch, target, chosen)
        try:
            with display:
                ended = ranks.run(
                    TrainPlan(str(out_folder.path), steps, origin, job.timeout),
                    display.on_event,
                    True,
                )
        except RankDied as death:
            hint = " The same command resumes from the last checkpoint."
            hint = hint if config.save_checkpoint else ""
            raise Failure(f"the training failed: {death}.{hint}") from None
        if folder:
            result = summarise(ended, target, out_folder)
            result.warnings += display.warnings
            folder.save(result)
            terminal.show(lines(result, with_header=not display.shows_header))
            for warning in set(result.warnings) - set(display.warnings):
                display.warn(warning)
            folder.print_location()
    if ended.stopped:
        sys.exit(128 + (ranks.stopped_by or signal.SIGTERM))
