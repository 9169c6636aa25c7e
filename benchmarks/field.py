"""The scoreboard: whole runs of ten public projects before perfadvisor, after it, and by hand.

    field.py FOLDER [--only NAME,...] [--quick] [--output FOLDER] [-- PERFADVISOR'S ARGUMENTS...]

Every run has a fresh copy of its checkout and cold caches. The versions take turns, and a row is
repeated while its result is within 18% of the original or of by hand. Seconds are medians. The exit
code is 1 if anything failed. `field_projects/` has the commands and the model-written versions by
hand, which use bf16 only on a CPU that has it. "Picked" is `perfadvisor run` with a model-picked
stack of its own optimizations.

With --sliced the versions of a round are alive together. Each runs for a second while the others
are stopped, and is charged only its own seconds. Use it where the machine's speed drifts.

FOLDER lies outside this project, and holds these checkouts, each with made-up data:

trl         Only trl/scripts/sft.py of huggingface/trl f2cd5771. data/train.jsonl has 120 short
            chats under "messages". HuggingFaceTB/SmolLM2-135M-Instruct is in Hugging Face's cache.
yolo        A train.py that trains YOLO("yolo11n.yaml") with data="ds.yaml", epochs=4, imgsz=160,
            batch=16, nbs=16, device="cpu". ds/ has 128 and 32 images of 1280×720, in 3 classes.
notebook    04_pytorch_custom_datasets.ipynb of mrdbourke/pytorch-deep-learning baa27b69.
            data/pizza_steak_sushi has 225 and 75 images of 512×512, beside 04-pizza-dad.jpeg.
timm        huggingface/pytorch-image-models aa4b5850. cifar100-sample/train and /val have 8,000
            and 2,000 images of CIFAR-100, in a folder for each class.
mingpt      karpathy/minGPT 37baab71. input.txt has the characters of "O God, O God!".
accelerate  huggingface/accelerate 16cb6eb8. In examples/: bert-base-cased, a BERT of 2 layers of
            width 64; nyu-mll/glue, with 3,668 and 100 pairs as "mrpc"; glue/glue.py, a metric.
peft        huggingface/peft 5d602fdb, with tiny, a Llama of 2 layers of width 64, and 2,000
            instructions in alpaca/train.jsonl.
hydra       ashleve/lightning-hydra-template bddbc24b, with data/MNIST/raw at MNIST's size.
cleanrl     vwxyzjn/cleanrl fe8d8a03.
pyg         pyg-team/pytorch_geometric 5c6461b2, with data/Planetoid/Cora/raw at Cora's size.

The programs come from FOLDER/venv or, without one, from this Python's environment: perfadvisor,
accelerate, datasets, evaluate, gymnasium 0.29.1, hydra-colorlog, hydra-core 1.3.2, ipython,
lightning, pandas, peft, requests, rootutils, torch_geometric, torchinfo, transformers, trl 1.20.0,
tyro and ultralytics 8.4.190. Ultralytics keeps its settings in FOLDER/.yolo/Ultralytics: set `sync`
to false there, and add a font as Arial.ttf, or it tries to download one.
"""

import argparse
import sys
from pathlib import Path

from field_projects import table
from field_projects.projects import PROJECTS, Project
from field_projects.row import AFTER, BEFORE, BY_HAND, PICKED, Measurement, Row
from field_projects.workspace import Workspace

from perfadvisor.process.scratch import Scratch

VERSIONS = [BEFORE, AFTER, PICKED, BY_HAND]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(usage=__doc__.replace("%", "%%"))
    add = parser.add_argument
    add("folder", type=Path)
    add("--only", default=",".join(PROJECTS), metavar="NAME,...", help="the rows to run")
    add("--versions", default=",".join(VERSIONS), help="which to run; default: %(default)s")
    add("--quick", dest="versions", action="store_const", const=AFTER, help="--versions after")
    add("--output", type=Path, help="keeps each row's logs, JSON and patch in a folder in here")
    add("--subcommand", default="optimize", help="of perfadvisor; default: %(default)s")
    add("--rounds", type=int, default=1, help="of every row; default: %(default)s")
    add("--close-rounds", type=int, default=3, help="of a close row; default: %(default)s")
    add("--sliced", action="store_true", help="the versions take turns of a second each")
    add("--limit", type=float, default=1800, help="seconds for one run; default: %(default)s")
    words = sys.argv[1:]
    end = words.index("--") if "--" in words else len(words)
    given = parser.parse_args(words[:end])
    given.perfadvisor = [given.subcommand, *words[end + 1 :]]
    given.only, given.versions = given.only.split(","), given.versions.split(",")
    given.folder = given.folder.resolve()
    for chosen, known in ((given.only, PROJECTS), (given.versions, VERSIONS)):
        if unknown := [name for name in chosen if name not in known]:
            parser.exit(2, f"Unknown: {', '.join(unknown)}. Choose from {', '.join(known)}.\n")
    if missing := [name for name in given.only if not (given.folder / name).is_dir()]:
        parser.exit(2, f"{given.folder} has no checkout of {', '.join(missing)}. See --help.\n")
    if given.output and given.output.resolve() == given.folder:
        parser.exit(2, "--output would write into the checkouts. Choose another folder.\n")
    return given


def measure(project: Project, given: argparse.Namespace) -> Row:
    with Scratch() as scratch:
        output = given.output.resolve() / project.name if given.output else scratch.new_folder()
        output.mkdir(parents=True, exist_ok=True)
        workspace = Workspace(project, given.folder, scratch, given.limit)
        measurement = Measurement(project, workspace, output)
        if AFTER in given.versions:
            measurement.ask_perfadvisor(given.perfadvisor)
        measurement.take_turns(given.versions, given.rounds, given.close_rounds, given.sliced)
        return measurement.row


def main() -> None:
    given = parse()
    print(table.HEAD, flush=True)
    failed = False
    for name in given.only:
        row = measure(PROJECTS[name], given)
        print(table.line(row), flush=True)
        failed |= bool(row.failures)
    if failed and not given.output:
        print("Run again with --output to keep the logs of what failed.", file=sys.stderr)
    sys.exit(failed)


if __name__ == "__main__":
    main()
