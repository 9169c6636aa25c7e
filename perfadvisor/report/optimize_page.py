"""Formats the result of `optimize` for the terminal and as a page. Both lead with its answer."""

import shlex

from perfadvisor.errors import size_of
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
    if seconds >= 600:
        return f"{seconds / 60:.0f} min"
    return f"{seconds:.0f} s" if seconds >= 9.95 else f"{seconds:.1f} s"


def leads_with_the_answer(result: object) -> bool:
    """Whether the result is shown in this module's layout, instead of as a ladder's table."""
    if isinstance(result, SearchResult):
        return result.has_an_answer
    return isinstance(result, OptimizeResult)


def _answer_on_memory(result: OptimizeResult, limit: str) -> str:
    run, peak, gain = result.run_seconds, result.peak_memory_bytes, result.speedup
    if not (result.recommended and peak.after):
        if not result.complete:
            return f"Stopped before any setup was shown to fit in {limit}."
        least = result.least_memory_bytes
        would = f"The least that would do is {size_of(least)}." if least else "No setup ran."
        return f"Nothing that trains the same fits in {limit}. {would}"
    after = size_of(peak.after)
    if peak.before:
        parts = [f"It fits in {limit}: peak memory {size_of(peak.before)} → {after}."]
    else:
        parts = [f"It fits in {limit}: peak memory {after}. The original runs out of memory."]
    parts.append(_CHECKED.get(result.numerics or "", ""))
    if gain:
        ratio = f"({gain.value:.2f}×, {gain.low:.2f}–{gain.high:.2f})"
        if run.before and run.after:
            parts.append(
                f"Your run: about {_duration(run.before)} → {_duration(run.after)} {ratio}."
            )
        else:
            steps = result.step_ms
            parts.append(f"Each step: {number(steps.before)} → {number(steps.after)} ms {ratio}.")
    return " ".join(filter(None, parts))


def _offers(result: OptimizeResult) -> list[tuple[str, str]]:
    """Return a description and a command for each change that makes another training."""
    offers = []
    for offer in result.offers:
        gain = f"a peak of {size_of(offer.peak_memory_bytes or 0)}"
        if speedup := offer.speedup:
            gain = f"{speedup.value:.2f}× the throughput ({speedup.low:.2f}–{speedup.high:.2f})"
        title = f"Or, as another training, {gain} with {offer.summary}. {offer.changes}"
        offers.append((title, shlex.join(offer.command)))
    return offers


def answer(result: OptimizeResult) -> str:
    """Return the headline: the time before and after, the numerics, and the peak memory."""
    run, step = result.run_seconds, result.step_ms
    peak, gain = result.peak_memory_bytes, result.speedup
    if result.memory_limit_bytes:
        return _answer_on_memory(result, size_of(result.memory_limit_bytes))
    if not (result.recommended and gain):
        length = f" Your run: about {_duration(run.before)}." if run.before else ""
        length += f" Peak memory {peak.before / 2**30:.1f} GiB." if peak.before else ""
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
    if not (result.recommended or result.memory_limit_bytes) and result.complete:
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
    for title, command in _offers(result):
        yield text(f"\n{title}")
        yield unwrapped(text(f"  {command}", "cyan"))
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
    blocks += [block for title, line in _offers(result) for block in (Prose(title), Code(line))]
    batches = ladder_table.batch_table(result) if isinstance(result, SearchResult) else None
    advice = Prose(ladder_table.ONLY_ADVICE)
    return answer(result), [
        *section("The changes", _changes(result), _notes(result)),
        *section("What to do", *blocks),
        *section("For you to decide", *map(Prose, result.decisions)),
        *(section("Other batch sizes", batches, advice) if batches else ()),
    ]
