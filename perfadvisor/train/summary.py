"""From the ranks' last event to a training's result."""

from typing import Any

from perfadvisor.measure.environment import describe_environment
from perfadvisor.report.train_results import Reached, TrainResult
from perfadvisor.train.course import Course, finite
from perfadvisor.train.out_folder import OutFolder
from perfadvisor.workload.host import WorkloadHost


def training_header(host: WorkloadHost, optimizations: list[str]) -> dict[str, str]:
    header = host.header({})
    del header["Baseline"]
    return header | {"Optimizations": ", ".join(optimizations) or "none: the baseline"}


def summarise(ended: dict[str, Any], host: WorkloadHost, folder: OutFolder) -> TrainResult:
    course, score, status = Course(**ended["course"]), ended["score"] or {}, ended["statuses"][0]
    timing, target = course.timing, host.config.target_accuracy
    scores = [
        Reached(top1=each.valid_top1, steps=each.steps, seconds=each.seconds)
        for each in course.history
        if each.valid_top1 is not None
    ]
    if score:
        scores.append(Reached(top1=score["top1"], steps=ended["steps"], seconds=course.seconds))
    best = [folder.file_for(course.history[number - 1].steps, "best") for number in course.best]
    return TrainResult(
        environment=describe_environment(host, ended["statuses"], pinned=False),
        settings={
            **host.config.model_dump(mode="json"),
            **host.settings(),
            "optimizations": timing.optimizations,
        },
        header=training_header(host, timing.optimizations),
        warnings=[] if status["finite"] else ["The weights are NaN or infinite. Try a lower lr."],
        complete=not ended["stopped"],
        steps=ended["steps"],
        steps_per_epoch=ended["steps_per_epoch"],
        weights_sha256=ended["weights_sha256"],
        parameters=status["parameters"],
        valid_top1=score.get("top1"),
        valid_loss=None if score.get("loss") is None else finite(score["loss"]),
        valid_samples=score.get("samples"),
        seconds=course.seconds,
        step_ms=1000 * timing.seconds / timing.steps if timing.steps else None,
        samples_per_second=timing.samples / timing.seconds if timing.steps else None,
        target_accuracy=target,
        target_reached=next((each for each in scores if target and each.top1 >= target), None),
        best=max(scores, key=lambda each: each.top1, default=None),
        best_models=[str(path) for path in best if path.exists()],
        epochs=course.history,
    )
