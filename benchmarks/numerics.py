"""The numerics check's answer for every correct optimization and every planted fault.

    numerics.py [--compile] [--only OPTIMIZATION] NAME...

A NAME is a model of zoo.py, `fresh` or `pretrained` for all such, or `workload:MODEL[:DATA]`.
Each fault is planted twice: alone, and beside bf16, whose wider tolerance may hide it.
"""

import argparse
import collections
import sys
from pathlib import Path

import zoo

from perfadvisor.measure.runner import Runner
from perfadvisor.process.scratch import Scratch
from perfadvisor.process.target import Target
from perfadvisor.process.worker import WorkerFailed
from perfadvisor.registry.catalog import Catalog, read_catalog
from perfadvisor.registry.selection import select
from perfadvisor.script.protection import strongest_protection
from perfadvisor.script.staging import stage
from perfadvisor.script.target import ScriptTarget
from perfadvisor.workload.request import WorkloadOptions
from perfadvisor.workload.target import WorkloadTarget

WRONG = Path(__file__).parents[1] / "tests/wrong_plugin.py"
FAULTS = (
    "halved frozen rate hidden_rate momentum hidden_momentum stale backward flipped statistics "
    "dropped repeated nan"
)
Counts = collections.Counter[tuple[str, str]]


def _target(name: str, catalog: Catalog, scratch: Scratch) -> Target:
    if name.startswith("workload:"):
        model, _, data = name.removeprefix("workload:").partition(":")
        config = WorkloadOptions(model=model, data=data or "synthetic").read()
        return WorkloadTarget.prepare(config, catalog.machine, scratch.folder)
    staged, protection = stage(scratch.new_folder(), []), strongest_protection(scratch)
    return ScriptTarget([sys.executable, zoo.__file__, name], staged, scratch.folder, protection)


def check_model(name: str, with_compile: bool, only: str | None, counts: Counts) -> None:
    with Scratch() as scratch:
        catalog = read_catalog(scratch, [WRONG])
        runner = Runner(scratch, _target(name, catalog, scratch), wants_fork_server=True)
        plugins = [
            c for c in catalog.plugins if c.is_built_in and (with_compile or not c.slow_start)
        ]
        runner.use_fork_server(discovery := runner.discover(plugins))
        runner.close_idle_worker()
        open_plugins = [
            plugin
            for plugin in plugins
            if not discovery.needs_no_trial(plugin) and plugin.name != "bf16"
        ]
        correct = [
            c.choosing(next(iter(discovery.answer(c).choices), None)).label for c in open_plugins
        ]
        cases = [("correct", [label]) for label in [*correct, "amp=fp16"]]
        for kind, beside in (("fault", []), ("fault under bf16", ["bf16"])):
            cases += [(kind, [*beside, f"wrong={fault}"]) for fault in FAULTS.split()]
        for kind, labels in [("correct", [only])] if only else cases:
            try:
                checked = runner.check(select(catalog.plugins, labels))
                answer, reason = checked.judgement.answer, checked.judgement.reason
                answer = "idle" if checked.in_effect is False else answer
            except WorkerFailed as failure:
                answer, reason = "failed", str(failure)
            counts[kind, answer] += 1
            print(f"{name} {','.join(labels):28}{answer:9}{reason or ''}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--compile", action="store_true", help="which takes a minute a model")
    parser.add_argument("--only", help="one correct optimization, and no faults")
    parser.add_argument("names", nargs="+")
    args = parser.parse_args()
    groups = {"fresh": zoo.FRESH, "pretrained": zoo.PRETRAINED}
    counts: Counts = collections.Counter()
    for name in (each for given in args.names for each in groups.get(given, [given])):
        check_model(name, args.compile, args.only, counts)
    for (kind, answer), count in sorted(counts.items()):
        print(f"{kind}: {count} {answer}")


if __name__ == "__main__":
    main()
