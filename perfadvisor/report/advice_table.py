"""The result of `advise` in the terminal."""

from collections.abc import Sequence

from rich.padding import Padding
from rich.text import Text

from perfadvisor.findings import Where
from perfadvisor.report.terminal import Grid, Lines, labelled, number, spaced, text, unwrapped
from perfadvisor.report.time_split_rows import time_split_rows
from perfadvisor.results.advice import AdviseResult, Memory, Recommendation, Share, Top

_LONGEST_IN_A_TABLE = 56
NOTHING_FOUND = "No finding: nothing stands out in this trace. A search may still gain."


def _size(count: int) -> str:
    power = max(1, min(3, (count.bit_length() - 1) // 10))
    return f"{number(count / 1024**power)} {'KMG'[power - 1]}iB"


def _memory(memory: Memory) -> str:
    parts = sorted(((size, name) for name, size in memory if size), reverse=True)
    total = sum(size for size, _ in parts)
    shares = ", ".join(f"{name} {_size(size)} ({size / total:.0%})" for size, name in parts)
    return f"{_size(total)} at the peak: {shares}"


def figure_rows(result: AdviseResult) -> list[tuple[str, str]]:
    own, gpu = result.ranks[result.judged], result.gpu
    rows = [*result.header.items()] or [
        ("Trace", ", ".join(map(str, result.settings.get("traces", ()))))
    ]
    if result.environment.gpus:
        rows.append(("Device", ", ".join(dict.fromkeys(result.environment.gpus))))
    if step := own.step_ms:
        spread = f"± {number(step.deviation)}, from {number(step.low)} to {number(step.high)}"
        counted = f"{step.count} of {own.steps} steps"
        if result.profiled_step_ms:
            counted = f"{step.count:,} steps with no profiler, to which all figures are scaled"
            counted += f"; {number(result.profiled_step_ms)} ms with it"
        label = "Time" if "Step" in result.header else "Step"
        rows.append((label, f"{number(step.mean)} ms {spread}; {counted}"))
    else:
        rows.append(("Length", f"{number(own.traced_ms)} ms"))
    if gpu:
        shares = f"idle {gpu.idle_percent:.1f}%, compute {gpu.compute_percent:.1f}%"
        shares += f", copies {gpu.copy_percent:.1f}%"
        if gpu.overlap_percent is not None:
            shares += f", communication {gpu.communication_percent:.1f}%"
            shares += f" ({gpu.overlap_percent:.1f}% of it beside compute)"
        shares += ", under the profiler" if result.profiled_step_ms else ""
        totals = f"{gpu.kernels:,} in {gpu.kernel_ms:,.2f} ms, over all of the trace"
        if gpu.exposed_communication_ms:
            totals += f"; {gpu.exposed_communication_ms:,.2f} ms of exposed communication"
        rows += [("GPU", shares), ("Kernels", totals)]
    wait = "unknown: no loading was observed"
    if own.phases_ms.get("data") and own.loader_wait_percent is not None:
        wait = f"{own.loader_wait_percent:.1f}% of the time, nothing hides its wait"
    rows.append(("Loading" if "Loader" in result.header else "Loader", wait))
    if result.straggler is not None:
        node = result.ranks[result.judged].node
        where = f", on {node}" if node else ""
        rows.append(("Straggler", f"rank {result.straggler}{where}; the others wait for it"))
    if collectives := result.ranks[result.judged].collectives:
        parts = (f"{c.name} {number(c.ms)} ms, {number(c.exposed_ms)} exposed" for c in collectives)
        rows.append(("Collectives", "; ".join(parts)))
    if result.memory and result.memory.weights:
        rows.append(("Memory", _memory(result.memory)))
    return rows + time_split_rows(result.whole_run)


def _per(result: AdviseResult) -> str:
    return "per step" if result.ranks[result.judged].step_ms else "in all"


def _phases(result: AdviseResult) -> Grid:
    own = result.ranks[result.judged]
    observed = [name for name, ms in own.phases_ms.items() if ms]
    made = Grid([f"ms {_per(result)}"], observed)
    for label, phases in (("host", own.phases_ms), ("GPU", own.gpu_phases_ms)):
        if phases:
            made.add(label, *(number(phases.get(name, 0)) for name in observed))
    return made


def _ranks(result: AdviseResult) -> Grid:
    made = Grid(
        [f"rank, {_per(result)}"], ["step ms", "compute ms", "waiting ms", "loader", "GPU idle"]
    )
    for each in result.ranks:
        cells = (
            f"{each.rank} (straggler)" if each.rank == result.straggler else each.rank,
            number(each.step_ms.mean if each.step_ms else each.traced_ms),
            number(each.compute_ms),
            number(each.waiting_ms),
            "unknown" if each.loader_wait_percent is None else f"{each.loader_wait_percent:.1f}%",
            f"{each.gpu.idle_percent:.1f}%" if each.gpu else "",
        )
        made.add(*cells)
    return made


def _top(title: str, entries: Sequence[Top]) -> Grid:
    made = Grid([title], ["calls", "ms", "share"])
    for each in entries[:5]:
        made.add(each.name, f"{each.count:,.0f}", number(each.ms), f"{each.percent:.1f}%")
    return made


def _shares(title: str, entries: Sequence[Share], most: int, has_gpu: bool) -> Grid:
    made = Grid([title], ["host ms", "backward", *["GPU ms"] * has_gpu, "share"])
    for each in entries[:most]:
        name = _line(each.where) if each.where else text(each.name)
        times = each.host_ms, each.backward_ms, *[each.gpu_ms] * has_gpu
        made.add(name, *map(number, times), f"{each.percent:.0f}%")
    return made


def _line(where: Where, longest: int = _LONGEST_IN_A_TABLE) -> Text:
    code = where.text if len(where.text) <= longest else where.text[: longest - 1] + "…"
    return text(f"{where}  ") + text(code, "cyan")


def _loading(result: AdviseResult, most: int) -> Grid:
    made = Grid(["making a batch"], ["share"])
    for each in result.loading[:most]:
        name = text(each.name or ("" if each.where else "collating, and torch's own work"), "bold")
        line = text(", at " * bool(each.name)) + _line(each.where) if each.where else text("")
        made.add(name + line, f"{each.percent:.0f}%")
    return made


def line_tables(result: AdviseResult, most: int) -> list[Grid]:
    parts = {"lines, per step": result.lines, "modules, per step": result.modules}
    tables = [_shares(title, each, most, bool(result.gpu)) for title, each in parts.items()]
    return [*tables, _loading(result, most)]


def gain(finding: Recommendation) -> str:
    saving = f"{number(finding.saving_ms)} ms, {finding.saving_percent:.0f}%"
    most, of_step = f"{finding.max_speedup:.2f}×", finding.max_step_speedup
    if finding.likely_speedup and of_step is None:
        return f"at most {most} ({finding.saving_percent:.0f}% of the whole run)"
    if of_step and 100 * (1 - 1 / of_step) - finding.saving_percent > 1:
        return f"at most {most} of the whole run ({number(finding.saving_ms)} ms a step)"
    return f"at most {most} ({saving})"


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
    kinds = {"Worth under 2% here": result.minor_findings, "On a GPU, also": result.gpu_findings}
    return [
        f"{label}: {'; '.join(f.title + (f' ({f.where})' if f.where else '') for f in findings)}."
        for label, findings in kinds.items()
        if findings
    ]


def figure_tables(result: AdviseResult) -> list[Grid]:
    own = result.ranks[result.judged]
    tops = {"top kernels": own.top_kernels, "top operators": own.top_operators}
    tables = [_ranks(result), _phases(result)] if len(result.ranks) > 1 else [_phases(result)]
    return [*tables, *(_top(f"{t}, {_per(result)}", each) for t, each in tops.items() if each)]


def advice_lines(result: AdviseResult) -> Lines:
    yield labelled(figure_rows(result))
    yield from spaced(*figure_tables(result), *line_tables(result, most=5))
    for place, finding in enumerate(result.findings, 1):
        yield text(f"\n{place}. {finding.title}: ", "bold") + text(gain(finding), "green")
        yield Padding.indent(labelled(finding_rows(finding)), 3)
        if finding.command:
            yield unwrapped(text(f"   {finding.command}", "cyan"))
    if result.diagnosed and not result.findings:
        yield f"\n{NOTHING_FOUND}"
    if closing := closing_lines(result):
        yield text("\n" + "\n".join(closing))
