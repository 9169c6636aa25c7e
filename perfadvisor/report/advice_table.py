"""Formats the result of `advise`: its figures, tables and findings."""

from collections.abc import Sequence

from rich.padding import Padding
from rich.text import Text

from perfadvisor.errors import size_of
from perfadvisor.findings import Where
from perfadvisor.report.memory_table import memory_lines, memory_rows
from perfadvisor.report.terminal import Grid, Lines, labelled, number, spaced, text, unwrapped
from perfadvisor.report.time_split_rows import time_split_rows
from perfadvisor.results.advice import AdviseResult, Recommendation, Share, Top

_MAX_CODE_CHARACTERS = 56
NOTHING_FOUND = "No finding: nothing stands out in this trace. A search may still find a speedup."


def figure_rows(result: AdviseResult) -> list[tuple[str, str]]:
    if not result.ranks:
        return [*result.header.items(), *memory_rows(result.memory)]
    rank, gpu = result.ranks[result.judged], result.gpu
    rows = [*result.header.items()] or [
        ("Trace", ", ".join(map(str, result.settings.get("traces", ()))))
    ]
    if result.environment.gpus:
        rows.append(("Device", ", ".join(dict.fromkeys(result.environment.gpus))))
    if step := rank.step_ms:
        spread = f"± {number(step.deviation)}, from {number(step.low)} to {number(step.high)}"
        counted = f"{step.count} of {rank.steps} steps"
        if result.profiled_step_ms:
            counted = f"{step.count:,} steps with no profiler, to which all figures are scaled"
            counted += f"; {number(result.profiled_step_ms)} ms with the profiler"
        label = "Time" if "Step" in result.header else "Step"
        rows.append((label, f"{number(step.mean)} ms {spread}; {counted}"))
    else:
        rows.append(("Length", f"{number(rank.traced_ms)} ms"))
    if gpu:
        shares = f"idle {gpu.idle_percent:.1f}%, compute {gpu.compute_percent:.1f}%"
        shares += f", copies {gpu.copy_percent:.1f}%"
        if gpu.overlap_percent is not None:
            shares += f", communication {gpu.communication_percent:.1f}%"
            shares += f" ({gpu.overlap_percent:.1f}% of it overlaps compute)"
        shares += ", under the profiler" if result.profiled_step_ms else ""
        totals = f"{gpu.kernels:,} in {gpu.kernel_ms:,.2f} ms, over the whole trace"
        if gpu.exposed_communication_ms:
            totals += f"; {gpu.exposed_communication_ms:,.2f} ms of exposed communication"
        rows += [("GPU", shares), ("Kernels", totals)]
    wait = "unknown: no loading was observed"
    if rank.phases_ms.get("data") and rank.loader_wait_percent is not None:
        wait = f"training waits for it {rank.loader_wait_percent:.1f}% of the time"
    rows.append(("Loading" if "Loader" in result.header else "Loader", wait))
    if result.straggler is not None:
        node = result.ranks[result.judged].node
        where = f", on {node}" if node else ""
        rows.append(("Straggler", f"rank {result.straggler}{where}; the others wait for it"))
    if collectives := result.ranks[result.judged].collectives:
        parts = (
            f"{op.name} {number(op.ms)} ms, {number(op.exposed_ms)} exposed" for op in collectives
        )
        rows.append(("Collectives", "; ".join(parts)))
    return rows + memory_rows(result.memory) + time_split_rows(result.whole_run)


def _per(result: AdviseResult) -> str:
    return "per step" if result.ranks[result.judged].step_ms else "in total"


def _phases(result: AdviseResult) -> Grid:
    rank = result.ranks[result.judged]
    observed = [name for name, ms in rank.phases_ms.items() if ms]
    grid = Grid([f"ms {_per(result)}"], observed)
    for label, phases in (("host", rank.phases_ms), ("GPU", rank.gpu_phases_ms)):
        if phases:
            grid.add(label, *(number(phases.get(name, 0)) for name in observed))
    return grid


def _ranks(result: AdviseResult) -> Grid:
    grid = Grid(
        [f"rank, {_per(result)}"], ["step ms", "compute ms", "waiting ms", "loader", "GPU idle"]
    )
    for rank in result.ranks:
        cells = (
            f"{rank.rank} (straggler)" if rank.rank == result.straggler else rank.rank,
            number(rank.step_ms.mean if rank.step_ms else rank.traced_ms),
            number(rank.compute_ms),
            number(rank.waiting_ms),
            "unknown" if rank.loader_wait_percent is None else f"{rank.loader_wait_percent:.1f}%",
            f"{rank.gpu.idle_percent:.1f}%" if rank.gpu else "",
        )
        grid.add(*cells)
    return grid


