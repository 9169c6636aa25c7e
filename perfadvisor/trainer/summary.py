"""Builds a training's result from the last event of its ranks."""

from perfadvisor.measure.environment import describe_environment
from perfadvisor.results.training import Reached, TrainResult
from perfadvisor.trainer.messages import Ended
from perfadvisor.trainer.out_folder import OutFolder
from perfadvisor.workload.target import WorkloadTarget


def training_header(target: WorkloadTarget, optimizations: list[str]) -> dict[str, str]:
    return target.header() | {"Optimizations": ", ".join(optimizations) or "none: the baseline"}


def summarise(ended: Ended, target: WorkloadTarget, folder: OutFolder) -> TrainResult:
    progress, score, status = ended.progress, ended.score, ended.statuses[0]
    timing, goal = progress.timing, target.config.target_accuracy
    scores = [
        Reached(top1=epoch.valid_top1, steps=epoch.steps, seconds=epoch.seconds)
        for epoch in progress.history
        if epoch.valid_top1 is not None
    ]
    if score:
        scores.append(Reached(top1=score.top1, steps=ended.steps, seconds=progress.seconds))
    best = [folder.file_for(progress.history[number - 1].steps, "best") for number in progress.best]
    return TrainResult(
        environment=describe_environment(target, ended.statuses, pinned=False),
        settings={
            **target.config.model_dump(mode="json"),
            **target.settings(),
            "optimizations": timing.optimizations,
        },
        header=training_header(target, timing.optimizations),
        warnings=[] if status.finite else ["The weights are NaN or infinite. Try a lower lr."],
        complete=not ended.stopped,
        steps=ended.steps,
        steps_per_epoch=ended.steps_per_epoch,
        weights_sha256=ended.weights_sha256,
        parameters=status.parameters,
        valid_top1=score.top1 if score else None,
        valid_loss=score.loss if score else None,
        valid_samples=score.samples if score else None,
        seconds=progress.seconds,
        step_ms=1000 * timing.seconds / timing.steps if timing.steps else None,
        samples_per_second=timing.samples / timing.seconds if timing.steps else None,
        target_accuracy=goal,
        target_reached=next((point for point in scores if goal and point.top1 >= goal), None),
        best=max(scores, key=lambda point: point.top1, default=None),
        best_models=[str(path) for path in best if path.exists()],
        epochs=progress.history,
    )
