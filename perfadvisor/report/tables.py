"""Formats the results of `run`, `compare` and `doctor`."""

from collections.abc import Sequence

from perfadvisor.report.terminal import (
    Grid,
    Lines,
    labelled,
    number,
    ratio,
    spaced,
    text,
    verdict_text,
)
from perfadvisor.results.doctor import DoctorResult, Facility
from perfadvisor.results.timing import CompareResult, RunResult


def run_rows(result: RunResult) -> list[tuple[str, str]]:
    names = [
        f"{name} ({result.details[name]})" if name in result.details else str(name)
        for name in result.settings.get("optimizations", ())
    ]
    rows = [
        ("Optimizations", ", ".join(names) or "none: the baseline"),
        ("Step", f"{number(result.step_ms)} ms, {number(result.samples_per_second)} samples/s"),
    ]
    if losses := ["NaN" if loss is None else f"{loss:.4f}" for loss in result.losses]:
        rows.append(("Loss", f"{losses[0]} to {losses[-1]} over {len(losses)} steps"))
    return [*rows, ("Peak memory", f"{number(result.peak_memory_bytes / 2**30)} GiB")]


def run_lines(result: RunResult) -> Lines:
    yield from spaced(labelled(run_rows(result)))
    yield text(
        "\nA single run cannot show a speedup. To measure one, use `perfadvisor ladder`.", "dim"
    )


def comparison_tables(result: CompareResult) -> list[Grid]:
    rungs = Grid(["rung"], ["baseline ms", "candidate ms", "speedup, 95% interval"], ["verdict"])
    for row in result.rungs:
        cells = (row.name, number(row.baseline_ms), number(row.candidate_ms), ratio(row.speedup))
        rungs.add(*cells, verdict_text(row.verdict))
    notes = labelled([(row.name, row.note) for row in result.rungs if row.note])
    changed = Grid(["what differs", "baseline", "candidate"])
    for difference in result.differences:
        changed.add(difference.name, difference.baseline, difference.candidate)
    return list(filter(None, (rungs, notes, changed)))


def comparison_lines(result: CompareResult) -> Lines:
    for grid in filter(None, [labelled(result.header.items()), *comparison_tables(result)]):
        yield from (grid, "")
    if not result.differences:
        yield "The environments and settings are the same.\n"
    answer = text(f"{ratio(result.speedup)} ") + verdict_text(result.verdict)
    yield labelled([("Verdict", answer + text(f" ({result.decided_by})"))])
    yield from (text(warning, "yellow") for warning in result.warnings)


def machine_table(machine: Sequence[Facility]) -> Grid:
    return labelled(
        (item.name, text(item.detail) if item.present else text(f"no: {item.detail}", "yellow"))
        for item in machine
    )


def check_tables(result: DoctorResult) -> list[Grid]:
    styles = {"passed": "green", "failed": "bold red", "skipped": "dim"}
    by_clause: dict[str, Grid] = {}
    for check in result.checks:
        if check.clause != "card" or check.outcome == "failed":
            grid = by_clause.setdefault(
                check.clause, Grid([check.clause, "outcome", "why"], unbroken=2)
            )
            reason = check.reason + (f". Log: {check.log}" if check.log else "")
            grid.add(check.plugin, text(check.outcome, styles[check.outcome]), reason)
    return list(by_clause.values())


def diagnosis(result: DoctorResult) -> str:
    failed = dict.fromkeys(check.plugin for check in result.checks if check.outcome == "failed")
    return f"Failed: {', '.join(failed)}." if failed else "No plugin failed."


def check_lines(result: DoctorResult) -> Lines:
    yield from spaced(*check_tables(result))
    yield text(f"\n{diagnosis(result)}", "bold")
