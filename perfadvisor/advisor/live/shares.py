"""Sums the costs up for the reader: by line, by module, and as a flame graph."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from perfadvisor.findings import Cost, Where
from perfadvisor.results.advice import Flame, Share

TOP = 12
#: In the flame graph, a narrower box could not be seen, and a deeper one would squeeze the rest.
_MIN_BOX_SHARE, _MAX_DEPTH = 0.005, 20
_Box = tuple[str, Any]  # its name and kind


def shares(
    costs: Sequence[Cost], by: Callable[[Cost], tuple[str, Where | None] | None]
) -> list[Share]:
    """Return the largest groups of costs. `by` gives a cost's name and line, or None to skip it."""
    total, groups = sum(cost.ms for cost in costs), collections.defaultdict(list)
    for cost in costs:
        if key := by(cost):
            groups[key].append(cost)
    rows = [
        Share(
            name=name,
            where=where if where and where.line else None,
            host_ms=sum(cost.host_ms for cost in group),
            backward_ms=sum(
                cost.host_ms for cost in group if cost.phase in ("backward", "autograd")
            ),
            gpu_ms=sum(cost.device_ms for cost in group),
            percent=100 * sum(cost.ms for cost in group) / (total or 1),
        )
        for (name, where), group in groups.items()
    ]
    return sorted((row for row in rows if row.percent >= 1), key=lambda s: -s.percent)[:TOP]


def _label(where: Where) -> str:
    file = where.file.rpartition("/")[2] if where.cell is None else f"cell {where.cell}"
    return f"{file}:{where.line} {where.text}"


def _path(cost: Cost) -> list[_Box]:
    path = [(_label(frame), "library" if frame.is_library else "own") for frame in cost.stack]
    path += [(cost.module, "module")] if cost.layer else []
    return path + ([(cost.operator, "operator")] if cost.operator else [])


def _boxes(
    paths: list[tuple[list[_Box], float]], depth: int, start: float, min_ms: float
) -> Iterator[Flame]:
    groups, total = collections.defaultdict(list), sum(ms for _, ms in paths)
    for path, ms in paths:
        if path:
            groups[path[0]].append((path[1:], ms))
    widths = {box: sum(ms for _, ms in group) for box, group in groups.items()}
    for (name, kind), ms in sorted(widths.items(), key=lambda item: -item[1]):
        if ms < min_ms or depth >= _MAX_DEPTH:
            return
        below = groups[name, kind]
        # A library's wrapper only passes its time on to what it calls, so it gets no box.
        is_wrapper = kind == "library" and ms > 0.9 * total and any(len(p) > 2 for p, _ in below)
        if not is_wrapper:
            yield Flame(name=name, kind=kind, depth=depth, start_ms=start, ms=ms)
        yield from _boxes(below, depth + (not is_wrapper), start, min_ms)
        start += ms


def flame(costs: Sequence[Cost]) -> list[Flame]:
    paths = [(_path(cost), cost.ms) for cost in costs]
    return list(_boxes(paths, 0, 0.0, _MIN_BOX_SHARE * sum(cost.ms for cost in costs)))
