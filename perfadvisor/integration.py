"""The contract for framework integrations, and the list of those that are installed.

An integration is a module in the entry-point group `perfadvisor.integrations`. The coordinator and
the user's script both import it, so at its top it imports neither torch nor its framework.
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
#: The integrations' modules, as JSON. A script's own environment may not have the entry points.
MODULES_VARIABLE = "PERFADVISOR_INTEGRATIONS"
Undo = Callable[[], object]


@dataclass
class FrameworkRun:
    """What a framework knows of the training that it runs. None is unknown."""

    #: The model as the user thinks of it, even if the steps call only its parts.
    model: Any = None
    #: Optimizer steps from this one to the last, if nothing ends the run early.
    total_steps: int | None = None
    #: Early stopping or a time limit may end it sooner.
    may_stop_early: bool = False
    #: In optimizer steps. 0 is never, or only after the last step.
    validates_every: int | None = None
    saves_every: int | None = None
    #: The framework skips the optimizer until it has this many batches, or the loader ends.
    accumulation: int | None = None
    #: The `self` of the call in `Integration.option_calls` that set it up. None: the latest.
    configured: Any = None
    #: By optimization, or by `NAME=CHOICE`: the keywords of that call that turn it on, as source
    #: code. `{choice}` is filled in.
    options: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    #: For a keyword, those that must be given with it, unless another edit sets them.
    companions: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    #: By optimization: code to put before that call, where the framework has no option for it.
    #: `{owner}` becomes the object whose method is called, and a tab is one level of indentation.
    statements: Mapping[str, str] = field(default_factory=dict)


class Integration:
    """All that perfadvisor knows of one framework. Override what applies."""

    #: Its key in `Optimization.framework_options`, and the name that the user is shown.
    name = ""
    title = ""
    #: Its top-level packages. Inside a script, it is asked only once one of them is imported.
    packages: Sequence[str] = ()
    #: Set in every measuring run, to turn telemetry and trackers off.
    variables: Mapping[str, str] = {}
    #: Set as well, unless the script needs the network.
    offline_variables: Mapping[str, str] = {}
    #: By module: what to do in a measuring run once it is imported, such as stopping uploads.
    guards: Mapping[str, Callable[[ModuleType], None]] = {}
    #: By module, as "Class.method": the calls to which users pass the framework's options.
    option_calls: Mapping[str, str] = {}
    #: By optimization: how to get it with this framework, in words, for `advise`.
    remedies: Mapping[str, str] = {}

    def find_run(self, frames: Sequence[FrameType]) -> FrameworkRun | None:
        """Called once, inside the first optimizer step, with its stack from the inside out."""
        return None

    def command_options(self, frames: Sequence[FrameType]) -> Iterable[Option]:
        """What can be set on the script's command line, apart from argparse's options."""
        return ()

    def as_torchrun(self, command: str) -> str | None:
        """If the command uses this framework's launcher: the same with torchrun's flags."""
        return None

    def is_trainer(self, thing: Any) -> bool:
        """A data set may refer to the trainer, whose changes are no changes of the data."""
        return False

    def model_switches(self, model: Any, feature: str) -> list[tuple[Any, Callable[[], Undo]]]:
        """The parts of a model that have their own switch for a feature that is now off.

        Each comes with a function that turns it on, and returns one that turns it off again. The
        features are "sdpa", "checkpointing" and "no_checkpointing".
        """
        return []


def enclosing(frames: Sequence[FrameType], class_name: str, *packages: str) -> Any:
    """The innermost `self` on the stack that is of this class of these packages, or a subclass."""
    selves = (f.f_locals.get("self") for f in frames if f.f_code.co_varnames[:1] == ("self",))
    return next((each for each in selves if is_instance(each, class_name, *packages)), None)


def is_instance(thing: Any, class_name: str, *packages: str) -> bool:
    """Like `isinstance`, without importing the class."""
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
        found = manager.hook.perfadvisor_integration()
        if not (found and isinstance(found[0], Integration) and found[0].name):
            raise TypeError("it needs a perfadvisor_integration hook that returns an Integration")
    except Exception as error:
        # Going on without it would leave its trackers on.
        raise Failure(
            f"the integration {module} cannot be loaded: {type(error).__name__}: {error}. "
            "Upgrade or uninstall its package."
        ) from error
    return found[0]


@functools.cache
def integrations() -> list[Integration]:
    """All that are installed."""
    return [_load(module) for module in installed_modules()]


def integrations_in_use() -> list[Integration]:
    """Those whose framework this process has imported."""
    return [each for each in integrations() if any(name in sys.modules for name in each.packages)]


def model_switches(models: Iterable[Any], feature: str) -> list[tuple[Any, Callable[[], Undo]]]:
    """`Integration.model_switches`, of every framework in use."""
    asked = integrations_in_use()
    return [
        found for model in models for each in asked for found in each.model_switches(model, feature)
    ]
