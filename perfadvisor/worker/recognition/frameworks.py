"""Asks the integrations about the training, and notes the calls that set their frameworks up."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any

from perfadvisor.integration import FrameworkRun, Integration, integrations, integrations_in_use
from perfadvisor.protocol import Framework, Observation, Option
from perfadvisor.worker.faults import describe_error
from perfadvisor.worker.probe.import_hooks import AfterImport


def _plain(nested: Mapping[str, Mapping[str, str]]) -> dict[str, dict[str, str]]:
    return {name: dict(values) for name, values in nested.items()}


class _AtNextImport:
    """An import hook that finds nothing, and calls a function once."""

    def __init__(self, call: Callable[[], None]) -> None:
        self._call = call
        sys.meta_path = [self, *sys.meta_path]  # a new list, since the old one is being read

    def find_spec(self, *_: Any) -> None:
        sys.meta_path = [each for each in sys.meta_path if each is not self]
        self._call()


class Frameworks:
    def __init__(self) -> None:
        #: By integration, and by the id of the object that each configured, the latest last.
        self._calls: dict[str, dict[int, tuple[Observation, list[str]]]] = {}
        self.found: list[Framework] = []
        self.runs: list[tuple[str, FrameworkRun]] = []
        self.options: list[Option] = []
        #: For each integration that raised, what the user is told.
        self.errors: list[str] = []

    def note_option_calls(self, observe: Callable[[Any], Observation]) -> None:
        for integration in integrations():
            for module, path in integration.option_calls.items():
                AfterImport(module, functools.partial(self._wrap, integration.name, path, observe))

    def _wrap(
        self, name: str, path: str, observe: Callable[[Any], Observation], module: Any
    ) -> None:
        owner, _, method = path.partition(".")
        if not hasattr(module, owner) or not hasattr(getattr(module, owner), method):
            # It may be what is importing torch right now. Otherwise it is another release.
            if getattr(module.__spec__, "_initializing", False):
                _AtNextImport(functools.partial(self._wrap, name, path, observe, module))
            return
        original, calls = getattr(getattr(module, owner), method), self._calls.setdefault(name, {})

        @functools.wraps(original)
        def note_and_call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            calls.pop(id(self), None)
            calls[id(self)] = observe(self), [kind.__name__ for kind in type(self).__mro__[:-1]]
            return original(self, *args, **kwargs)

        setattr(getattr(module, owner), method, note_and_call)

    def ask(self, frames: Sequence[FrameType]) -> None:
        self.found, self.runs, self.options, self.errors = [], [], [], []
        for integration in integrations_in_use():
            try:
                self.options += integration.command_options(frames)
                if (run := integration.find_run(frames)) is not None:
                    self.found.append(self._describe(integration, run))
                    self.runs.append((integration.title, run))
            except Exception as error:  # as with a release of the framework that it does not know
                self.errors.append(f"{integration.title} ({describe_error(error)})")

    def _describe(self, integration: Integration, run: FrameworkRun) -> Framework:
        calls = self._calls.get(integration.name, {})
        key = next(reversed(calls), 0) if run.configured is None else id(run.configured)
        call, classes = calls.get(key, (None, []))
        return Framework(
            integration.name,
            integration.title,
            call,
            classes,
            _plain(run.options),
            _plain(run.companions),
            dict(run.statements),
        )
