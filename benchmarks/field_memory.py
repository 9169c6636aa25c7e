"""The scoreboard's rows on memory: three projects in half of their memory, and the same by hand.

    field_memory.py FOLDER [--only NAME,...] [--output FOLDER]

The limit is half way from a project's imports, weights and optimizer state to its peak. The three
versions take turns of a second, as with `field.py --sliced`, and `verify` then compares the losses.
FOLDER is that of `field.py`. Its trl/smol4 is SmolLM2-135M-Instruct cut to its first four layers.
"""

import argparse
import json
import re
import shlex
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from field_projects.by_hand.shared import has_bf16
from field_projects.projects import HERE, PROJECTS, Project
from field_projects.row import AFTER, BEFORE, BY_HAND, Measurement
from field_projects.workspace import Workspace

from perfadvisor.process.scratch import Scratch

MIB = 2**20
PEAK = ["python", str(HERE / "peak.py")]
LIMIT_SECONDS = 1800
#: `verify` needs at least 12 steps.
LONGER = {"trl": ["--max_steps", "12"]}


@dataclass(frozen=True)
class Case:
    project: Project
    #: Python code that imports what the project does.
    imports: str
    #: The weights and the optimizer's state, in fp32 numbers.
    numbers: int


def _case(name: str, command: str, by_hand: str, steps: int, imports: str, numbers: int) -> Case:
    words = {"command": shlex.split(command), "by_hand": shlex.split(by_hand)}
    return Case(replace(PROJECTS[name], total_steps=steps, **words), imports, numbers)  # type: ignore[arg-type]


_TRL = (
    "python sft.py --model_name_or_path smol4 --dataset_name data --use_peft --lora_r 16"
    " --learning_rate 2e-4 --max_steps 8 --use_cpu --report_to none --output_dir out"
    f" --bf16 {has_bf16()} --gradient_checkpointing False --per_device_train_batch_size"
)
_MINGPT = (
    "-m projects.chargpt.chargpt --trainer.batch_size=24 --trainer.num_workers=0"
    " --trainer.max_iters=24"
)
_TIMM = (
    "python train.py --data-dir cifar100-sample --num-classes 100 --device cpu -j 1 --opt adamw"
    " --lr 1e-3 --epochs 1 -vb 64 --model"
)
_VIT = f"{_TIMM} vit_tiny_patch16_224 --img-size 112 --model-kwargs img_size=112 --train-split val"
CASES = {
    "trl": _case(
        "trl",
        f"{_TRL} 32",
        f"{_TRL} 8 --gradient_accumulation_steps 4",
        8,
        "import datasets, peft; from trl import SFTTrainer",
        42_800_000,
    ),
    "mingpt": _case(
        "mingpt",
        f"python {_MINGPT}",
        f"python {HERE / 'by_hand' / 'character_gpt_in_parts.py'} {_MINGPT}",
        24,
        "import mingpt.trainer, torch._dynamo",
        3 * 2_700_000,
    ),
    "timm": _case(
        "timm",
        f"{_VIT} -b 128",
        f"{_VIT} -b 32 --grad-accum-steps 4 --channels-last --opt-kwargs fused=True"
        + (" --amp --amp-dtype bfloat16" if has_bf16() else ""),
        15,
        "import timm.data, timm.optim",
        3 * 5_500_000,
    ),
    # Here the batches themselves are a large part of the memory.
    "timm-small": _case(
        "timm",
        f"{_TIMM} test_vit -b 256",
        f"{_TIMM} test_vit -b 64 --grad-accum-steps 4",
        31,
        "import timm.data, timm.optim",
        3 * 400_000,
    ),
}


def peak_in(log: Path) -> int:
    found = re.search(r"peak bytes: (\d+)", log.read_text(errors="replace"))
    return int(found[1]) if found else 0


def peak_of(workspace: Workspace, command: list[str], log: Path) -> int:
    workspace.renew()
    if failure := workspace.run([*PEAK, *command], log).failure:
        sys.exit(f"{shlex.join(command)} {failure}: see {log}.")
    return peak_in(log)


def verdict_of(workspace: Workspace, measurement: Measurement, output: Path) -> str:
    """Run `verify` on what was handed over."""
    command, original = measurement.row.handed_over or [], measurement.row.project.command
    flags, longer = [], LONGER.get(measurement.row.project.name, [])
    command, original = command + longer, original + longer
    if command[0] == "perfadvisor":
        flags += ["--opt", command[command.index("--opt") + 1]]
        command = command[command.index("--") + 1 :]
    flags += ["--candidate", shlex.join(command)] if command != original else []
    if (patch := output / "changes.patch").exists() and patch.stat().st_size:
        flags += ["--patch", str(patch)]
    (result := output / "verify.json").unlink(missing_ok=True)
    workspace.renew()
    verify = ["perfadvisor", "verify", *flags, "--json", str(result), "--", *original]
    workspace.run(verify, output / "verify.log")
    return json.loads(result.read_bytes())["verdict"] if result.exists() else "failed"


def measure(name: str, folder: Path, kept: Path | None) -> list[str]:
    with Scratch() as scratch:
        case = CASES[name]
        project = case.project
        output = kept / name if kept else scratch.new_folder()
        output.mkdir(parents=True, exist_ok=True)
        workspace = Workspace(project, folder, scratch, LIMIT_SECONDS)
        fixed = peak_of(workspace, ["python", "-c", case.imports], output / "imports.log")
        fixed += 4 * case.numbers
        limit = (fixed + peak_of(workspace, project.command, output / "original.log")) / 2
        measurement = Measurement(project, workspace, output, prefix=PEAK)
        measurement.ask_perfadvisor(["optimize", "--max-memory", f"{limit / 2**30:.3f}"])
        measurement.take_turns([BEFORE, AFTER, BY_HAND], 1, 1, is_sliced=True)
        row = measurement.row
        runs = [
            f"{peak_in(output / f'{version}-1.log') / MIB:,.0f} MiB, {row.median(version):.1f} s"
            if version in row.seconds
            else row.failures.get(version, "–")
            for version in (BEFORE, AFTER, BY_HAND)
        ]
        return [
            name,
            *(f"{size / MIB:,.0f}" for size in (fixed, limit)),
            *runs,
            ", ".join(row.recommended) or "–",
            f"{row.perfadvisor_seconds:.0f}",
            verdict_of(workspace, measurement, output) if row.handed_over else "–",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default=",".join(CASES), metavar="NAME,...")
    parser.add_argument("--output", type=Path, help="keeps each row's logs in a folder in here")
    given = parser.parse_args()
    if unknown := set(given.only.split(",")) - CASES.keys():
        parser.error(f"unknown: {', '.join(unknown)}. Choose from {', '.join(CASES)}")
    print("| project | fixed, MiB | limit, MiB | before | after | by hand | handed over ", end="")
    print(f"| perfadvisor, s | verify |\n{'|---' * 9}|", flush=True)
    for name in given.only.split(","):
        kept = given.output and given.output.resolve()
        print(f"| {' | '.join(measure(name, given.folder.resolve(), kept))} |", flush=True)


if __name__ == "__main__":
    main()
