"""Builds the report page for any kind of result."""

from perfadvisor.report import advice_table, charts, tables, train_tables
from perfadvisor.report.blocks import Block, Code, Page, Prose, Section, section
from perfadvisor.report.ladder_page import ladder_page
from perfadvisor.report.memory_table import memory_chart, memory_lines
from perfadvisor.report.optimize_page import leads_with_the_answer, optimize_page
from perfadvisor.report.terminal import header_rows, labelled, number, ratio
from perfadvisor.report.verify_table import verify_page
from perfadvisor.results.advice import AdviseResult
from perfadvisor.results.base import Result
from perfadvisor.results.doctor import DoctorResult
from perfadvisor.results.optimize import OptimizeResult
from perfadvisor.results.timing import CompareResult, LadderResult, RunResult
from perfadvisor.results.training import ResumeResult, ScaleResult, TrainResult
from perfadvisor.results.verify import VerifyResult


def _advice(result: AdviseResult) -> tuple[str, list[Section]]:
    one_step = result.ranks[result.judged].one_step if result.ranks else []
    answer = advice_table.NOTHING_FOUND if result.diagnosed else "This trace cannot be diagnosed."
    if result.findings:
        first = result.findings[0]
        at = f", at {first.where}" if first.where else ""
        answer = f"{first.title}{at}: fixing it could gain {advice_table.gain(first)}."
    sections = []
    for place, finding in enumerate(result.findings, 1):
        rows = labelled([("Gain", advice_table.gain(finding)), *advice_table.finding_rows(finding)])
        command = Code(finding.command) if finding.command else None
        sections += section(f"{place}. {finding.title}", rows, command)
    sections += section("", *map(Prose, advice_table.closing_lines(result)))
    timeline_note = Prose(
        "The traced step of median length. A thin bar marks a span that is mostly idle."
    )
    flame_note = Prose(
        "Each box is called by the one above it. Backward work is shown under the line that ran "
        "its forward pass."
    )
    flame: list[Block] = [charts.flame(result.flame), flame_note] if result.flame else []
    timeline = [charts.timeline(one_step), timeline_note] if one_step else []
    by_rank = [(f"rank {rank.rank}", rank.phases_ms) for rank in result.ranks]
    return answer, [
        *sections,
        *section("Figures", labelled(advice_table.figure_rows(result))),
        *section("Time by line", *advice_table.line_tables(result, max_rows=12)),
        *section("Memory", memory_chart(result.memory), memory_lines(result.memory, 12)),
        *section("Flame graph", *flame),
        *section("One step", *timeline),
        *section(
            "Time per phase",
            charts.phases(by_rank) if by_rank else None,
            *advice_table.figure_tables(result),
        ),
    ]


def _training(result: TrainResult) -> tuple[str, list[Section]]:
    def line(key: str, factor: float = 1) -> charts.Line:
        values = ((row.epoch, getattr(row, key)) for row in result.epochs)
        return [(epoch, factor * value) for epoch, value in values if value is not None]

    accuracy = {"training": line("train_top1", 100), "validation": line("valid_top1", 100)}
    if result.target_accuracy and result.epochs:
        accuracy["target"] = [(e, 100 * result.target_accuracy) for e in (1, len(result.epochs))]
    losses = {"training": line("train_loss"), "validation": line("valid_loss")}
    top1 = "Not validated" if result.valid_top1 is None else f"{result.valid_top1:.1%} top-1"
    return f"{top1} after {result.steps:,} steps, in {number(result.seconds)} s.", [
        *section("", labelled(train_tables.training_rows(result))),
        *section(
            "Learning curves",
            charts.curves(accuracy, "epoch", "top-1, %", from_zero=True),
            charts.curves(losses, "epoch", "loss", from_zero=False),
            charts.curves({"learning rate": line("lr")}, "epoch", "learning rate", from_zero=True),
        ),
        *section("Every epoch", train_tables.epoch_table(result), is_folded=True),
    ]


def _scaling(result: ScaleResult) -> tuple[str, list[Section]]:
    measured = [row for row in result.rows if row.speedup and row.efficiency]
    lines: dict[str, charts.Line] = {
        kind: [(r.ranks, r.speedup.value) for r in measured if r.kind == kind and r.speedup]
        for kind in train_tables.SCALINGS
    }
    counts = sorted({row.ranks for row in measured})
    lines["ideal"] = [(count, count / counts[0]) for count in counts]
    widest = [row for row in measured if row.ranks == counts[-1]]
    shares = ", ".join(f"{r.efficiency.value:.0%} {r.kind}" for r in widest if r.efficiency)
    answer = f"Efficiency at {counts[-1]} ranks: {shares}." if counts else "Nothing was measured."
    if not all(row.is_scaling_result for row in widest):
        answer = f"This is {widest[0].note}. {answer}"
    chart = charts.curves(lines, "ranks", "throughput relative to the fewest ranks", from_zero=True)
    sections = section("Scaling", chart)
    for kind, title in train_tables.SCALINGS.items():
        sections += section(title, train_tables.scaling_table(result, kind))
    return answer, sections + section("", *map(Prose, train_tables.scaling_notes(result)))


def _body(result: Result) -> tuple[str, list[Section]]:
    match result:
        case AdviseResult():
            return _advice(result)
        case TrainResult():
            return _training(result)
        case ScaleResult():
            return _scaling(result)
        case OptimizeResult():
            return optimize_page(result)
        case VerifyResult():
            return verify_page(result)
        case RunResult():
            answer = f"{number(result.step_ms)} ms a step. A single run cannot show a speedup."
            return answer, section("", labelled(tables.run_rows(result)))
        case CompareResult():
            chart = charts.speedups(
                [(r.name, r.speedup, r.verdict) for r in result.rungs if r.speedup]
            )
            sections = section("", chart, *tables.comparison_tables(result))
            return f"The candidate: {result.verdict}, {ratio(result.speedup)}.", sections
        case ResumeResult():
            answer = "The resumed run " + ("is identical." if result.identical else "differs.")
            return answer, section("", labelled(train_tables.resume_rows(result)))
        case DoctorResult():
            machine = tables.machine_table(result.machine)
            return tables.diagnosis(result), section("", machine, *tables.check_tables(result))
    raise TypeError(type(result))


def build_page(result: Result) -> Page:
    if isinstance(result, LadderResult) and not leads_with_the_answer(result):
        page = ladder_page(result)
    else:
        page = Page(f"perfadvisor {getattr(result, 'kind', '')}", *_body(result))
    environment = result.environment
    versions = {"Python": environment.python, "CUDA": environment.cuda, "cuDNN": environment.cudnn}
    versions["perfadvisor"] = environment.perfadvisor
    software = [environment.system, *(f"{name} {v}" for name, v in versions.items() if v)]
    rows = [
        *header_rows(result),
        ("Software", ", ".join(filter(None, software))),
        ("Measured", result.created),
    ]
    repeat = (Prose("To repeat it:"), Code(result.invocation)) if result.invocation else ()
    page.sections += section("Environment", labelled([row for row in rows if row[1]]), *repeat)
    page.warnings = result.warnings
    return page
