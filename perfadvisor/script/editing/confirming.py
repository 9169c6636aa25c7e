"""Runs the edited script, and keeps only the edits that do what was measured."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from perfadvisor.measure.runner import Runner
from perfadvisor.process.worker import WorkerFailed
from perfadvisor.protocol import Status
from perfadvisor.results.base import Numerics
from perfadvisor.script.editing.methods import EditMethod, EditPlan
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

    def plan(self, methods: Sequence[EditMethod]) -> EditPlan:
        return EditPlan(self.status, list(self.command), list(methods))

    def edited(self, plan: EditPlan) -> ScriptTarget:
        folder = self.runner.scratch.new_folder()
        copies: dict[str, str] = {}
        for number, (file, content) in enumerate(plan.editor.changed_files().items()):
            Path(copies.setdefault(file, str(folder / str(number)))).write_bytes(content)
        return dataclasses.replace(self._script, command=plan.command, replacements=copies)

    def _objection(self, methods: Sequence[EditMethod]) -> str | None:
        stack = [method.plugin for method in methods]
        try:
            checked, measured = self.runner.check_edits(stack, self.edited(self.plan(methods)))
        except WorkerFailed as failure:
            return f"the script then fails: {failure}"
        assert checked.report is not None
        for plugin, was_on, answer in zip(stack, measured.in_effect, checked.answers, strict=True):
            if was_on and not (answer.in_effect or answer.unavailable):
                return f"it does not turn {plugin.name} on"
        if checked.precision != measured.precision:
            return f"it computes in {checked.precision}, and {measured.precision} was measured"
        # A project that has its own option is written for the types which that gives.
        if all(method.edits_at("forward") for method in methods if method.plugin.computes_in):
            for name, kind in checked.report.types.items():
                if measured.types.get(name, kind) != kind:
                    return f"{name} is then {kind}, and was {measured.types[name]} when measured"
        if checked.judgement.answer == "differs":
            return f"it does not train as measured: {checked.judgement.reason}"
        self.numerics = checked.judgement.answer
        return None

    def choose(self, choices: Sequence[Sequence[EditMethod]]) -> list[EditMethod]:
        """Of each optimization's ways, the first that passes."""
        if not choices or not (objection := self._objection(first := [w[0] for w in choices])):
            return [methods[0] for methods in choices]
        passed: list[EditMethod] = []
        for methods in choices:
            objections = []
            for method in methods:
                tried = [*passed, method]
                if not (found := objection if tried == first else self._objection(tried)):
                    passed = tried
                    break
                objections.append(found)
                if method.settings:
                    own = ", ".join(setting.advice for setting in method.settings)
                    said = f"For {method.plugin.name}, the script's own option was tried ({own})"
                    self.passed_over.append(f"{said}, but {found}.")
            else:
                self.withheld[methods[0].plugin.name] = objections[-1]
        return passed
