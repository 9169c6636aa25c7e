"""Formats the result of `optimize` for the terminal and as a page. Both lead with its answer."""

from perfadvisor.report import ladder_table
from perfadvisor.report.blocks import Code, Prose, Section, section
from perfadvisor.report.terminal import Grid, Lines, labelled, number, spaced, text, unwrapped
from perfadvisor.results.optimize import OptimizeResult
from perfadvisor.results.search import SearchResult

_MAX_DROPPED_ROWS = 5
_CHECKED = {"same": "Same training.", "unclear": "The numerics check was inconclusive."}


def _duration(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 60:.0f} min" if seconds >= 600 else f"{seconds:.0f} s"


def leads_with_the_answer(result: object) -> bool:
    """Whether the result is shown in this module's layout, instead of as a ladder's table."""
    if isinstance(result, SearchResult):
        return result.has_an_answer
    return isinstance(result, OptimizeResult)


def answer(result: OptimizeResult) -> str:
    """Return the headline: the time before and after, the numerics, and the peak memory."""
    run, step = result.run_seconds, result.step_ms
    peak, gain = result.peak_memory_bytes, result.speedup
    if not (result.recommended and gain):
        length = f" Your run: about {_duration(run.before)}." if run.before else ""
        if not result.complete:
            return f"Stopped before any change was proven.{length}"
        return f"No change was shown to shorten your run.{length}"
    ratio = f"({gain.value:.2f}×, {gain.low:.2f}–{gain.high:.2f})"
    if result.another_training:
        return f"More samples per second {ratio}, but the batches change, so it trains differently."
    if run.before and run.after:
        parts = [f"Your run: about {_duration(run.before)} → {_duration(run.after)} {ratio}."]
    else:
        parts = [f"Each step: {number(step.before)} → {number(step.after)} ms {ratio}."]
    parts.append(_CHECKED.get(result.numerics or "", ""))
    if peak.before and peak.after:
        parts.append(f"Peak memory {peak.before / 2**30:.1f} → {peak.after / 2**30:.1f} GiB.")
    return " ".join(filter(None, parts))


def _changes(result: OptimizeResult) -> Grid:
    rows = []
    for change in result.changes:
        edits = [e for e in result.edits if e.optimization == change.name and not e.withheld]
        places = []
        for edit in edits:
            if edit.in_patch and result.patch:
                places.append(edit.where)
            elif edit.in_command:
                places.append(edit.code)
        where = ", ".join(dict.fromkeys(filter(None, places)))
        share = "" if change.share is None else f"; about {change.share:.0%} of the gain"
        rows.append((change.name, change.summary + (f" ({where})" if where else "") + share))
    return labelled(rows)


def _notes(result: OptimizeResult) -> Grid:
    rows = []
    if result.recommended and result.went_through:
        rows.append(("Tested through", ", ".join(result.went_through)))
    elif result.recommended and result.settings.get("command"):
        rows.append(
            ("Tested through", "the first steps only; the test reached no validation or save")
        )
    # If there is a gain, list only the optimizations that failed. Their reasons contain ": ".
    dropped = {n: why for n, why in result.dropped.items() if not result.recommended or ": " in why}
    by_reason: dict[str, list[str]] = {}
    for name, why in dropped.items():
        by_reason.setdefault(why, []).append(name)
    rows += [(", ".join(names), why) for why, names in list(by_reason.items())[:_MAX_DROPPED_ROWS]]
    if not result.recommended and result.complete:
        if not result.dropped:
            rows.append(("Why", "no optimization that applies here is likely to save 1% of a step"))
        if result.flop_share is not None:
            limit = f"a step reaches {result.flop_share:.0%} of this device's matmul rate"
            rows.append(("Hardware limit", limit))
    return labelled(rows)


def optimize_lines(result: OptimizeResult) -> Lines:
    yield text(answer(result), "bold green" if result.recommended else "bold")
    yield from spaced(_changes(result), _notes(result))
    for title, commands in ladder_table.next_steps(result):
        yield text(f"\n{title}", "bold")
        yield from (unwrapped(text(f"  {command}", "cyan")) for command in commands)
    if result.decisions:
        yield text("\nFor you to decide:", "bold")
        yield from (text(f"  {n}. {decision}") for n, decision in enumerate(result.decisions, 1))


def search_lines(result: SearchResult) -> Lines:
    if not result.has_an_answer:
        yield from ladder_table.ladder_lines(result)
        return
    yield from optimize_lines(result)
    if result.command:
        yield text("\nOr run it with the saved config:", "bold")
        yield unwrapped(text(f"  {result.command}", "cyan"))
    if batches := ladder_table.batch_table(result):
        yield from spaced(batches)
        yield text(ladder_table.ONLY_ADVICE, "dim")


def optimize_page(result: OptimizeResult) -> tuple[str, list[Section]]:
    steps = ladder_table.next_steps(result)
    blocks = [block for title, lines in steps for block in (Prose(title), Code("\n".join(lines)))]
    batches = ladder_table.batch_table(result) if isinstance(result, SearchResult) else None
    advice = Prose(ladder_table.ONLY_ADVICE)
    return answer(result), [
        *section("The changes", _changes(result), _notes(result)),
        *section("What to do", *blocks),
        *section("For you to decide", *map(Prose, result.decisions)),
        *(section("Other batch sizes", batches, advice) if batches else ()),
    ]