def _top(title: str, entries: Sequence[Top]) -> Grid:
    grid = Grid([title], ["calls", "ms", "share"])
    for entry in entries[:5]:
        grid.add(entry.name, f"{entry.count:,.0f}", number(entry.ms), f"{entry.percent:.1f}%")
    return grid


def _shares(title: str, entries: Sequence[Share], max_rows: int, has_gpu: bool) -> Grid:
    grid = Grid([title], ["host ms", "backward", *(["GPU ms"] if has_gpu else []), "share"])
    for entry in entries[:max_rows]:
        name = _line(entry.where) if entry.where else text(entry.name)
        times = entry.host_ms, entry.backward_ms, *([entry.gpu_ms] if has_gpu else [])
        grid.add(name, *map(number, times), f"{entry.percent:.0f}%")
    return grid


def _line(where: Where, max_length: int = _MAX_CODE_CHARACTERS) -> Text:
    code = where.text if len(where.text) <= max_length else where.text[: max_length - 1] + "…"
    return text(f"{where}  ") + text(code, "cyan")


def _loading(result: AdviseResult, max_rows: int) -> Grid:
    grid = Grid(["making a batch"], ["share"])
    for entry in result.loading[:max_rows]:
        name = text(
            entry.name or ("" if entry.where else "collating, and torch's own work"), "bold"
        )
        line = text(", at " if entry.name else "") + _line(entry.where) if entry.where else text("")
        grid.add(name + line, f"{entry.percent:.0f}%")
    return grid


def line_tables(result: AdviseResult, max_rows: int) -> list[Grid]:
    parts = {"lines, per step": result.lines, "modules, per step": result.modules}
    tables = [
        _shares(title, entries, max_rows, bool(result.gpu)) for title, entries in parts.items()
    ]
    return [*tables, _loading(result, max_rows)]


def gain(finding: Recommendation) -> str:
    """Describe the largest speedup that fixing the finding could give, or its memory."""
    if finding.id == "out_of_memory":
        return "a run that finishes"
    if finding.memory_bytes:
        return f"about {size_of(finding.memory_bytes)} of memory"
    saving = f"{number(finding.saving_ms)} ms, {finding.saving_percent:.0f}%"
    bound, step_speedup = f"{finding.max_speedup:.2f}×", finding.max_step_speedup
    if finding.likely_speedup and step_speedup is None:
        return f"at most {bound} ({finding.saving_percent:.0f}% of the whole run)"
    if step_speedup and 100 * (1 - 1 / step_speedup) - finding.saving_percent > 1:
        return f"at most {bound} of the whole run ({number(finding.saving_ms)} ms a step)"
    return f"at most {bound} ({saving})"


def finding_rows(finding: Recommendation) -> list[tuple[str, object]]:
    likely = f"{finding.likely_speedup or finding.max_speedup:.2f}×"
    rows = {
        "Where": finding.where and _line(finding.where, len(finding.where.text)),
        "Evidence": finding.evidence,
        "Likely": f"about {likely}" if likely != f"{finding.max_speedup:.2f}×" else "",
        "Try": ", ".join(finding.optimizations),
        "Edit": finding.edit,
    }
    return [(label, value) for label, value in rows.items() if value]


def closing_lines(result: AdviseResult) -> list[str]:
    """List the findings that are too small to rank, and those that matter only on a GPU."""
    kinds = {
        "Under 2% gain here": result.minor_findings,
        "On a GPU, also check": result.gpu_findings,
    }
    return [
        f"{label}: {'; '.join(f.title + (f' ({f.where})' if f.where else '') for f in findings)}."
        for label, findings in kinds.items()
        if findings
    ]


def figure_tables(result: AdviseResult) -> list[Grid]:
    if not result.ranks:
        return []
    rank = result.ranks[result.judged]
    tops = {"top kernels": rank.top_kernels, "top operators": rank.top_operators}
    tables = [_ranks(result), _phases(result)] if len(result.ranks) > 1 else [_phases(result)]
    return [
        *tables,
        *(_top(f"{title}, {_per(result)}", entries) for title, entries in tops.items() if entries),
    ]


def advice_lines(result: AdviseResult) -> Lines:
    yield labelled(figure_rows(result))
    yield from spaced(
        *figure_tables(result), *line_tables(result, max_rows=5), memory_lines(result.memory, 4)
    )
    for place, finding in enumerate(result.findings, 1):
        yield text(f"\n{place}. {finding.title}: ", "bold") + text(gain(finding), "green")
        yield Padding.indent(labelled(finding_rows(finding)), 3)
        if finding.command:
            yield unwrapped(text(f"   {finding.command}", "cyan"))
    if result.diagnosed and not result.findings:
        yield f"\n{NOTHING_FOUND}"
    if closing := closing_lines(result):
        yield text("\n" + "\n".join(closing))
