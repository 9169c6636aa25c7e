"""Prints the figures in a results folder of `gpu.sh`, each against its target."""

import contextlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

FOLDER = Path(sys.argv[1])


def read(name: str) -> Any:
    return json.loads((FOLDER / f"{name}.json").read_bytes())


def exit_and_seconds(name: str) -> list[int]:
    return list(map(int, (FOLDER / f"{name}.exit").read_text().split()))


def optimized_ms(stage: str) -> float:
    step = read(f"{stage}/optimize")["step_ms"]
    return float(step["after"] or step["before"])


def false_verdicts() -> int:
    files = sorted((FOLDER / "calibration").glob("*.json"))
    wrong = {"nothing": ("faster", "slower"), "planted": ("faster",)}
    verdicts = [
        (file.name.split(".")[1], json.loads(file.read_bytes())["verdict"]) for file in files
    ]
    if not verdicts:
        raise FileNotFoundError
    return sum(verdict in wrong[truth] for truth, verdict in verdicts)


def expert_share(stage: str) -> float:
    return float(read(f"{stage}/expert")["step_ms"] / optimized_ms(stage))


#: For each target: its name, its figure, and whether a figure meets it.
TARGETS: list[tuple[str, Callable[[], Any], Callable[[Any], bool]]] = [
    ("the GPU tests: exit code 0", lambda: exit_and_seconds("tests/tests")[0], lambda x: x == 0),
    (
        "the default ladder: exit code 0, in 120 s",
        lambda: exit_and_seconds("uses/ladder"),
        lambda figure: figure[0] == 0 and figure[1] <= 120,
    ),
    ("no false verdict", false_verdicts, lambda count: count == 0),
    (
        "ResNet-50: 2× the classic rungs",
        lambda: read("resnet/classic")["step_ms"] / optimized_ms("resnet"),
        lambda ratio: ratio >= 2,
    ),
    ("ResNet-50: 0.9 of the expert", lambda: expert_share("resnet"), lambda share: share >= 0.9),
    (
        "minGPT: over 3.48×",
        lambda: read("mingpt/optimize")["step_ms"]["before"] / optimized_ms("mingpt"),
        lambda ratio: ratio > 3.48,
    ),
    ("minGPT: 0.9 of the expert", lambda: expert_share("mingpt"), lambda share: share >= 0.9),
    ("amp on BERT: same", lambda: read("bert/amp")["rungs"][1]["numerics"], lambda x: x == "same"),
    ("80% full: exit code 0", lambda: exit_and_seconds("memory/full")[0], lambda x: x == 0),
    ("too large: a setup fits", lambda: read("memory/too-large")["recommended"], bool),
]

is_rehearsal = any("this is a rehearsal" in log.read_text() for log in FOLDER.glob("*.log"))
if is_rehearsal:
    print(
        "These results include a rehearsal without a GPU, so they say nothing about the targets.\n"
    )
print("| target | figure | met |\n|---|---|---|")
for name, figure_of, is_met in TARGETS:
    cells = "not measured", ""
    with contextlib.suppress(FileNotFoundError):  # that stage has not run, or has failed
        figure = figure_of()
        cells = (
            f"{figure:.2f}" if isinstance(figure, float) else str(figure),
            "" if is_rehearsal else "yes" if is_met(figure) else "no",
        )
    print(f"| {name} | {cells[0]} | {cells[1]} |")
