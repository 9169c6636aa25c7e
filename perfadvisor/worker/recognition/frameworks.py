"""Asks the integrations about the training, and records the calls that configure frameworks."""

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


def _as_dicts(nested: Mapping[str, Mapping[str, str]]) -> dict[str, dict[str, str]]:
    return {name: dict(values) for name, values in nested.items()}


class _AtNextImport:
    """An import hook that calls a function once, at the next import. It never finds a module."""

    def __init__(self, call: Callable[[], None]) -> None:
        self._call = call
        # This builds a new list, since Python may be iterating over the old one.
        sys.meta_path = [self, *sys.meta_path]

    def find_spec(self, *_: Any) -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        self._call()


class Frameworks:
    def __init__(self) -> None:
        #: The option calls of each integration, keyed by the id of the configured object, with the
        #: latest last. Each comes with the names of that object's classes.
        self._calls: dict[str, dict[int, tuple[Observation, list[str]]]] = {}
        self.found: list[Framework] = []
        self.runs: list[tuple[str, FrameworkRun]] = []
        self.options: list[Option] = []
        #: A message for the user about each integration that raised.
        self.errors: list[str] = []

    def note_option_calls(self, observe: Callable[[Any], Observation]) -> None:
        """Wrap each call in `Integration.option_calls`, as soon as its module is imported."""
        for integration in integrations():
            for module, path in integration.option_calls.items():
                AfterImport(module, functools.partial(self._wrap, integration.name, path, observe))

    def _wrap(
        self, name: str, path: str, observe: Callable[[Any], Observation], module: Any
    ) -> None:
        owner, _, method = path.partition(".")
        if not hasattr(module, owner) or not hasattr(getattr(module, owner), method):
            # The module may be half imported, because it is the one that is importing torch. If it
            # is complete, this release of the framework does not have the method.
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
        """Ask each integration in use about the training that is running in `frames`."""
        self.found, self.runs, self.options, self.errors = [], [], [], []
        for integration in integrations_in_use():
            try:
                self.options += integration.command_options(frames)
                if (run := integration.find_run(frames)) is not None:
                    self.found.append(self._describe(integration, run))
                    self.runs.append((integration.title, run))
            except Exception as error:  # for example, on an unknown release of the framework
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
            _as_dicts(run.options),
            _as_dicts(run.companions),
            dict(run.statements),
        )
