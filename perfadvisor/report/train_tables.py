"""Formats the results of `train`, `check-resume` and `scale`."""

from perfadvisor.report.terminal import Grid, Lines, number, ratio, text
from perfadvisor.results.training import Epoch, Reached, ResumeResult, ScaleResult, TrainResult

SCALINGS = {
    "weak": "Weak scaling: the same batch on each rank",
    "strong": "Strong scaling: the same global batch",
}


def _loss(value: float | None) -> str:
    return "NaN" if value is None else f"{value:.3f}"


def epoch_line(epoch: Epoch) -> str:
    line = f"epoch {epoch.epoch}: loss {_loss(epoch.train_loss)}, top-1 {epoch.train_top1:.1%}"
    if epoch.valid_top1 is not None:
        line += f"; validation {_loss(epoch.valid_loss)}, {epoch.valid_top1:.1%}"
    return f"{line}; lr {epoch.lr:.3g}"


def _when(reached: Reached) -> str:
    return f"{reached.top1:.2%} at step {reached.steps:,}, after {number(reached.seconds)} s"


def training_rows(result: TrainResult) -> list[tuple[str, str]]:
    epochs = result.steps / result.steps_per_epoch
    rows = [("Trained", f"{result.steps:,} steps, {epochs:.3g} epochs, {number(result.seconds)} s")]
    if not result.complete:
        saved = result.settings.get("save_checkpoint")
        rows.append(("Stopped", "the same command resumes from here" if saved else "not saved"))
    if result.valid_top1 is not None:
        rows.append(("Top-1", f"{result.valid_top1:.2%} of {result.valid_samples:,} test images"))
    if result.best and result.best.steps != result.steps:
        rows.append(("Best", _when(result.best)))
    if result.target_accuracy:
        outcome = _when(result.target_reached) if result.target_reached else "not reached"
        rows.append((f"Target {100 * result.target_accuracy:g}%", outcome))
    if result.step_ms:
        rate = number(result.samples_per_second)
        rows.append(("Step", f"{number(result.step_ms)} ms, {rate} samples/s"))
    rows += [("Best model", path) for path in result.best_models[:1]]
    return [*rows, ("Weights", f"sha256 {result.weights_sha256[:16]}")]


def describe_divergence(result: ResumeResult) -> str:
    first = result.first_difference
    if first is None:
        return "every step agrees, but the final weights or buffers do not"
    rank = f" on rank {first.rank}" if result.environment.ranks > 1 else ""
    values = "" if first.what == "data" else f" ({first.resumed}, not {first.unbroken})"
    return f"first at step {first.step}{rank}, in the {first.what}{values}"


def epoch_table(result: TrainResult) -> Grid:
    grid = Grid(["epoch"], ["lr", "loss", "top-1", "valid loss", "valid top-1", "seconds"])
    for epoch in result.epochs:
        valid = "", ""
        if epoch.valid_top1 is not None:
            valid = _loss(epoch.valid_loss), f"{epoch.valid_top1:.1%}"
        cells = epoch.epoch, f"{epoch.lr:.3g}", _loss(epoch.train_loss), f"{epoch.train_top1:.1%}"
        grid.add(*cells, *valid, number(epoch.seconds))
    return grid


def resume_rows(result: ResumeResult) -> list[tuple[str, object]]:
    same = f": data, gradient norms and weight norms in all {result.steps} steps, and the weights"
    verdict = text("identical", "bold green") + text(same)
    if not result.identical:
        verdict = text("differs", "bold red") + text(f": {describe_divergence(result)}")
    crashes = (
        f"at step {crash.step}; resumed from step {crash.resumed_at}" for crash in result.crashes
    )
    return [*(("Killed", crash) for crash in crashes), ("Verdict", verdict)]


def scaling_table(result: ScaleResult, kind: str) -> Grid:
    grid = Grid(
        ["ranks"],
        ["batch", "samples\n/s", "speedup, 95%\ninterval", "efficiency", "all-reduce\nwait"],
        ["slowest\nrank"],
        gap=0,
    )
    for row in (row for row in result.rows if row.kind == kind):
        waited = row.all_reduce_share is not None
        cells = (
            f"{row.ranks}{'' if row.is_scaling_result else '*'}",
            row.batch_size,
            number(row.samples_per_second),
            ratio(row.speedup) if row.rounds else "",
            f"{row.efficiency.value:.0%}" if row.efficiency else "failed",
            f"{row.all_reduce_share:.0%}" if waited else "",
            f"{row.slowest_rank} (+{row.slowest_rank_excess or 0:.0%})" if waited else "",
        )
        grid.add(*cells)
    return grid


def scaling_notes(result: ScaleResult) -> list[str]:
    notes = (f"* {row.note}" if row.efficiency else row.note for row in result.rows if row.note)
    return list(dict.fromkeys(notes))


def scaling_lines(result: ScaleResult) -> Lines:
    for kind, title in SCALINGS.items():
        yield from (text(f"\n{title}", "bold"), scaling_table(result, kind))
    yield from (text(f"\n{note}", "yellow") for note in scaling_notes(result))
