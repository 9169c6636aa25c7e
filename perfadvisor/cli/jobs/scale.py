"""The work behind `perfadvisor scale`."""

import dataclasses
import math
import sys
from collections.abc import Sequence
from pathlib import Path

from perfadvisor.cli.jobs.choosing import choose_stack
from perfadvisor.cli.jobs.progress import Progress
from perfadvisor.errors import BadInput, Failure
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.cards import describe_stack
from perfadvisor.measure.catalog import Catalog, read_catalog
from perfadvisor.measure.environment import describe_environment
from perfadvisor.measure.scale import Scale
from perfadvisor.measure.scratch import Scratch
from perfadvisor.measure.worker import WorkerFailed
from perfadvisor.report import terminal
from perfadvisor.report.folder import Folder
from perfadvisor.report.outputs import Outputs
from perfadvisor.report.train_results import ScaleResult, ScalingKind
from perfadvisor.report.train_tables import print_scaling
from perfadvisor.train.summary import training_header
from perfadvisor.workload.cluster import require_no_launcher
from perfadvisor.workload.config import Config, require_even_split
from perfadvisor.workload.host import WorkloadHost
from perfadvisor.workload.placement import MAX_RANKS, place


def _resized(
    host: WorkloadHost, asked: Config, catalog: Catalog, ranks: int, batch: int
) -> WorkloadHost:
    if batch > host.data.images:
        raise BadInput(
            f"weak scaling to {ranks} ranks needs a batch of {batch}, and the data has only "
            f"{host.data.images} images. Give a smaller --batch-size."
        )
    placement = place(asked.device, ranks, catalog.gpus, catalog.cores)
    workers = asked.model_copy(update={"batch_size": batch}).placed(placement).workers
    config = host.config.model_copy(update={"batch_size": batch, "workers": workers})
    return dataclasses.replace(host, config=config, placement=placement, time_waiting=True)


def measure_scaling(
    config: Config,
    asked_counts: set[int],
    names: Sequence[str] | None,
    plugins: Sequence[Path],
    budget: Budget,
    timeout: float | None,
    outputs: Outputs,
) -> None:
    require_no_launcher("scale")
    if max(asked_counts, default=1) > MAX_RANKS or asked_counts == {1}:
        raise BadInput(f"--gpus takes counts of ranks to compare, up to {MAX_RANKS}, as in 1,2,4.")
    with Folder.create("scale", outputs) as folder, Scratch() as scratch:
        catalog = read_catalog(scratch, plugins, config.plugins)
        chosen = choose_stack(catalog, names)
        doubling = {2**power for power in range(max(2, catalog.gpus).bit_length())}
        counts = sorted({1, *asked_counts} if len(asked_counts) == 1 else asked_counts or doubling)
        widest = place(config.device, counts[-1], catalog.gpus, catalog.cores)
        batch = config.batch_size
        if "batch_size" not in config.model_fields_set:
            unit = math.lcm(*counts)
            batch = math.ceil(config.placed(widest).batch_size / unit) * unit
        for count in counts:
            require_even_split(batch, count)
        config = config.model_copy(update={"gpus": counts[0], "batch_size": batch})
        host = WorkloadHost.prepare(config, catalog, scratch.folder)
        first = _resized(host, config, catalog, counts[0], batch)
        kinds: tuple[ScalingKind, ...] = ("weak", "strong")
        others = [
            (kind, _resized(host, config, catalog, n, batch * n // (counts[0] if weak else n)))
            for kind, weak in zip(kinds, (True, False), strict=True)
            for n in counts[1:]
        ]
        with Progress() as progress:
            progress.count_down(budget)
            scale = Scale(scratch, chosen, budget, timeout, progress.activity, progress.pair)
            try:
                rows, outcome = scale.measure(first, others)
            except WorkerFailed as failure:
                log = folder.save_log("scale", failure.output)
                raise Failure(f"the workload failed: {failure.cause}. Log: {log}") from None
        labels = [card.label for card in chosen]
        largest = next(h for _, h in others if h.placement.ranks == len(outcome.statuses))
        result = ScaleResult(
            environment=describe_environment(largest, outcome.statuses, pinned=True),
            settings={**host.settings(), **describe_stack(chosen), "gpus": counts},
            header=training_header(host, labels),
            warnings=scale.watch.warnings(),
            rows=rows,
        )
        folder.save(result)
        print_scaling(terminal.console(), result)
        terminal.print_warnings(result)
        print(f"Saved to {folder.result_file}", file=sys.stderr)
