"""`perfadvisor scale`."""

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
    target: WorkloadTarget, asked: Config, machine: Machine, ranks: int, batch: int
) -> WorkloadTarget:
    if batch > target.data.images:
        raise BadInput(
            f"weak scaling to {ranks} ranks needs a batch of {batch}, and the data has only "
            f"{target.data.images} images. Give a smaller --batch-size."
        )
    if target.placement.per_member:
        placement = target.spread(ranks).placement
    else:
        placement = place(asked.device, ranks, len(machine.gpus), machine.cores)
    workers = asked.model_copy(update={"batch_size": batch}).placed(placement).workers
    config = target.config.model_copy(update={"batch_size": batch, "workers": workers})
    return dataclasses.replace(target, config=config, placement=placement, time_waiting=True)


def _row(kind: ScalingKind, target: WorkloadTarget, are_apart: bool) -> Scaling:
    placement = target.placement
    shares = placement.ranks > 1 and placement.backend != "nccl"
    shares &= not (are_apart and placement.per_member == 1)
    shared = "a GPU" if placement.gpus else "the CPU's cores"
    return Scaling(
        kind=kind,
        ranks=placement.ranks,
        batch_size=target.config.batch_size,
        is_scaling_result=not shares,
        note=f"not a scaling result: the ranks share {shared}" if shares else None,
    )


def scale(job: Job, asked_counts: set[int]) -> None:
    if max(asked_counts, default=1) > MAX_RANKS or asked_counts == {1}:
        raise BadInput(f"--gpus takes counts of ranks to compare, up to {MAX_RANKS}, as in 1,2,4.")
    outside = find_cluster_rank()
    if outside and asked_counts:  # the largest count decides how many ranks each node has
        job.request.gpus = math.ceil(max(asked_counts) / outside.ranks) * outside.ranks
    config = job.config
    join(job, "scale")
    with ResultFolder.create("scale", job.outputs) as folder, Scratch(job.nodes) as scratch:
        catalog = read_catalog(scratch, job.plugins, config.plugins)
        chosen, machine = choose_stack(job, catalog), catalog.machine
        gpus, is_shared = len(machine.gpus), outside is not None
        most = place(config.device, config.gpus, gpus, 1, outside, True).ranks if outside else gpus
        doubling = {2**power for power in range(max(2, most).bit_length())}
        counts = sorted({1, *asked_counts} if len(asked_counts) == 1 else asked_counts or doubling)
        widest = place(config.device, counts[-1], len(machine.gpus), machine.cores)
        batch = config.batch_size
        if "batch_size" not in config.model_fields_set:
            unit = math.lcm(*counts, most if outside else 1)
            batch = math.ceil(config.placed(widest).batch_size / unit) * unit
        for count in counts:
            require_even_split(batch, count)
        ranks = most if outside else counts[0]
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
            are_apart = bool(job.nodes and job.nodes.are_apart)
            planned = [(_row(kind, each, are_apart), each) for kind, each in others]
            try:
                rows, statuses = measure_scaling(
                    runner,
                    _row("weak", first, are_apart),
                    planned,
                    chosen,
                    job.budget,
                    display.activity,
                )
            except WorkerFailed as failure:
                log = folder.save_log("scale", failure.output)
                raise Failure(f"the workload failed: {failure}. Log: {log}") from None
        labels = [plugin.label for plugin in chosen]
        largest = next(each for _, each in others if each.placement.ranks == len(statuses))
        result = ScaleResult(
            environment=describe_environment(largest, statuses, pinned=True),
            settings={**target.settings(), **describe_stack(chosen), "gpus": counts},
            header=training_header(target, labels),
            warnings=runner.warnings(),
            rows=rows,
        )
        folder.save(result)
        print_result(result)
        folder.say_where()
