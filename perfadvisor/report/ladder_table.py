"""Formats a ladder's result for the terminal. The report page reuses its tables."""

import shlex

from rich.padding import Padding
from rich.text import Text

from perfadvisor.protocol import EPOCH_START
from perfadvisor.report.terminal import (
    Grid,
    Lines,
    labelled,
    number,
    ratio,
    spaced,
    text,
    unwrapped,
    verdict_text,
)
from perfadvisor.report.time_split_rows import time_split_rows
from perfadvisor.results.search import SearchResult
from perfadvisor.results.timing import Advice, HandedOver, LadderResult, Rung

ONLY_ADVICE = "These are rough figures, and only advice: another batch size trains differently."
_BAR_CELLS = 5
_MAX_UNAVAILABLE_LISTED = 5
_NOT_TRIED = ("unavailable", "already_on")
_EIGHTHS = " ▏▎▍▌▋▊▉"
PHASES = ("data", "zero_grad", "forward", "backward", "optimizer", "compute", "other", EPOCH_START)


def cumulative(rungs: list[Rung]) -> list[float | None]:
    """Return each rung's speedup multiplied by that of the stack that it was measured on."""
    reached: dict[str, float] = {}
    for rung in rungs[1:]:
        if rung.speedup:
            below = [value for name, value in reached.items() if name in rung.on_top_of]
            reached[rung.name] = rung.speedup.value * (below[-1] if below else 1.0)
    return [1.0, *(reached.get(rung.name) for rung in rungs[1:])]


def _bar(value: float, largest: float) -> str:
    cells, eighths = divmod(max(1, round(8 * _BAR_CELLS * value / largest)), 8)
    return ("█" * cells + _EIGHTHS[eighths].strip()).ljust(_BAR_CELLS, "·")


def rung_table(result: LadderResult, with_bars: bool = True) -> Grid:
    # The rungs of a search or of --each do not build on each other, so speedups do not multiply.
    stacked = not (isinstance(result, SearchResult) or result.settings.get("each"))
    is_text = bool(result.rungs[0].tokens_per_second)
    headings = ("tokens\n/s" if is_text else "samples\n/s", "step\nms", "speedup, 95%\ninterval")
    grid = Grid(
        ["rung"], [*headings, "cumulative" if stacked else "kept", "peak\nGiB"], ["verdict"], gap=0
    )
    values = cumulative(result.rungs)
    largest = max(value or 0 for value in values)
    for rung, value in zip(result.rungs, values, strict=True):
        if rung.verdict in _NOT_TRIED:
            continue
        memory = rung.peak_memory_bytes and rung.peak_memory_bytes / 2**30
        so_far = "yes" if not stacked and rung.kept and rung.speedup else ""
        if stacked and value:
            so_far = f"{number(value)}× {_bar(value, largest) if with_bars else ''}".strip()
        cells = (
            rung.label,
            number(rung.tokens_per_second if is_text else rung.samples_per_second),
            number(rung.step_ms),
            ratio(rung.speedup),
            so_far,
            number(memory),
        )
        grid.add(*cells, verdict_text(rung.verdict), style="" if rung.kept else "dim")
    return grid


def pay_back(rung: Rung) -> str:
    if rung.pays_back_after_steps is not None:
        steps = rung.pays_back_after_steps
        return f"{steps:,} steps" if steps > 1 else "at once"
    if rung.speedup is None:
        return ""
    return "never" if rung.verdict == "slower" else "no proven gain"


def share_of_limit(rung: Rung) -> str:
    return "" if rung.flop_share is None else f"{rung.flop_share:.0%} of {rung.precision}"


def cost_table(result: LadderResult) -> Grid:
    rungs = [rung for rung in result.rungs if rung.one_off_seconds is not None or rung.flop_share]
    grid = Grid(["cost"], ["one-off s", "pays back after", "share of the matmul rate"])
    for rung in rungs:
        cells = rung.label, number(rung.one_off_seconds), pay_back(rung), share_of_limit(rung)
        grid.add(*cells)
    return grid


