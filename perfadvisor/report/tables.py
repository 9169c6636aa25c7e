"""The results of `run`, `compare` and `doctor` in the terminal."""

from collections.abc import Sequence

from rich.console import Console

from perfadvisor.report.doctor_results import DoctorResult, Facility
from perfadvisor.report.results import CompareResult, RunResult
from perfadvisor.report.terminal import header, labelled, number, ratio, table, text, verdict_text


def print_run(console: Console, result: RunResult) -> None:
    names = [
        f"{name} ({result.details[name]})" if name in result.details else name
        for name in result.settings["optimizations"]
    ]
    first, last = (
        "NaN" if x is None else f"{x:.4f}" for x in (result.losses[0], result.losses[-1])
    )
    console.print(header(result))
    console.print()
    rows = [
        ("Optimizations", ", ".join(names) or "none: the baseline"),
        ("Step", f"{number(result.step_ms)} ms, {number(result.samples_per_second)} samples/s"),
        ("Loss", f"{first} to {last} over {len(result.losses)} steps"),
        ("Peak memory", f"{number(result.peak_memory_bytes / 2**30)} GiB"),
    ]
    console.print(labelled(rows))
    console.print(
        "\nOne run is no comparison: `perfadvisor ladder` measures a speedup.", style="dim"
    )


def print_comparison(console: Console, result: CompareResult) -> None:
    if result.header:
        console.print(labelled(list(result.header.items())))
        console.print()
    made = table(
        ["rung"], [" baseline ms", " candidate ms", " speedup, 95% interval"], [" verdict"]
    )
    for row in result.rungs:
        cells = (row.name, number(row.baseline_ms), number(row.candidate_ms), ratio(row.speedup))
        made.add_row(*map(text, cells), text(" ") + verdict_text(row.verdict))
    console.print(made)
    notes = [(row.name, row.note) for row in result.rungs if row.note]
    if notes:
        console.print()
        console.print(labelled(notes))
    console.print()
    if result.differences:
        changed = table(["what differs", " baseline", " candidate"])
        for each in result.differences:
            changed.add_row(text(each.name), text(f" {each.baseline}"), text(f" {each.candidate}"))
        console.print(changed)
    else:
        console.print("The environments and settings are the same.")
    answer = text(f"{ratio(result.speedup)} ") + verdict_text(result.verdict)
    console.print()
    console.print(labelled([("Verdict", answer + text(f" ({result.decided_by})"))]))
    for warning in result.warnings:
        console.print(text(warning, "yellow"))


def print_machine(console: Console, machine: Sequence[Facility]) -> None:
    rows = [
        (each.name, text(each.detail) if each.present else text(f"no: {each.detail}", "yellow"))
        for each in machine
    ]
    console.print(labelled(rows))


def print_checks(console: Console, result: DoctorResult) -> None:
    styles = {"passed": "green", "failed": "bold red", "skipped": "dim"}
    shown = [c for c in result.checks if c.clause != "card" or c.outcome == "failed"]
    for clause in dict.fromkeys(check.clause for check in shown):
        made = table([clause, " outcome", " why"])
        made.columns[0].no_wrap = made.columns[1].no_wrap = True
        for check in (check for check in shown if check.clause == clause):
            reason = check.reason + (f". Log: {check.log}" if check.log else "")
            outcome = text(f" {check.outcome} ", styles[check.outcome])
            made.add_row(text(check.plugin), outcome, text(reason))
        console.print()
        console.print(made)
    failed = dict.fromkeys(check.plugin for check in result.checks if check.outcome == "failed")
    console.print(
        text(f"\nFailed: {', '.join(failed)}" if failed else "\nNo plugin failed.", "bold")
    )
