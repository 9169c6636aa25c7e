"""The contract for framework integrations, and the list of those that are installed.

An integration is a module in the entry-point group `perfadvisor.integrations`. Both the coordinator
and the user's script import it, so it must not import torch or its framework at the top level.
"""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType, ModuleType
from typing import Any

import pluggy

from perfadvisor.errors import Failure
from perfadvisor.hooks import Hooks
from perfadvisor.protocol import Option

GROUP = "perfadvisor.integrations"
#: This environment variable lists the integrations' modules as JSON, because a script's own
#: environment may not have the entry points.
MODULES_VARIABLE = "PERFADVISOR_INTEGRATIONS"
Undo = Callable[[], object]


@dataclass
class FrameworkRun:
    """What a framework knows about the training that it runs. None means unknown."""

    #: This is the model as the user thinks of it, even if the steps call only its parts.
    model: Any = None
    #: This many optimizer steps remain, including the current one, unless the run ends early.
    total_steps: int | None = None
    #: Set this if early stopping or a time limit may end the run before `total_steps`.
    may_stop_early: bool = False
    #: Validation runs once in this many optimizer steps. 0 means never, or only at the end.
    validates_every: int | None = None
    #: A checkpoint is saved once in this many optimizer steps. 0 means never, or only at the end.
    saves_every: int | None = None
    #: The framework skips the optimizer's step until it has accumulated this many batches, or until
    #: the loader ends.
    accumulation: int | None = None
    #: This is the `self` of the call in `Integration.option_calls` that configured this run. None
    #: means the latest such call.
    configured: Any = None
    #: This maps an optimization's name, or `NAME=CHOICE`, to the keyword arguments of that call
    #: which turn it on. The values are source code, in which `{choice}` is filled in.
    options: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    #: This maps a keyword to other keyword arguments that must be passed with it, unless another
    #: edit sets them.
    companions: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    #: This maps an optimization for which the framework has no option to code that goes before that
    #: call. `{owner}` becomes the object whose method is called, and a tab stands for one level of
    #: indentation.
    statements: Mapping[str, str] = field(default_factory=dict)


class Integration:
    """Everything that perfadvisor knows about one framework.

    Subclass it, set `name`, and override the other members that apply.
    """

    #: This is the integration's key in `Optimization.framework_options`.
    name = ""
    #: The user sees the framework under this name.
    title = ""
    #: These are the framework's top-level packages. Inside a script, the integration is consulted
    #: only after one of them has been imported.
    packages: Sequence[str] = ()
    #: These environment variables are set in every measuring run, to turn off telemetry and
    #: experiment trackers.
    variables: Mapping[str, str] = {}
    #: These environment variables are set as well, unless the script needs the network.
    offline_variables: Mapping[str, str] = {}
    #: This maps a module's name to a function that prevents its side effects, such as uploads. In a
    #: measuring run, the function is called with the module once that has been imported. An error
    #: in the function fails the run.
    guards: Mapping[str, Callable[[ModuleType], None]] = {}
    #: This maps a module's name to the "Class.method" in it to which users pass the framework's
    #: options.
    option_calls: Mapping[str, str] = {}
    #: This maps an optimization's name to a phrase on how to get it with this framework, which
    #: `advise` adds to its findings.
    remedies: Mapping[str, str] = {}

    def find_run(self, frames: Sequence[FrameType]) -> FrameworkRun | None:
        """Describe the running training, or return None if the framework has no part in it.

        This method is called once, inside the first optimizer step. `frames` is the stack at that
        moment, innermost first.
        """
        return None

    def command_options(self, frames: Sequence[FrameType]) -> Iterable[Option]:
        """Return the options that the script's command line takes, apart from argparse's.

        `frames` is the same stack that `find_run` is given.
        """
        return ()

    def as_torchrun(self, command: str) -> str | None:
        """Translate a command that uses the framework's launcher into one with torchrun's flags.

        Return None if `command` does not use that launcher.
        """
        return None

    def is_trainer(self, thing: Any) -> bool:
        """Return whether `thing` is the framework's trainer.

        A data set may refer to the trainer, and changes to the trainer must not be mistaken for
        changes to the data.
        """
        return False

    def model_switches(self, model: Any, feature: str) -> list[tuple[Any, Callable[[], Undo]]]:
        """Return the parts of `model` that have their own switch for `feature`, and have it off.

        Each part is paired with a function that turns the feature on. That function returns
        another, which turns it off again. The features are "sdpa", "checkpointing" and
        "no_checkpointing".
        """
        return []


def enclosing(frames: Sequence[FrameType], class_name: str, *packages: str) -> Any:
    """Return the innermost `self` in `frames` that is an instance of the named class, or None.

    The class must be defined in one of `packages`. Instances of its subclasses match too.
    """
    selves = (f.f_locals.get("self") for f in frames if f.f_code.co_varnames[:1] == ("self",))
    return next(
        (instance for instance in selves if is_instance(instance, class_name, *packages)), None
    )


def is_instance(thing: Any, class_name: str, *packages: str) -> bool:
    """Return whether `thing` is an instance of the named class from one of `packages`.

    Unlike `isinstance`, this does not need the class to be imported.
    """
    return any(
        kind.__name__ == class_name and kind.__module__.partition(".")[0] in packages
        for kind in type(thing).__mro__
    )


def installed_modules() -> list[str]:
    if staged := os.environ.get(MODULES_VARIABLE):
        return list(json.loads(staged))
    if sys.version_info < (3, 10):
        return []
    return sorted({entry.module for entry in importlib.metadata.entry_points(group=GROUP)})


def _load(module: str) -> Integration:
    manager = pluggy.PluginManager("perfadvisor")
    manager.add_hookspecs(Hooks)
    try:
        manager.register(importlib.import_module(module))
        results = manager.hook.perfadvisor_integration()
        if not (results and isinstance(results[0], Integration) and results[0].name):
            raise TypeError("it needs a perfadvisor_integration hook that returns an Integration")
    except Exception as error:
        # Going on without it would leave its trackers on.
        raise Failure(
            f"the integration {module} cannot be loaded: {type(error).__name__}: {error}. "
            "Upgrade or uninstall its package."
        ) from error
    return results[0]


@functools.cache
def integrations() -> list[Integration]:
    """Return all installed integrations."""
    return [_load(module) for module in installed_modules()]


def integrations_in_use() -> list[Integration]:
    """Return the integrations whose framework this process has imported."""
    return [
        integration
        for integration in integrations()
        if any(name in sys.modules for name in integration.packages)
    ]


def model_switches(models: Iterable[Any], feature: str) -> list[tuple[Any, Callable[[], Undo]]]:
    """Return `Integration.model_switches` for each of `models`, from every framework in use."""
    in_use = integrations_in_use()
    return [
        switch
        for model in models
        for integration in in_use
        for switch in integration.model_switches(model, feature)
    ]
