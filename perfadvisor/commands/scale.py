"""`perfadvisor scale`: measures the built-in workload's weak and strong scaling."""

import dataclasses
import math

from perfadvisor.commands._job import Job
from perfadvisor.commands._nodes.joining import join
from perfadvisor.commands._progress.measuring import Display
from perfadvisor.commands._setup import choose_stack
from perfadvisor.errors import BadInput, Failure
from perfadvisor.measure.environment import describe_environment
from perfadvisor.measure.runner import Runner
from perfadvisor.measure.scale import measure_scaling
from perfadvisor.process.scratch import Scratch
from perfadvisor.process.worker import WorkerFailed
from perfadvisor.protocol import Machine
from perfadvisor.registry.catalog import read_catalog
from perfadvisor.report.folder import ResultFolder
from perfadvisor.report.printing import print_result
from perfadvisor.results.plugin_info import describe_stack
from perfadvisor.results.training import ScaleResult, Scaling, ScalingKind
from perfadvisor.trainer.summary import training_header
from perfadvisor.workload.cluster import find_cluster_rank
from perfadvisor.workload.config import Config, require_even_split
from perfadvisor.workload.placement import MAX_RANKS, place
from perfadvisor.workload.target import WorkloadTarget


def _resized(
    target: WorkloadTarget, requested: Config, machine: Machine, ranks: int, batch: int
) -> WorkloadTarget:
    """Return a copy of `target` with this number of ranks and this global batch size."""
    if batch > target.data.images:
        raise BadInput(
            f"weak scaling to {ranks} ranks needs a batch of {batch}, and the data has only "
            f"{target.data.images} images. Give a smaller --batch-size."
        )
    if target.placement.per_member:
        placement = target.spread(ranks).placement
    else:
        placement = place(requested.device, ranks, len(machine.gpus), machine.cores)
    workers = requested.model_copy(update={"batch_size": batch}).placed(placement).workers
    config = target.config.model_copy(update={"batch_size": batch, "workers": workers})
    return dataclasses.replace(target, config=config, placement=placement, time_waiting=True)


def _row(kind: ScalingKind, target: WorkloadTarget, are_separate_machines: bool) -> Scaling:
    placement = target.placement
    shares_device = placement.ranks > 1 and placement.backend != "nccl"
    shares_device &= not (are_separate_machines and placement.per_member == 1)
    device = "a GPU" if placement.gpus else "the CPU's cores"
    return Scaling(
        kind=kind,
        ranks=placement.ranks,
        batch_size=target.config.batch_size,
        is_scaling_result=not shares_device,
        note=f"not a scaling result: the ranks share {device}" if shares_device else None,
    )


def scale(job: Job, asked_counts: set[int]) -> None:
    if max(asked_counts, default=1) > MAX_RANKS or asked_counts == {1}:
        raise BadInput(f"--gpus takes the rank counts to compare, up to {MAX_RANKS}, as in 1,2,4.")
    cluster = find_cluster_rank()
    if cluster and asked_counts:  # The largest count decides how many ranks each node has.
        job.request.gpus = math.ceil(max(asked_counts) / cluster.ranks) * cluster.ranks
    config = job.config
    join(job, "scale")
    with ResultFolder.create("scale", job.outputs) as folder, Scratch(job.nodes) as scratch:
        catalog = read_catalog(scratch, job.plugins, config.plugins)
        chosen, machine = choose_stack(job, catalog), catalog.machine
        gpus, is_shared = len(machine.gpus), cluster is not None
        max_ranks = (
            place(config.device, config.gpus, gpus, 1, cluster, True).ranks if cluster else gpus
        )
        powers_of_two = {2**power for power in range(max(2, max_ranks).bit_length())}
        counts = sorted(
            {1, *asked_counts} if len(asked_counts) == 1 else asked_counts or powers_of_two
        )
        widest = place(config.device, counts[-1], len(machine.gpus), machine.cores)
        batch = config.batch_size
        if "batch_size" not in config.model_fields_set:
            unit = math.lcm(*counts, max_ranks if cluster else 1)
            batch = math.ceil(config.placed(widest).batch_size / unit) * unit
        for count in counts:
            require_even_split(batch, count)
        ranks = max_ranks if cluster else counts[0]
        config = config.model_copy(update={"gpus": ranks, "batch_size": batch})
        target = WorkloadTarget.prepare(config, machine, scratch.folder, is_shared=is_shared)
        first = _resized(target, config, machine, counts[0], batch)
        kinds: tuple[ScalingKind, ...] = ("weak", "strong")
        others = [
            (kind, _resized(target, config, machine, n, batch * n // (counts[0] if weak else n)))
            for kind, weak in zip(kinds, (True, False), strict=True)
            for n in counts[1:]
        ]
        with Display() as display:
            display.count_down(job.budget)
            runner = Runner(scratch, first, job.timeout)
            runner.on_pair = display.pair
            are_separate_machines = bool(job.nodes and job.nodes.are_separate_machines)
            planned = [
                (_row(kind, resized, are_separate_machines), resized) for kind, resized in others
            ]
            try:
                rows, statuses = measure_scaling(
                    runner,
                    _row("weak", first, are_separate_machines),
                    planned,
                    chosen,
                    job.budget,
                    display.activity,
                )
            except WorkerFailed as failure:
                log = folder.save_log("scale", failure.output)
                raise Failure(f"the workload failed: {failure}. Log: {log}") from None
        labels = [plugin.label for plugin in chosen]
        largest = next(resized for _, resized in others if resized.placement.ranks == len(statuses))
        result = ScaleResult(
            environment=describe_environment(largest, statuses, pinned=True),
            settings={**target.settings(), **describe_stack(chosen), "gpus": counts},
            header=training_header(target, labels),
            warnings=runner.warnings(),
            rows=rows,
        )
        folder.save(result)
        print_result(result)
        folder.print_location()