def batch_table(result: LadderResult) -> Grid:
    grid = Grid(["batch"], ["samples/s", "peak GiB"])
    for batch in result.batch_sizes if isinstance(result, SearchResult) else ():
        memory = batch.peak_memory_bytes and batch.peak_memory_bytes / 2**30
        cells = batch.batch_size, batch.failure or number(batch.samples_per_second), number(memory)
        grid.add(*cells)
    return grid


def note(rung: Rung) -> str:
    dropped = "dropped" if rung.speedup and not rung.kept else None
    phase = None
    if (saved := rung.phase_saving) and rung.verdict != "faster":
        span = f"{number(saved.low)}–{number(saved.high)}"
        phase = f"its {saved.phase} phase is {number(saved.ms)} ms shorter ({span})"
    return "; ".join(filter(None, (rung.detail, phase, rung.reason, dropped)))


def phase_table(result: LadderResult) -> Grid:
    rungs = [rung for rung in result.rungs if rung.phases_ms]
    names = [name for name in PHASES if any(name in (rung.phases_ms or {}) for rung in rungs)]
    names = list(dict.fromkeys(["data", *names]))
    grid = Grid(["ms per phase"], [name.replace("epoch_start", "epoch\nstart") for name in names])
    for rung in rungs:
        phases = rung.phases_ms or {}
        cells = {"data": "not observed"} | {name: number(ms) for name, ms in phases.items()}
        grid.add(rung.label, *(cells.get(name, "") for name in names))
        if rung.reference and (before := rung.reference.phases_ms):
            changes = (phases.get(name, 0) - before.get(name, 0) for name in names)
            signed = (f"+{number(ms)}" if ms >= 0 else number(ms) for ms in changes)
            grid.add("  change", *signed, style="dim")
    return grid


def _caveat(rung: Rung) -> str:
    if rung.another_training:
        return " (changes the batches)"
    if rung.goal == "memory" or (rung.goal == "both" and rung.verdict != "faster"):
        return " (saves memory)"
    return " (proven only as part of the stack)" if rung.verdict == "unclear" else ""


def unsettled(result: LadderResult) -> list[str]:
    return [rung.label for rung in result.rungs if rung.verdict == "unclear"]


def why_nothing(result: LadderResult) -> str:
    """Explain why the ladder recommends nothing."""
    if result.settings.get("no_measure"):
        return "no rung was timed"
    if result.total_verdict in ("failed", "changes_results"):
        return f"the whole stack {result.total_verdict.replace('_', ' ')}"
    if result.whole_run_speedup and result.whole_run_speedup.value <= 1:
        return "the steps get faster, but the whole run does not"
    if any(rung.kept and rung.verdict == "faster" for rung in result.rungs):
        return "the final benchmark, in fresh processes, did not confirm the gain"
    if names := unsettled(result):
        return f"there was too little evidence on {', '.join(names)}"
    return "no rung was shown to be faster"


def _total(result: LadderResult) -> list[tuple[str, object]]:
    if not (names := ", ".join(rung.label for rung in result.in_total())):
        return []
    if not result.total_is_measured:
        figure = f"{ratio(result.total)}, the product of the speedups of " if result.total else ""
        return [("Total", f"{figure}{names}; not confirmed in fresh processes")]
    total = text(f"{ratio(result.total)} ".lstrip()) + verdict_text(result.total_verdict)
    total += text(f": {names} against the baseline, measured directly")
    return [("Total", total + text(f"; {result.total_reason}" if result.total_reason else ""))]


