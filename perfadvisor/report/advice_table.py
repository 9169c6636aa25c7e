"""The result of `advise` in the terminal."""

from collections.abc import Sequence

from rich.padding import Padding

from perfadvisor.report.terminal import Grid, Lines, labelled, number, spaced, text, unwrapped
from perfadvisor.results.advice import AdviseResult, Recommendation, Top

NOTHING_FOUND = "No finding: nothing stands out in this trace. A search may still gain."


def figure_rows(result: AdviseResult) -> list[tuple[str, str]]:
    own, gpu = result.ranks[result.judged], result.gpu
    rows = [*result.header.items()] or [
        ("Trace", ", ".join(map(str, result.settings.get("traces", ()))))
    ]
    if result.environment.gpus:
        rows.append(("Device", ", ".join(dict.fromkeys(result.environment.gpus))))
    if step := own.step_ms:
        spread = f"± {number(step.deviation)}, from {number(step.low)} to {number(step.high)}"
        rows.append(("Step", f"{number(step.mean)} ms {spread}; {step.count} of {own.steps} steps"))
    else:
        rows.append(("Length", f"{number(own.traced_ms)} ms"))
    if gpu:
        shares = f"idle {gpu.idle_percent:.1f}%, compute {gpu.compute_percent:.1f}%"
        shares += f", copies {gpu.copy_percent:.1f}%"
        if gpu.overlap_percent is not None:
            shares += f", communication {gpu.communication_percent:.1f}%"
            shares += f" ({gpu.overlap_percent:.1f}% of it beside compute)"
        totals = f"{gpu.kernels:,} in {gpu.kernel_ms:,.2f} ms"
        if gpu.exposed_communication_ms:
            totals += f"; {gpu.exposed_communication_ms:,.2f} ms of exposed communication"
        rows += [("GPU", shares), ("Kernels", totals)]
    if "data" in own.phases_ms:
        rows.append(
            ("Loader", f"{own.loader_wait_percent:.1f}% of the time, nothing hides its wait")
        )
    if result.straggler is not None:
        rows.append(("Straggler", f"rank {result.straggler}; the others wait for it"))
    return rows


def _phases(result: AdviseResult) -> Grid:
    own = result.ranks[result.judged]
    made = Grid(["ms per phase"], [*own.phases_ms])
    for label, phases in (("host", own.phases_ms), ("GPU", own.gpu_phases_ms)):
        if phases:
            made.add(label, *(number(phases.get(name, 0)) for name in own.phases_ms))
    return made


def _ranks(result: AdviseResult) -> Grid:
    made = Grid(["rank"], ["step ms", "compute ms", "waiting ms", "loader", "GPU idle"])
    for each in result.ranks:
        cells = (
            f"{each.rank} (straggler)" if each.rank == result.straggler else each.rank,
            number(each.step_ms.mean if each.step_ms else each.traced_ms),
            number(each.compute_ms),
            number(each.waiting_ms),
            f"{each.loader_wait_percent:.1f}%",
            f"{each.gpu.idle_percent:.1f}%" if each.gpu else "",
        )
        made.add(*cells)
    return made


def _top(title: str, entries: Sequence[Top]) -> Grid:
    made = Grid([title], ["calls", "ms", "share"])
    for each in entries[:5]:
        made.add(each.name, f"{each.count:,.0f}", number(each.ms), f"{each.percent:.1f}%")
    return made


def gain(finding: Recommendation) -> str:
    saving = f"{number(finding.saving_ms)} ms, {finding.saving_percent:.0f}%"
    return f"at most {finding.max_speedup:.2f}× ({saving})"


def finding_rows(finding: Recommendation) -> list[tuple[str, str]]:
    plugins = ", ".join(finding.optimizations)
    rows = [("Evidence", finding.evidence), ("Try", plugins), ("Edit", finding.edit or "")]
    return [row for row in rows if row[1]]


def figure_tables(result: AdviseResult) -> list[Grid]:
    own = result.ranks[result.judged]
    tops = {"top kernels": own.top_kernels, "top operators": own.top_operators}
    tables = [_ranks(result), _phases(result)] if len(result.ranks) > 1 else [_phases(result)]
    return [*tables, *(_top(title, entries) for title, entries in tops.items() if entries)]


def advice_lines(result: AdviseResult) -> Lines:
    yield from (labelled(figure_rows(result)), *spaced(*figure_tables(result)))
    for place, finding in enumerate(result.findings, 1):
        yield text(f"\n{place}. {finding.title}: ", "bold") + text(gain(finding), "green")
        yield Padding.indent(labelled(finding_rows(finding)), 3)
        if finding.command:
            yield unwrapped(text(f"   {finding.command}", "cyan"))
    if result.diagnosed and not result.findings:
        yield f"\n{NOTHING_FOUND}"
