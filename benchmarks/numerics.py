"""The numerics check's answer for every built-in and every planted fault.

numerics.py MODEL [DATA]
"""

import sys
from pathlib import Path

from perfadvisor.measure.runner import Runner
from perfadvisor.process.scratch import Scratch
from perfadvisor.registry.catalog import read_catalog
from perfadvisor.registry.selection import select
from perfadvisor.workload.request import Request
from perfadvisor.workload.target import WorkloadTarget

WRONG = Path(__file__).parents[1] / "tests/wrong_plugin.py"
FAULTS = (
    "halved frozen rate hidden_rate momentum hidden_momentum stale backward flipped statistics "
    "dropped repeated nan"
)


def main(model: str, data: str = "synthetic") -> None:
    with Scratch() as scratch:
        catalog = read_catalog(scratch, [WRONG])
        request = Request(model=model, data=data)
        runner = Runner(
            scratch, WorkloadTarget.prepare(request.read(), catalog.machine, scratch.folder)
        )
        built_in = [card for card in catalog.cards if card.is_built_in]
        survey = runner.survey(built_in)
        names = [
            card.name
            for card in built_in
            if not (survey.settles(card) or survey.answer(card).choices)
        ]
        for name in names + [f"wrong={fault}" for fault in FAULTS.split()]:
            judgement = runner.check(select(catalog.cards, [name])).judgement
            print(f"{name:24}{judgement.answer:9}{judgement.reason or ''}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
