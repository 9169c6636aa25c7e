"""The work behind `perfadvisor train` and `perfadvisor check-resume`."""

import contextlib
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from perfadvisor.cli.jobs.choosing import choose_stack
from perfadvisor.cli.jobs.progress import Progress
from perfadvisor.cli.jobs.train_progress import TrainProgress
from perfadvisor.errors import BadInput, Failure
from perfadvisor.files import expanded, require_writable
from perfadvisor.measure.catalog import read_catalog
from perfadvisor.measure.scratch import Scratch
from perfadvisor.report import terminal
from perfadvisor.report.folder import Folder
from perfadvisor.report.outputs import Outputs
from perfadvisor.report.train_tables import describe_divergence, print_resume_check, print_training
from perfadvisor.train.out_folder import OutFolder, identity
from perfadvisor.train.ranks import Plan, RankDied, Ranks
from perfadvisor.train.resume_check import check_resume, plan_crashes
from perfadvisor.train.summary import summarise, training_header
from perfadvisor.workload.cluster import require_no_launcher
from perfadvisor.workload.config import Config
from perfadvisor.workload.host import WorkloadHost
from perfadvisor.workload.sources import SYNTHETIC

_NOTHING_TO_LEARN = (
    "No CIFAR-100 is on disk, so this trains on generated images, which hold nothing to learn. "
    "Give --data cifar100, or a folder."
)


def _lock(out: Path, outputs: Outputs) -> Folder:
    try:
        out.mkdir(parents=True, exist_ok=True)
        folder = Folder(out, outputs)
    except BlockingIOError:
        raise BadInput(f"another training is using {out}. Give another --out.") from None
    except OSError as error:
        raise BadInput(
            f"cannot use {out} as a folder: {error.strerror}. Give another --out."
        ) from None
    return folder


def train_to_accuracy(
    config: Config,
    names: Sequence[str] | None,
    plugins: Sequence[Path],
    out: Path,
    steps: int | None,
    resume_from: Path | None,
    timeout: float | None,
    outputs: Outputs,
) -> None:
    out_folder = OutFolder(expanded(out))
    own_files = [out_folder.path / name for name in ("result.json", "run.json", "metrics.csv")]
    pages = Outputs(html=outputs.html, markdown=outputs.markdown)
    pages.refuse_overwriting([*own_files, *filter(None, [resume_from])])
    outputs.refuse_overwriting([*own_files[1:], *filter(None, [resume_from])])
    origin = str(expanded(resume_from).resolve()) if resume_from else None
    with contextlib.ExitStack() as opened:
        scratch = opened.enter_context(Scratch())
        catalog = read_catalog(scratch, plugins, config.plugins)
        chosen = choose_stack(catalog, names)
        host = WorkloadHost.prepare(config, catalog, scratch.folder, test=True)
        folder = None
        if host.placement.is_first:
            folder = opened.enter_context(_lock(out_folder.path, outputs))
            require_writable(folder.result_file)
            outputs.require_writable()
            if origin is None or out_folder.has_started_from(origin):
                out_folder.check(identity(host.config, host.data.classes, host.data.checksum))
        progress = TrainProgress(host.config, silent=folder is None)
        progress.show_header(training_header(host, [card.label for card in chosen]))
        if config.data is None and host.data.description == SYNTHETIC:
            progress.warn(_NOTHING_TO_LEARN)
        ranks = Ranks(scratch, host, chosen, timeout)
        try:
            with progress:
                ended = ranks.run(Plan(str(out_folder.path), steps, origin), progress.tell, True)
        except RankDied as death:
            again = ". The same command goes on from the last checkpoint" * config.save_checkpoint
            raise Failure(f"the training failed: {death}{again}.") from None
        if folder:
            result = summarise(ended, host, out_folder)
            result.warnings += progress.warnings
            folder.save(result)
            print_training(terminal.console(), result, with_header=not progress.shows_header)
            for warning in set(result.warnings) - set(progress.warnings):
                progress.warn(warning)
            print(f"Saved to {folder.result_file}", file=sys.stderr)
    if ended["stopped"]:
        sys.exit(128 + (ranks.stopped_by or signal.SIGTERM))


def crash_and_compare(
    config: Config,
    names: Sequence[str] | None,
    plugins: Sequence[Path],
    steps: int | None,
    crashes: Sequence[int],
    outputs: Outputs,
) -> None:
    require_no_launcher("check-resume")
    steps, crashes = plan_crashes(steps, crashes)
    with Folder.create("check-resume", outputs) as folder, Scratch() as scratch:
        catalog = read_catalog(scratch, plugins, config.plugins)
        chosen = choose_stack(catalog, names)
        host = WorkloadHost.prepare(config, catalog, scratch.folder, test=True)
        with Progress() as progress:
            result = check_resume(scratch, host, chosen, steps, crashes, progress.activity)
        folder.save(result)
    print_resume_check(terminal.console(), result)
    terminal.print_warnings(result)
    if not result.identical:
        raise Failure(f"the resumed run differs: {describe_divergence(result)}.")