def conclusion(result: LadderResult) -> list[tuple[str, object]]:
    rows = _total(result)
    if not result.complete:
        can_resume = not (isinstance(result, SearchResult) or result.settings.get("no_measure"))
        hint = "; --resume continues it" if can_resume else ""
        rows.insert(0, ("Unfinished", f"the {result.kind} was interrupted{hint}"))
        if not result.recommended:
            return rows[:1]
    checked = [rung for rung in result.rungs if rung.numerics]
    if checked:
        answers = {
            rung.numerics: [r.name for r in checked if r.numerics == rung.numerics]
            for rung in checked
        }
        parts = [f"{answer}: {', '.join(names)}" for answer, names in answers.items()]
        if len(result.in_total() or [r for r in checked if r.kept and not r.speedup]) > 1:
            parts.append(f"the whole stack: {result.total_numerics or 'not checked'}")
        rows.append(("Numerics", "; ".join(parts)))
    names = [
        rung.label + _caveat(rung) for rung in result.rungs[1:] if rung.name in result.recommended
    ]
    rows.append(("Recommended", ", ".join(names) or f"nothing: {why_nothing(result)}"))
    if result.recommended and (
        others := ", ".join(r.label for r in result.unrecommended_in_total())
    ):
        rows.append(("Left out", f"{others}: part of the total, but not shown to help"))
    step_ms = result.rungs[0].step_ms
    if result.matmul_rates and result.flops_per_step:
        rates = ", ".join(f"{number(r / 1e9)} in {p}" for p, r in result.matmul_rates.items())
        work = f"{number(result.flops_per_step / 1e9)} GFLOP per step and rank"
        rows.insert(0, ("Hardware limit", f"{work}; matmul rate in GFLOP/s: {rates}"))
    if (share := result.share_saved()) and step_ms:
        steps = result.steps_per_epoch or 1000
        before = steps * step_ms / 1000
        span = "per epoch" if result.steps_per_epoch else "per 1,000 steps"
        saved = number(before * share)
        rows.append(("Time saved", f"{saved} s of {number(before)} s {span}"))
    rows += time_split_rows(result.whole_run)
    if result.whole_run_speedup:
        gain_text = f"{ratio(result.whole_run_speedup)}, if only the training steps get faster"
        rows.append(("Whole-run gain", gain_text))
    if result.suggested_budget:
        rows.append(
            ("Unclear rungs", f"to settle them, give about --budget {result.suggested_budget}")
        )
    return rows


def untried_line(result: LadderResult) -> str:
    names = ", ".join(result.untried)
    if isinstance(result, SearchResult):
        return f"The budget left no time for: {names}."
    return f"You could also try: {names}. Name them in --opt, or use --opt all or search."


def patch_rows(result: LadderResult) -> list[tuple[str, object]]:
    if (patch := result.patch) is None:
        return []
    outcome = text(f"{ratio(patch.speedup)} ".lstrip()) + verdict_text(patch.verdict)
    reason = f"{': ' if patch.verdict else ''}{patch.reason}"
    outcome += text(reason if patch.reason else " against the original script")
    if patch.numerics:
        outcome += text(f"; numerics against the measured stack: {patch.numerics}")
    files = ", ".join(filter(None, (patch.diff, patch.notebook)))
    if patch.is_usable:
        return [("Patched copy", outcome)]
    return [
        ("Patched copy", outcome),
        ("Do not apply" if patch.is_rejected else "Verify it first", files),
    ]


def edit_remark(result: LadderResult, edit: Advice) -> str:
    if edit.withheld:
        return f"(withheld, do not make this edit: {edit.withheld})"
    return "(not in the patch)" if result.patch and not (edit.in_patch or edit.in_command) else ""


def run_command(result: LadderResult) -> str | None:
    """Return the `perfadvisor run` command, or None if the next steps already end with it."""
    is_last = result.command == shlex.join(result.optimized_command or ())
    return None if is_last else result.command


def verify_steps(result: LadderResult) -> list[tuple[str, list[str]]]:
    title = "Before you merge, verify over full runs (add --steps N to shorten them):"
    return [(title, result.verify_commands)] if result.verify_commands else []


