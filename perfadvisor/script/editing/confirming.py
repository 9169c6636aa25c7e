"""Runs the edited script, and keeps only the edits that do what was measured."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from perfadvisor.measure.runner import Runner
from perfadvisor.process.worker import WorkerFailed
from perfadvisor.protocol import Status
from perfadvisor.results.base import Numerics
from perfadvisor.script.editing.ways import Plan, Way
from perfadvisor.script.target import ScriptTarget


@dataclass
class Confirmation:
    runner: Runner
    status: Status
    #: Why, by optimization.
    withheld: dict[str, str] = field(default_factory=dict)
    #: For each option of the script's own that was tried and not taken, why.
    passed_over: list[str] = field(default_factory=list)
    #: Of the last ways that passed.
    numerics: Numerics | None = None

    def __post_init__(self) -> None:
        assert isinstance(self.runner.target, ScriptTarget)
        self._script = self.runner.target
        self.command = list(self._script.command)

    def plan(self, ways: Sequence[Way]) -> Plan:
        return Plan(self.status, list(self.command), list(ways))

    def edited(self, plan: Plan) -> ScriptTarget:
        folder = self.runner.scratch.new_folder()
        copies: dict[str, str] = {}
        for number, (file, content) in enumerate(plan.editor.changed_files().items()):
            Path(copies.setdefault(file, str(folder / str(number)))).write_bytes(content)
        return dataclasses.replace(self._script, command=plan.command, replacements=copies)

    def _objection(self, ways: Sequence[Way]) -> str | None:
        stack = [way.card for way in ways]
        try:
            checked, measured = self.runner.check_edits(stack, self.edited(self.plan(ways)))
        except WorkerFailed as failure:
            return f"the script then fails: {failure}"
        assert checked.report is not None
        for card, was_on, answer in zip(stack, measured.in_effect, checked.answers, strict=True):
            if was_on and not (answer.in_effect or answer.unavailable):
                return f"it does not turn {card.name} on"
        if checked.precision != measured.precision:
            return f"it computes in {checked.precision}, and {measured.precision} was measured"
        # A project that has its own option is written for the types which that gives.
        if all(way.edits_at("forward") for way in ways if way.card.computes_in):
            for name, kind in checked.report.types.items():
                if measured.types.get(name, kind) != kind:
                    return f"{name} is then {kind}, and was {measured.types[name]} when measured"
        if checked.judgement.answer == "differs":
            return f"it does not train as measured: {checked.judgement.reason}"
        self.numerics = checked.judgement.answer
        return None

    def choose(self, choices: Sequence[Sequence[Way]]) -> list[Way]:
        """Of each optimization's ways, the first that passes."""
        if not choices or not (objection := self._objection(first := [w[0] for w in choices])):
            return [ways[0] for ways in choices]
        passed: list[Way] = []
        for ways in choices:
            objections = []
            for way in ways:
                tried = [*passed, way]
                if not (found := objection if tried == first else self._objection(tried)):
                    passed = tried
                    break
                objections.append(found)
                if way.settings:
                    own = ", ".join(setting.advice for setting in way.settings)
                    said = f"For {way.card.name}, the script's own option was tried ({own})"
                    self.passed_over.append(f"{said}, but {found}.")
            else:
                self.withheld[ways[0].card.name] = objections[-1]
        return passed
