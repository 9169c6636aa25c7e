"""The numerics check's answer for every built-in and every planted fault.

numerics.py MODEL [DATA]
"""

import sys
from pathlib import Path

from perfadvisor.measure import cards
from perfadvisor.registry.catalog import read_catalog
from perfadvisor.measure.runner import Runner
from perfadvisor.process.scratch import Scratch
from perfadvisor.workload.target import WorkloadTarget
from perfadvisor.workload.request import Request

WRONG = Path(__file__).parents[1] / "tests/wrong_plugin.py"
FAULTS = (
    "halved frozen rate hidden_rate momentum hidden_momentum stale backward flipped statistics "
    "dropped repeated nan"
)


def main(model: str, data: str = "synthetic") -> None:
    with Scratch() as scratch:
        catalog = read_catalog(scratch, [WRONG])
        request = Request(model=model, data=data)
        runner = Runner(scratch, WorkloadTarget.prepare(request.read(), catalog, scratch.folder))
        built_in = [card for card in catalog.cards if card.source == "built in"]
        answers = runner.survey(built_in).answers
        names = [card.name for card in built_in if not any(answers[card.name].values())]
        for name in names + [f"wrong={fault}" for fault in FAULTS.split()]:
            judgement = runner.check(cards.select(catalog.cards, [name])).judgement
            print(f"{name:24}{judgement.answer:9}{judgement.reason or ''}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
