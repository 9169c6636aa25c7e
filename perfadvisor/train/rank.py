"""One rank of `train`. It tells its coordinator what happens through a file of JSON lines."""

import dataclasses
import json
import os
import signal
import zlib
from pathlib import Path
from typing import Any

import torch

from perfadvisor.errors import Failure
from perfadvisor.train import state
from perfadvisor.train.loop import Loop
from perfadvisor.train.resuming import resume
from perfadvisor.worker import process, tensors
from perfadvisor.worker.agent import status
from perfadvisor.workload.peers import Peers
from perfadvisor.workload.trainer import Trainer


def _append(path: Path, record: dict[str, Any]) -> None:
    with path.open("a") as file:
        file.write(json.dumps(record) + "\n")


def _leave_fingerprint(trainer: Trainer, rank: int, plan: dict[str, Any]) -> None:
    assert trainer.last is not None
    images, _, labels = (tensor.cpu().contiguous() for tensor in trainer.last)
    weights = [weight for _, weight in tensors.weights(trainer.stack.training)]
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    record = {
        "step": trainer.steps_done,
        "rank": rank,
        "data": zlib.crc32(images.view(torch.uint8).numpy().data, zlib.crc32(labels.numpy().data)),
        # As text, so that an overflowed step's NaN equals itself.
        **{
            name: repr(sum(float(each.detach().double().square().sum()) for each in group) ** 0.5)
            for name, group in (("gradient norm", gradients), ("weight norm", weights))
        },
    }
    _append(Path(plan["fingerprints"]), record)
    if trainer.steps_done == plan["crash_at"] and rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)


def _train(instructions: dict[str, Any], trainer: Trainer, peers: Peers) -> None:
    plan, config, stack = instructions["plan"], trainer.config, trainer.stack

    def tell(event: str, **facts: Any) -> None:
        if peers.rank == 0 or event in ("started", "ended"):
            _append(Path(plan["events"]), {"event": event, **facts})

    for plugin in stack.plugins:
        if reason := plugin.why_unavailable(stack.training):
            tell("warning", text=f"{plugin.card().name} may have no effect: {reason}.")
    if config.enable_profiling:
        trainer.steps_per_epoch = min(trainer.steps_per_epoch, config.profiling_iters_per_epoch)
    course = resume(plan, trainer, peers, lambda text: tell("notice", text=text))
    loop = Loop(plan, trainer, peers, course, tell)
    if plan["fingerprints"]:
        torch.use_deterministic_algorithms(trainer.device.type == "cuda", warn_only=True)
        loop.after_step = lambda: _leave_fingerprint(trainer, peers.rank, plan)
    tell("started", steps=trainer.steps_done, last=loop.last_step, epoch=trainer.steps_per_epoch)
    with trainer.phases.ranges.around_steps("stack " + instructions["label"]):
        loop.run()
    last = course.history[-1] if course.history else None
    score = None
    if last and last.steps == trainer.steps_done and last.valid_samples:
        score = {"loss": last.valid_loss, "top1": last.valid_top1, "samples": last.valid_samples}
    elif not (loop.stopped or plan["fingerprints"]) and (found := loop.validate()):
        score = dataclasses.asdict(found)
    tell(
        "ended",
        stopped=loop.stopped,
        steps=trainer.steps_done,
        steps_per_epoch=trainer.steps_per_epoch,
        weights_sha256=peers.from_first(state.weights_sha256(trainer)),
        score=score,
        course=course.model_dump(),
        statuses=peers.gather(status(stack, has_stepped=trainer.last is not None)),
    )


def train(instructions: dict[str, Any], trainer: Trainer, peers: Peers) -> None:
    try:
        _train(instructions, trainer, peers)
    except Failure as failure:
        refusal = {"event": "refused", "text": str(failure), "code": failure.exit_code}
        _append(Path(instructions["plan"]["events"]), refusal)
    trainer.stop_loading()
    process.leave()
