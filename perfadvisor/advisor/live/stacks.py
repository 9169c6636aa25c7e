"""From the line tracer's tree of calls to the lines and modules that time is charged to."""

import collections
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from perfadvisor.findings import Where
from perfadvisor.measure.between_steps import Locate
from perfadvisor.worker.profiling.messages import FETCHING, Node

_AROUND_SHARE = 0.95
_TORCHS_OWN = Where("torch's loader", 0)


@dataclass(frozen=True)
class _Path:
    frames: tuple[Where, ...] = ()
    #: Which of them are the user's.
    own: tuple[int, ...] = ()
    module: str = ""
    module_class: str = ""
    #: How many of the frames are above that module, and above the module before it with any.
    module_starts: tuple[int, ...] = (0,)
    is_checkpointed: bool = False
    #: How many of the frames are above the loader, inside one.
    fetching_from: int | None = None


class Stacks:
    def __init__(self, nodes: Sequence[Node], locate: Locate) -> None:
        self._paths = [_Path()]
        self._around = 0
        for node in nodes[1:]:  # each comes after its parent
            above = vars(self._paths[node.parent]).copy()
            depth = len(above["frames"])
            if node.frame:
                above["frames"] += (locate(node.frame),)
                if node.frame.is_own:
                    above["own"] += (depth,)
            elif node.module:
                above |= {"module": node.module, "module_class": node.module_class}
                above["module_starts"] += (depth,)
            elif node.module_class == FETCHING:
                above["fetching_from"] = depth
            else:
                above["is_checkpointed"] = True
            self._paths.append(_Path(**above))

    def leave_out_common(self, times: Iterable[tuple[int, float]]) -> None:
        """Lines such as `main()` and `trainer.train()` are around everything, and say nothing."""
        stacks = [(self._paths[node].frames, time) for node, time in times]
        total = sum(time for _, time in stacks)
        while True:
            calling: dict[Where, float] = collections.defaultdict(float)
            for frames, time in stacks:
                if len(frames) > self._around + 1:
                    calling[frames[self._around]] += time
            if max(calling.values(), default=0) <= _AROUND_SHARE * total:
                return
            self._around += 1

    def is_checkpointed(self, node: int) -> bool:
        return self._paths[node].is_checkpointed

    def fields(self, node: int) -> dict[str, Any]:
        """Those of a `Cost` that say where it is."""
        path = self._paths[node]
        frames = path.frames or (_TORCHS_OWN,)
        around = min(self._around, len(frames) - 1)
        start = max(around, *(each for each in path.module_starts if each < len(frames)))
        own = [depth for depth in path.own if depth >= around]
        # In a library's module, past its decorators.
        forwards = [frame for frame in frames[start:] if frame.function == "forward"]
        inside = frames[start] if path.module else frames[-1]
        line = frames[own[-1]] if own and own[-1] >= start else next(iter(forwards), inside)
        is_layer = path.module and path.module_starts[-1] >= len(path.frames)
        return {
            "stack": frames[around:],
            "line": line,
            "where": frames[own[-1]] if own else line,
            "module": path.module,
            "layer": path.module_class if is_layer else "",
            "is_checkpointed": path.is_checkpointed,
        }

    def loading_step(self, node: int) -> str:
        """The transform or, outside any, the call by which the innermost library was entered."""
        path = self._paths[node]
        if path.module:
            return path.module_class
        above = len(path.frames) if path.fetching_from is None else path.fetching_from
        if len(path.frames) <= above or len(path.frames) - 1 in path.own:
            return ""
        packages = [re.sub(r".*-packages/|/.*|\.py$", "", frame.file) for frame in path.frames]
        first = len(packages) - 1
        while first > above and packages[first - 1] == packages[-1] and first - 1 not in path.own:
            first -= 1
        return f"{packages[-1]}: {path.frames[first].function}"