def next_steps(result: HandedOver) -> list[tuple[str, list[str]]]:
    """Return the steps that the user takes to get the gain, each as a title and its commands."""
    if not result.optimized_command:
        command = result.own_command
        return [("Run your script with these options:", [command])] if command else []
    patch = result.patch if result.patch and result.patch.is_usable else None
    steps = []
    if patch and patch.diff:
        steps.append(("Apply the patch:", [f"patch -p1 < {shlex.quote(patch.diff)}"]))
    title = "Then run" if steps else "Run"
    title += " the edited copy of the notebook" if patch and patch.notebook else " your training"
    if result.left_to_run:
        title += f", with perfadvisor turning on {', '.join(result.left_to_run)}"
    return [*steps, (f"{title}:", [shlex.join(result.optimized_command)])]


def _edit_lines(result: LadderResult) -> Lines:
    if result.edits:
        yield text(
            "\nTo keep the gain without perfadvisor:" if result.recommended else "\nThe edits:",
            "bold",
        )
    for edit in result.edits:
        where = f"{edit.where}: " if edit.file else ""
        code, *other_lines = edit.code.split("\n")
        line = text(f"  {edit.optimization}  ", "bold") + text(where) + text(code, "cyan")
        remark = edit_remark(result, edit)
        yield unwrapped(line + text(remark and f"  {remark}", "yellow" if edit.withheld else ""))
        yield from (unwrapped(text(f"      {other}", "cyan")) for other in other_lines)
        if edit.caution and not edit.withheld:
            yield Padding.indent(text(f"Caution: {edit.caution}", "dim"), 4)
    yield from spaced(labelled(patch_rows(result)))


def progress_line(rung: Rung) -> Text:
    figures = [f"{number(rung.step_ms)} ms a step" if rung.step_ms else "", ratio(rung.speedup)]
    verdict = text("left out") if rung.left_out else verdict_text(rung.verdict)
    line = text(f"{rung.label}: ", "bold") + verdict
    return line + text("".join(f", {part}" for part in (*figures, note(rung)) if part))


def note_table(result: LadderResult) -> Grid:
    rungs = [rung for rung in result.rungs if rung.verdict not in _NOT_TRIED]
    rows = [(rung.label, note(rung)) for rung in rungs if note(rung)]
    return labelled(rows + ([("Not tried", line)] if (line := _not_tried(result)) else []))


def _not_tried(result: LadderResult) -> str:
    """List the rungs that were not tried, grouped by reason."""
    by_reason: dict[str, list[str]] = {}
    # Without --opt, most default rungs do not apply to a given training, so only count them.
    uses_defaults = (result.settings.get("asked") or {}).get("opt", []) is None
    only_counted = [
        r for r in result.rungs if uses_defaults and r.verdict == "unavailable" and not r.left_out
    ]
    if len(only_counted) > _MAX_UNAVAILABLE_LISTED:
        by_reason["unavailable: --json has the reasons"] = [
            f"{len(only_counted)} that cannot apply"
        ]
    else:
        only_counted = []
    for rung in (r for r in result.rungs if r.verdict in _NOT_TRIED and r not in only_counted):
        kind = "left out" if rung.left_out else rung.verdict
        reason = kind if rung.verdict == "already_on" else f"{kind}: {rung.reason}"
        by_reason.setdefault(reason, []).append(rung.label)
    return "; ".join(
        f"{', '.join(names)} ({reason})" for reason, names in sorted(by_reason.items())
    )


def ladder_lines(result: LadderResult) -> Lines:
    yield from spaced(rung_table(result), note_table(result))
    yield from (unwrapped(text(f"Log of {r.name}: {r.log}")) for r in result.rungs if r.log)
    yield from spaced(phase_table(result), cost_table(result), batches := batch_table(result))
    if batches:
        yield text(ONLY_ADVICE, "dim")
    yield from spaced(labelled(conclusion(result)))
    if command := run_command(result):
        yield unwrapped(text(f"\n  {command}", "bold"))
    yield from _edit_lines(result)
    if result.untried and result.complete:
        yield text(f"\n{untried_line(result)}")
    for title, commands in (*verify_steps(result), *next_steps(result)):
        yield text(f"\n{title}")
        yield from (unwrapped(text(f"  {command}", "bold")) for command in commands)
