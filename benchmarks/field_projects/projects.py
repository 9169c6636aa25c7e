"""The ten projects: how each is run, how long its training is, and its version by hand."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from field_projects.by_hand.shared import has_bf16

HERE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Project:
    #: Also the name of its checkout.
    name: str
    command: list[str]
    by_hand: list[str]
    #: Optimizer steps of one training, worked out from the project's source.
    total_steps: int
    #: The optimizations that an expert would pick from perfadvisor's own, apart from precision.
    picked: str
    #: Those that are added on a CPU with bf16 instructions.
    picked_with_bf16: str = ""
    #: What a run writes into the checkout, as patterns. A fresh copy leaves these out.
    leftovers: tuple[str, ...] = ()
    #: Where the command runs, within the checkout.
    subfolder: str = "."
    #: Files that name the checkout by its absolute path. In a copy they must name the copy.
    naming_checkout: tuple[str, ...] = ()
    #: A notebook's cells that raise on purpose, counted from 1 among all cells.
    failing_cells: tuple[int, ...] = ()
    #: By hand has other batches, so an offer that changes them is timed too.
    changes_batches: bool = False
    remark: str = ""

    @property
    def run_picked(self) -> list[str]:
        """The words that go in front of the command to turn the picked optimizations on."""
        names = filter(None, [self.picked, has_bf16() and self.picked_with_bf16])
        return ["perfadvisor", "run", "--opt", ",".join(names), "--"]


def _with_options(command: str, options: str) -> tuple[list[str], list[str]]:
    return shlex.split(command), shlex.split(f"{command} {options}")


def _with_wrapper(command: str, wrapper: str) -> tuple[list[str], list[str]]:
    """The wrapper goes in front of the script, so a launcher starts it in the script's place."""
    words = shlex.split(command)
    at = next(n for n, word in enumerate(words) if word == "-m" or word.endswith((".py", ".ipynb")))
    before = words[:at] or ["python"]
    return words, [*before, str(HERE / "by_hand" / wrapper), *words[at:]]


_ALL = [
    Project(
        "trl",
        *_with_options(
            "python sft.py --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct"
            " --dataset_name data --use_peft --lora_r 16 --learning_rate 2e-4"
            " --num_train_epochs 1 --per_device_train_batch_size 4 --use_cpu --report_to none"
            # TRL trains in bf16 by default, which other CPUs emulate slowly.
            " --output_dir out" + ("" if has_bf16() else " --bf16 False"),
            "--gradient_checkpointing False --train_sampling_strategy group_by_length"
            + (" --dtype bfloat16" if has_bf16() else ""),
        ),
        total_steps=30,
        picked="checkpointing_off,padding_free",
        picked_with_bf16="half_frozen",
        leftovers=("out",),
        changes_batches=True,
    ),
    Project(
        "yolo",
        *_with_wrapper("python train.py", "detection.py"),
        total_steps=32,
        picked="nhwc,fused_adam",
        picked_with_bf16="amp",
        leftovers=("runs", "ds/labels/*.cache"),
        naming_checkout=("ds.yaml",),
    ),
    Project(
        "notebook",
        *_with_wrapper("04_pytorch_custom_datasets.ipynb", "image_folder.py"),
        total_steps=40,
        picked="cache_samples,no_workers,nhwc,fused_adam",
        failing_cells=(145, 153, 155),
        remark="two trainings of 40 steps each",
    ),
    Project(
        "timm",
        *_with_options(
            "python train.py --data-dir cifar100-sample --model test_resnet --num-classes 100"
            " --img-size 32 -b 32 --device cpu -j 1 --opt adamw --lr 1e-3 --model-ema --mixup 0.2"
            " --aa rand-m9-mstd0.5 --clip-grad 1 --epochs 3",
            "--channels-last --opt-kwargs fused=True",
        ),
        total_steps=750,
        picked="nhwc,fused_adam",
        picked_with_bf16="amp",
        leftovers=("output",),
    ),
    Project(
        "mingpt",
        *_with_wrapper(
            "python -m projects.chargpt.chargpt --trainer.batch_size=8 --trainer.num_workers=1"
            " --trainer.max_iters=100",
            "character_gpt.py",
        ),
        total_steps=100,
        picked="fused_activation,fused_adam,pin_allocator",
        picked_with_bf16="amp",
        leftovers=("out",),
    ),
    Project(
        "accelerate",
        *_with_wrapper("accelerate launch --cpu nlp_example.py --cpu", "grouped_loader.py"),
        total_steps=687,
        picked="padding_free,fused_adam",
        subfolder="examples",
        changes_batches=True,
    ),
    Project(
        "peft",
        *_with_wrapper(
            "python examples/olora_finetuning/olora_finetuning.py --base_model tiny"
            " --data_path alpaca --dtype float32 --device_map cpu --lora_r 8 --batch_size 8",
            "grouped_trainer.py",
        ),
        total_steps=248,
        picked="padding_free,fused_adam",
        leftovers=("olora",),
        changes_batches=True,
    ),
    Project(
        "hydra",
        *_with_wrapper(
            # Its final test fails, since Lightning now loads a checkpoint with weights_only.
            "python src/train.py trainer=cpu logger=csv trainer.max_epochs=2 test=False",
            "digits.py",
        ),
        total_steps=860,
        picked="batch_augment,fused_adam",
        leftovers=("logs/*",),
    ),
    Project(
        "cleanrl",
        *_with_options("python cleanrl/ppo.py --no-cuda --total-timesteps 51200", "--num-envs 16"),
        total_steps=1600,
        picked="fused_adam",
        leftovers=("runs",),
        changes_batches=True,
        remark="by hand has more environments, which is another training",
    ),
    Project(
        "pyg",
        *_with_wrapper("python examples/gcn.py", "graph.py"),
        total_steps=200,
        picked="sparse_dropout,fused_adam",
        leftovers=("data/Planetoid/Cora/processed",),
    ),
]
PROJECTS = {project.name: project for project in _ALL}
