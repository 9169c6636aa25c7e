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
    #: For each optimization whose edits all failed, the reason.
    withheld: dict[str, str] = field(default_factory=dict)
    #: A warning for each of the script's own options that was tried and rejected.
    rejected_options: list[str] = field(default_factory=list)
    #: The result of the numerics check on the last methods that passed.
    numerics: Numerics | None = None

    def __post_init__(self) -> None:
        assert isinstance(self.runner.target, ScriptTarget)
        self._script = self.runner.target
        self.command = list(self._script.command)

    def plan(self, methods: Sequence[EditMethod]) -> EditPlan:
        return EditPlan(self.status, list(self.command), list(methods))

    def edited(self, plan: EditPlan) -> ScriptTarget:
        """Return a target that runs the edited script, without changing the user's files."""
        folder = self.runner.scratch.new_folder()
        copies: dict[str, str] = {}
        for number, (file, content) in enumerate(plan.editor.changed_files().items()):
            copies[file] = str(folder / str(number))
            Path(copies[file]).write_bytes(content)
        return dataclasses.replace(self._script, command=plan.command, replacements=copies)

    def _objection(self, methods: Sequence[EditMethod]) -> str | None:
        """Run the edited script. Return how it differs from what was measured, or None."""
        stack = [method.plugin for method in methods]
        try:
            checked, measured = self.runner.check_edits(stack, self.edited(self.plan(methods)))
        except WorkerFailed as failure:
            return f"the script then fails: {failure}"
        assert checked.report is not None
        for plugin, was_on, answer in zip(stack, measured.in_effect, checked.answers, strict=True):
            # A framework saves memory in its own way, which a memory run confirms.
            if was_on and plugin.goal != "memory" and not (answer.in_effect or answer.unavailable):
                return f"it does not turn {plugin.name} on"
        # An option that changes what a step takes may also change how many steps there are.
        length = self.status.script.schedule.steps if self.status.script else None
        if any(plugin.only_as_edit for plugin in stack):
            if not (length and checked.total_steps):
                return "the number of steps is unknown, and the edit may change it"
            if length != checked.total_steps:
                return f"it then takes {checked.total_steps} steps, not {length}"
        if checked.precision != measured.precision:
            return f"it computes in {checked.precision}, and {measured.precision} was measured"
        # Output types matter only for our own edit of the forward pass. A project with its own
        # precision option already handles the types that the option produces.
        if all(method.edits_at("forward") for method in methods if method.plugin.computes_in):
            for name, kind in checked.report.types.items():
                if measured.types.get(name, kind) != kind:
                    return f"{name} is then {kind}, and was {measured.types[name]} when measured"
        if checked.judgement.answer == "differs":
            return f"it does not train as measured: {checked.judgement.reason}"
        self.numerics = checked.judgement.answer
        return None

    def choose(self, choices: Sequence[Sequence[EditMethod]]) -> list[EditMethod]:
        """Return the first method of each optimization that passes its check."""
        preferred = [methods[0] for methods in choices]
        if not preferred or not (objection := self._objection(preferred)):
            return preferred
        passed: list[EditMethod] = []
        for methods in choices:
            objections = []
            for method in methods:
                tried = [*passed, method]
                if not (reason := objection if tried == preferred else self._objection(tried)):
                    passed = tried
                    break
                objections.append(reason)
                if method.settings:
                    options = ", ".join(setting.advice for setting in method.settings)
                    attempt = (
                        f"For {method.plugin.name}, the script's own option was tried ({options})"
                    )
                    self.rejected_options.append(f"{attempt}, but {reason}.")
            else:
                self.withheld[methods[0].plugin.name] = objections[-1]
        return passed
