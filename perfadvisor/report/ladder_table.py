"""A ladder's result in the terminal."""

import shlex

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from perfadvisor.report.results import LadderResult, Rung
from perfadvisor.report.terminal import header, labelled, number, ratio, table, text, verdict_text

_BAR_CELLS = 5
_EIGHTHS = " ▏▎▍▌▋▊▉"
_PHASES = ("data", "zero_grad", "forward", "backward", "optimizer", "other", "epoch_start")


def cumulative(rungs: list[Rung]) -> list[float | None]:
    """Each rung's speedup, times those of the kept rungs below it."""
    own = {rung.name: rung.speedup.value for rung in rungs if rung.speedup}
    values: list[float | None] = [1.0]
    for rung in rungs[1:]:
        value = rung.speedup.value if rung.speedup else None
        for name in rung.on_top_of:
            value = value and value * own.get(name, 1.0)
        values.append(value)
    return values


def _bar(value: float, largest: float) -> str:
    cells, eighths = divmod(max(1, round(8 * _BAR_CELLS * value / largest)), 8)
    return ("█" * cells + _EIGHTHS[eighths].strip()).ljust(_BAR_CELLS, "·")


def _rungs(result: LadderResult) -> Table:
    headings = ("samples\n/s", "step\nms", "speedup, 95%\ninterval", "cumulative", "peak\nGiB")
    made = table(["rung"], headings, ["verdict"])
    values = cumulative(result.rungs)
    largest = max(value or 0 for value in values)
    for rung, value in zip(result.rungs, values, strict=True):
        style = "" if rung.kept else "dim"
        memory = rung.peak_memory_bytes and rung.peak_memory_bytes / 2**30
        cells = (
            rung.label,
            number(rung.samples_per_second),
            number(rung.step_ms),
            ratio(rung.speedup),
            f"{number(value)}× {_bar(value, largest)}" if value else "",
            number(memory),
        )
        made.add_row(*(text(cell, style) for cell in cells), verdict_text(rung.verdict))
    return made


def note(rung: Rung) -> str:
    dropped = "dropped" if rung.speedup and not rung.kept else None
    return "; ".join(filter(None, (rung.detail, rung.reason, dropped)))


def _phases(result: LadderResult) -> Table | None:
    rungs = [rung for rung in result.rungs if rung.phases_ms]
    names = [name for name in _PHASES if any(name in (rung.phases_ms or {}) for rung in rungs)]
    if not names:
        return None
    names = list(dict.fromkeys(["data", *names]))
    made = table(
        ["ms per phase"], [" " + name.replace("epoch_start", "epoch\nstart") for name in names]
    )
    for rung in rungs:
        phases = rung.phases_ms or {}
        cells = (
            text(number(phases[name]) if name in phases else "not observed" * (name == "data"))
            for name in names
        )
        made.add_row(text(rung.label), *cells)
        if rung.reference and (before := rung.reference.phases_ms):
            changes = (phases.get(name, 0) - before.get(name, 0) for name in names)
            cells = (text("+" * (change >= 0) + number(change), "dim") for change in changes)
            made.add_row(text("  change", "dim"), *cells)
    return made


def _conclusion(result: LadderResult) -> list[tuple[str, object]]:
    if not result.complete:
        return [("Unfinished", "the ladder was interrupted; --resume goes on with it")]
    kept = [rung.label for rung in result.rungs[1:] if rung.kept]
    total = text("no rung was kept")
    if kept:
        total = text(f"{ratio(result.total)} ".lstrip()) + verdict_text(result.total_verdict)
        total += text(f": {', '.join(kept)} against the baseline, measured directly")
        total += text(f"; {result.total_reason}" if result.total_reason else "")
    rows: list[tuple[str, object]] = [("Total", total)]
    checked = [rung for rung in result.rungs if rung.numerics]
    if checked:
        answers = {
            rung.numerics: [r.name for r in checked if r.numerics == rung.numerics]
            for rung in checked
        }
        parts = [f"{answer}: {', '.join(names)}" for answer, names in answers.items()]
        if len(kept) > 1:
            parts.append(f"the whole stack: {result.total_numerics}")
        rows.append(("Numerics", "; ".join(parts)))
    names = [
        rung.label + " (proven only together)" * (rung.verdict == "unclear")
        for rung in result.rungs[1:]
        if rung.name in result.recommended
    ]
    rows.append(("Recommended", ", ".join(names) or "nothing: no rung was shown to be faster"))
    step_ms = result.rungs[0].step_ms
    if result.recommended and result.total and step_ms:
        steps = result.steps_per_epoch or 1000
        before = steps * step_ms / 1000
        span = "an epoch" if result.steps_per_epoch else "in 1,000 steps"
        saved = number(before * (1 - 1 / result.total.value))
        rows.append(("Time saved", f"{saved} s of {number(before)} s {span}, by the total"))
    return rows


def _print_edits(console: Console, result: LadderResult) -> None:
    if result.edits:
        console.print("\nTo keep the gain without perfadvisor:", style="bold")
    for edit in result.edits:
        where = f"{edit.file}:{edit.line}: " if edit.file else ""
        by_hand = "  (not in the patch)" if result.patch and not edit.in_patch else ""
        line = text(f"  {edit.optimization}  ", "bold") + text(where) + text(edit.code, "cyan")
        console.print(line + text(by_hand), soft_wrap=True)
        if edit.caution:
            console.print(Padding.indent(text(f"Take care: {edit.caution}", "dim"), 4))
    if patch := result.patch:
        outcome = text(f"{ratio(patch.speedup)} ".lstrip()) + verdict_text(patch.verdict)
        outcome += text(f": {patch.reason}" if patch.reason else " against the script as it stands")
        apply = f"patch -p1 < {shlex.quote(patch.file)}"
        console.print()
        console.print(labelled([("Patched copy", outcome), ("Apply it", apply)]))


def progress_line(rung: Rung) -> Text:
    figures = [f"{number(rung.step_ms)} ms a step" if rung.step_ms else "", ratio(rung.speedup)]
    line = text(f"{rung.label}: ", "bold") + verdict_text(rung.verdict)
    return line + text("".join(f", {part}" for part in (*figures, note(rung)) if part))


def print_ladder(console: Console, result: LadderResult, with_header: bool = True) -> None:
    if with_header:
        console.print(header(result))
    console.print()
    console.print(_rungs(result))
    notes = [(rung.label, note(rung)) for rung in result.rungs if note(rung)]
    if notes:
        console.print()
        console.print(labelled(notes))
    for rung in result.rungs:
        if rung.log:
            console.print(text(f"Log of {rung.name}: {rung.log}"), soft_wrap=True)
    if phases := _phases(result):
        console.print()
        console.print(phases)
    console.print()
    console.print(labelled(_conclusion(result)))
    if result.command:
        console.print(text(f"\n  {result.command}", "bold"), soft_wrap=True)
    _print_edits(console, result)
