"""The speed targets, as ratios in one run.

python benchmarks/best_stack.py resnet50|convnet|gpu DATA [SECONDS]
"""

import sys
from pathlib import Path

from perfadvisor.measure.budget import Budget
from perfadvisor.measure.runner import Runner
from perfadvisor.process.scratch import Scratch
from perfadvisor.registry.catalog import read_catalog
from perfadvisor.registry.selection import select
from perfadvisor.report.terminal import ratio
from perfadvisor.script.protection import strongest_protection
from perfadvisor.script.staging import stage
from perfadvisor.script.target import ScriptTarget
from perfadvisor.workload.config import Config
from perfadvisor.workload.target import WorkloadTarget

SHARED = "nhwc,fused_sgd,set_to_none,batch_augment"
FIVE = "amp,nhwc,fused_sgd,set_to_none,cudnn_benchmark"
# The workload, the stack to beat, the best stack, and by how much.
TARGETS = {
    "resnet50": (("resnet50", 8, "cpu"), "", f"{SHARED},matmul_conv,winograd", 1.2),
    "convnet": (("convnet", 256, "cpu"), "", f"{SHARED},pool_first", 3.5),
    "gpu": (("resnet50", 256, "cuda"), FIVE, f"{FIVE},batch_augment,compile,cuda_graphs", 2.0),
}


def main(name: str, data: str, seconds: str = "120") -> None:
    (model, batch, device), *stacks, target = TARGETS[name]
    with Scratch() as scratch:
        catalog = read_catalog(scratch, [])
        config = Config(model=model, batch_size=batch, device=device, data=data)
        runner = Runner(scratch, WorkloadTarget.prepare(config, catalog.machine, scratch.folder))
        usual, best = (select(catalog.plugins, s.split(",") if s else []) for s in stacks)
        runner.discover([])
        print(f"{stacks[1]}: numerics {runner.check(best).judgement}")
        outcome = runner.benchmark_cross_process(usual, best, Budget(float(seconds), strict=False))
        times = f"{outcome.reference.step_ms:.1f} to {outcome.candidate.step_ms:.1f} ms"
        speedup = ratio(outcome.estimate.interval)
        print(f"against {stacks[0] or 'the baseline'}: {speedup} ({times}); target {target}×")
        if device == "cuda":
            command = [sys.executable, str(Path(__file__).with_name("hand_written.py"))]
            staged, protection = stage(scratch.new_folder(), []), strongest_protection(scratch)
            script = ScriptTarget(
                [*command, str(scratch.folder)], staged, scratch.folder, protection
            )
            outcome = runner.benchmark_cross_process(
                best, [], Budget(float(seconds), strict=False), candidate_target=script
            )
            print(f"the hand-written loop: {ratio(outcome.estimate.interval)}; target below 1×")


if __name__ == "__main__":
    main(*sys.argv[1:])
