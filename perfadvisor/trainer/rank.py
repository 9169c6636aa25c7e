"""Runs one rank of `train`, which reports to its coordinator through a file of events."""

import os
import signal
import zlib

import torch

from perfadvisor.errors import Failure
from perfadvisor.protocol import Instructions, Proof, Sendable, encode
from perfadvisor.trainer import messages, state
from perfadvisor.trainer.loop import Loop
from perfadvisor.trainer.messages import Ended, Fingerprint, Notice, Score, Started, TrainTarget
from perfadvisor.trainer.resuming import resume
from perfadvisor.worker import process, tensors
from perfadvisor.worker.curve import Curve
from perfadvisor.worker.status import status
from perfadvisor.workload.peers import Peers
from perfadvisor.workload.rank import main as run_rank
from perfadvisor.workload.rank import start
from perfadvisor.workload.trainer import Trainer


def _report(event: Sendable) -> None:
    with (process.own_folder() / messages.EVENTS_FILE).open("ab") as file:
        file.write(encode(event))


def _report_fingerprint(trainer: Trainer, rank: int, crash_at: int | None) -> None:
    assert trainer.last is not None
    images, _, labels = (tensor.cpu().contiguous() for tensor in trainer.last)
    weights = [weight for _, weight in tensors.weights(trainer.stack.training)]
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    checksum = zlib.crc32(images.view(torch.uint8).numpy().data, zlib.crc32(labels.numpy().data))
    norms = {
        name: repr(sum(float(tensor.detach().double().square().sum()) for tensor in group) ** 0.5)
        for name, group in (("gradient norm", gradients), ("weight norm", weights))
    }
    _report(Fingerprint(trainer.steps_done, rank, {"data": str(checksum), **norms}))
    if trainer.steps_done == crash_at and rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)


def _record_curve(loop: Loop, proof: Proof) -> Curve:
    stack = loop.trainer.stack
    curve = Curve(proof, stack.training, lambda: status(stack))

    def after_step(loss: torch.Tensor) -> None:
        curve.saw_loss(loss)
        curve.step_ended()

    loop.after_step = after_step
    loop.rng_seed += proof.rerun
    loop.trainer.sampler.seed += proof.rerun * proof.different_rng
    return curve


def _train(
    target: TrainTarget, instructions: Instructions, trainer: Trainer, peers: Peers
) -> Ended:
    plan, config, stack = target.plan, trainer.config, trainer.stack
    send_event = _report if peers.rank == 0 else lambda event: None
    for plugin in stack.plugins:
        if reason := plugin.why_unavailable(stack.training):
            send_event(
                Notice(f"{plugin.metadata().name} may have no effect: {reason}.", is_warning=True)
            )
    if config.enable_profiling:
        trainer.steps_per_epoch = min(trainer.steps_per_epoch, config.profiling_iters_per_epoch)
    progress = resume(target, trainer, peers, lambda text: send_event(Notice(text)))
    loop = Loop(
        target, trainer, peers, progress, send_event, process.own_folder() / messages.STOP_FILE
    )
    if plan.fingerprints:
        torch.use_deterministic_algorithms(trainer.device.type == "cuda", warn_only=True)
        loop.after_step = lambda loss: _report_fingerprint(trainer, peers.rank, plan.crash_at)
    _report(Started(trainer.steps_done, loop.last_step, trainer.steps_per_epoch))
    curve = instructions.mode.proof and _record_curve(loop, instructions.mode.proof)
    with trainer.phases.ranges.around_steps(f"stack {instructions.label}"):
        loop.run()
    if curve:
        curve.write()

    last = progress.history[-1] if progress.history else None
    if last and last.steps == trainer.steps_done and last.valid_samples:
        score: Score | None = Score(last.valid_loss, last.valid_top1 or 0, last.valid_samples)
    else:
        score = None if loop.stopped or plan.fingerprints else loop.validate()
    return Ended(
        stopped=loop.stopped,
        steps=trainer.steps_done,
        steps_per_epoch=trainer.steps_per_epoch,
        weights_sha256=peers.from_first(state.weights_sha256(trainer)),
        score=score,
        progress=progress,
        statuses=peers.gather(status(stack, has_stepped=trainer.last is not None)),
    )


def _job(instructions: Instructions) -> None:
    target = instructions.setup
    assert isinstance(target, TrainTarget)
    trainer, peers = start(instructions, target.plan.timeout)
    try:
        _report(_train(target, instructions, trainer, peers))
    except Failure as failure:
        _report(messages.Refused(str(failure), failure.exit_code))
    trainer.stop_loading()
    process.leave()


def main() -> None:
    run_rank(_job)
