"""Maps the nodes of the line tracer's call tree to the lines and modules that are charged."""

import collections
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from perfadvisor.findings import Where
from perfadvisor.measure.between_steps import Locate
from perfadvisor.worker.profiling.messages import FETCHING, Node

#: An outer line that encloses more than this share of the time is left out of the stacks.
_COMMON_SHARE = 0.95
_TORCH_LOADER = Where("torch's loader", 0)


@dataclass(frozen=True)
class _Path:
    frames: tuple[Where, ...] = ()
    #: The indices of the frames that are in the user's code.
    user_depths: tuple[int, ...] = ()
    module: str = ""
    module_class: str = ""
    #: For each enclosing module, outermost first, the number of frames above it.
    module_starts: tuple[int, ...] = (0,)
    is_checkpointed: bool = False
    #: The number of frames above the loader, or None outside a loader.
    fetching_from: int | None = None


class Stacks:
    def __init__(self, nodes: Sequence[Node], locate: Locate) -> None:
        self._paths = [_Path()]
        self._common_depth = 0
        for node in nodes[1:]:  # each comes after its parent
            fields = vars(self._paths[node.parent]).copy()
            depth = len(fields["frames"])
            if node.frame:
                fields["frames"] += (locate(node.frame),)
                if node.frame.is_own:
                    fields["user_depths"] += (depth,)
            elif node.module:
                fields |= {"module": node.module, "module_class": node.module_class}
                fields["module_starts"] += (depth,)
            elif node.module_class == FETCHING:
                fields["fetching_from"] = depth
            else:
                fields["is_checkpointed"] = True
            self._paths.append(_Path(**fields))

    def leave_out_common(self, times: Iterable[tuple[int, float]]) -> None:
        """Hide outer lines such as `main()` and `trainer.train()`, which enclose everything."""
        stacks = [(self._paths[node].frames, time) for node, time in times]
        total = sum(time for _, time in stacks)
        while True:
            calling: dict[Where, float] = collections.defaultdict(float)
            for frames, time in stacks:
                if len(frames) > self._common_depth + 1:
                    calling[frames[self._common_depth]] += time
            if max(calling.values(), default=0) <= _COMMON_SHARE * total:
                return
            self._common_depth += 1

    def is_checkpointed(self, node: int) -> bool:
        return self._paths[node].is_checkpointed

    def fields(self, node: int) -> dict[str, Any]:
        """Return the fields of a `Cost` that say where in the code it arose."""
        path = self._paths[node]
        frames = path.frames or (_TORCH_LOADER,)
        common_depth = min(self._common_depth, len(frames) - 1)
        start = max(common_depth, *(depth for depth in path.module_starts if depth < len(frames)))
        user_depths = [depth for depth in path.user_depths if depth >= common_depth]
        # In a library's module, prefer the `forward` frame to those of its decorators.
        forwards = [frame for frame in frames[start:] if frame.function == "forward"]
        inside = frames[start] if path.module else frames[-1]
        line = (
            frames[user_depths[-1]]
            if user_depths and user_depths[-1] >= start
            else next(iter(forwards), inside)
        )
        is_layer = path.module and path.module_starts[-1] >= len(path.frames)
        return {
            "stack": frames[common_depth:],
            "line": line,
            "where": frames[user_depths[-1]] if user_depths else line,
            "module": path.module,
            "layer": path.module_class if is_layer else "",
            "is_checkpointed": path.is_checkpointed,
        }

    def loading_step(self, node: int) -> str:
        """Name the transform or, outside one, the call that entered the innermost library."""
        path = self._paths[node]
        if path.module:
            return path.module_class
        above = len(path.frames) if path.fetching_from is None else path.fetching_from
        if len(path.frames) <= above or len(path.frames) - 1 in path.user_depths:
            return ""
        packages = [re.sub(r".*-packages/|/.*|\.py$", "", frame.file) for frame in path.frames]
        first = len(packages) - 1
        while (
            first > above
            and packages[first - 1] == packages[-1]
            and first - 1 not in path.user_depths
        ):
            first -= 1
        return f"{packages[-1]}: {path.frames[first].function}"
