"""Builds the report page of a ladder or a search."""

from perfadvisor.report import charts, ladder_table
from perfadvisor.report.blocks import Block, Code, Page, Prose, Section, section
from perfadvisor.report.terminal import Grid, labelled, number, ratio
from perfadvisor.results.advice import Bar
from perfadvisor.results.search import SearchResult
from perfadvisor.results.timing import LadderResult, Rung

_DRIFT = (
    "The bars were measured at different times, and a machine's speed drifts. "
    "Each change comes from a single A/B benchmark."
)
_PAIRED = (
    "Each bar is the previous stack's bar plus the change that their A/B benchmark measured, "
    "so drift in the machine's speed is left out."
)


def _answer(result: LadderResult) -> str:
    """Return the page's headline."""
    labels = ", ".join(r.label for r in result.rungs[1:] if r.name in result.recommended)
    total = result.total
    if result.settings.get("no_measure"):
        passed = ", ".join(rung.label for rung in result.rungs[1:] if rung.kept)
        return f"Checked, but not timed: {passed}." if passed else "No optimization passed."
    if not labels and not result.complete:
        return f"The {result.kind} was interrupted, so it recommends nothing yet."
    if not labels:
        is_unsettled = ladder_table.unsettled(result) or result.total_verdict == "unclear"
        opening = "No clear result" if is_unsettled else "Keep the training as it is"
        return f"{opening}: {ladder_table.why_nothing(result)}."
    if not result.total_is_measured:
        figure = f", together about {ratio(total)}" if total else ""
        return f"Recommended so far: {labels}{figure}. It is not confirmed in fresh processes."
    if result.total_verdict != "faster" or total is None:
        return f"Recommended: {labels}. The total is {result.total_verdict} ({ratio(total)})."
    interval = f"{number(total.low)} to {number(total.high)}"
    others = ", ".join(rung.label for rung in result.unrecommended_in_total())
    measured = f" That was measured with {others} also turned on." if others else ""
    if (whole := result.whole_run_speedup) and number(whole.value) != number(total.value):
        measured += f" Over the whole run, that is about {number(whole.value)}×."
    return f"{number(total.value)}× as fast (95% interval {interval}). Keep {labels}.{measured}"


def _mean_step(label: str, rung: Rung) -> list[Bar]:
    bars, reached = [], 0.0
    for name in ladder_table.PHASES:
        if length := (rung.phases_ms or {}).get(name):
            bars.append(Bar(lane=label, name=name, start_ms=reached, end_ms=reached + length))
            reached += length
    return bars


def _timeline(result: LadderResult) -> list[Section]:
    bars = _mean_step("baseline", result.rungs[0])
    kept = [rung for rung in result.rungs[1:] if rung.kept]
    if result.total_figures:  # Both bars come from the same rounds.
        before, after = (Rung(name="", verdict="baseline", **dict(f)) for f in result.total_figures)
        bars = _mean_step("baseline", before) + _mean_step("the total", after)
    elif kept:
        bars += _mean_step("all kept", kept[-1])
    note = Prose("The mean step, with its phases in order. To see a traced step, use advise.")
    return section("One step", charts.timeline(bars), note) if bars else []


def _raw_rounds(result: LadderResult) -> list[Section]:
    benchmarks = [(rung.label, rung.rounds) for rung in result.rungs if rung.rounds]
    if result.total_figures and result.total_rounds:
        benchmarks.append(("total", result.total_rounds))
    grid = Grid(["rung"], ["pair", "without, ms", "with, ms"])
    for label, rounds in benchmarks:
        for timed_round in rounds:
            grid.add(
                label,
                timed_round.pair + 1,
                number(timed_round.reference_ms),
                number(timed_round.candidate_ms),
            )
    note = Prose(
        "Each dot is one round: a timed block of baseline steps and one of candidate steps. "
        "Each line of dots is a fresh pair of processes or, for a rung that was timed inside one "
        "process, a group of rounds."
    )
    chart = section("Raw rounds", charts.rounds(benchmarks), note) if grid else []
    return chart + section("Every round", grid, is_folded=True)


def _steps(steps: list[tuple[str, list[str]]]) -> list[Block]:
    blocks: list[Block] = []
    for title, commands in steps:
        blocks += [Prose(title), *map(Code, commands)]
    return blocks


def _edits(result: LadderResult) -> list[Section]:
    blocks: list[Block] = []
    for edit in result.edits:
        where = f", at {edit.where}" if edit.file else ""
        remark = f" {ladder_table.edit_remark(result, edit)}".rstrip()
        caution = f". Caution: {edit.caution}" if edit.caution else ""
        blocks += [
            Prose(f"{edit.optimization}{where}{remark}{caution}"),
            Code(edit.code, "python"),
        ]
    rows = labelled(ladder_table.patch_rows(result))
    return section("The edits to make", *blocks, rows, *_steps(ladder_table.verify_steps(result)))


def _trials(result: LadderResult) -> list[Section]:
    grid = Grid(["stage", "from", "to", "speedup", "verdict"])
    for trial in result.trials if isinstance(result, SearchResult) else ():
        stacks = ", ".join(trial.reference) or "baseline", ", ".join(trial.candidate)
        grid.add(trial.stage, *stacks, ratio(trial.speedup), trial.verdict)
    return section("Every trial of the search", grid, is_folded=True)


def ladder_page(result: LadderResult) -> Page:
    rungs = result.rungs
    intervals = [(r.label, r.speedup, str(r.verdict)) for r in rungs if r.speedup]
    if intervals and result.total and result.total_is_measured and result.in_total():
        intervals.append(("total", result.total, str(result.total_verdict)))
    # Leave out very slow dropped rungs. A bar ten times as long would flatten the others.
    longest = 2 * (rungs[0].step_ms or 0)
    phase_times = [
        (r.label, r.phases_ms)
        for r in rungs
        if r.phases_ms and (r.kept or (r.step_ms or 0) < longest)
    ]
    ordered = [
        (label, {name: times[name] for name in ladder_table.PHASES if name in times})
        for label, times in phase_times
    ]
    untried = Prose(ladder_table.untried_line(result)) if result.untried else None
    advice = Prose(ladder_table.ONLY_ADVICE)
    batches = ladder_table.batch_table(result)
    sections = [
        *section(
            "",
            labelled(ladder_table.conclusion(result)),
            Code(command) if (command := ladder_table.run_command(result)) else None,
        ),
        *section("What to do", *_steps(ladder_table.next_steps(result))),
        *section(
            "The rungs",
            charts.speedups(intervals),
            ladder_table.rung_table(result, with_bars=False),
            ladder_table.note_table(result),
            untried,
        ),
        *_edits(result),
        *section(
            "Time per phase",
            charts.phases(ordered),
            ladder_table.phase_table(result),
            Prose(_DRIFT if result.total_of is None else _PAIRED) if len(phase_times) > 1 else None,
        ),
        *_timeline(result),
        *section("One-off cost and hardware utilization", ladder_table.cost_table(result)),
        *(section("Other batch sizes", batches, advice) if batches else ()),
        *_raw_rounds(result),
        *_trials(result),
    ]
    return Page(f"perfadvisor {result.kind}", _answer(result), sections)
