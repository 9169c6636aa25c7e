"""Loads a plugin, and calls the plugins of a stack in order."""

from __future__ import annotations

import difflib
import importlib
import importlib.util
import sys
import time
import zlib
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import pluggy

from perfadvisor.hooks import Hooks, Optimization, Settings, Training
from perfadvisor.protocol import PluginSpec
from perfadvisor.worker.faults import why_too_new

_PREFIX = "perfadvisor_"
HOOKS = [name.removeprefix(_PREFIX) for name in vars(Hooks) if name.startswith(_PREFIX)]

ONLY_FSDP2 = (
    "the script uses FSDP1, whose flattened weights plugins cannot change. advise, compare and "
    "--try still work; for everything else, move to fully_shard"
)


class PluginError(Exception):
    """A plugin violates the plugin contract."""


def _import(location: str) -> ModuleType:
    if not location.startswith("/"):
        return importlib.import_module(location)
    name = f"_perfadvisor_plugin_{zlib.crc32(location.encode()):x}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, location)
        if spec is None or spec.loader is None:
            raise PluginError("a plugin must be a .py file")
        # This lets it import its neighbours. The folder goes last, so that it shadows nothing.
        sys.path.append(location.rpartition("/")[0])
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


class Plugin:
    """A plugin module, given as a module name or an absolute file path."""

    def __init__(
        self, location: str, choice: str | None = None, settings: Settings | None = None
    ) -> None:
        self.module = _import(location)
        self.location = location
        manager = pluggy.PluginManager("perfadvisor")
        manager.add_hookspecs(Hooks)
        manager.register(self.module)
        by_hook = {hook: getattr(manager.hook, _PREFIX + hook).get_hookimpls() for hook in HOOKS}
        self.hooks = {hook: impls[-1] for hook, impls in by_hook.items() if impls}
        self._reject_dead_hooks(manager)
        self.has_to_watch = "watch" in self.hooks
        self._bound_arguments: dict[str, Any] = {"choice": choice}
        if any("settings" in impl.argnames for impl in self.hooks.values()):
            self._bound_arguments["settings"] = {**self.metadata().settings, **(settings or {})}

    def _reject_dead_hooks(self, manager: pluggy.PluginManager) -> None:
        """Raise for a hook that would never be called, and so be measured as having no effect."""
        for name, value in vars(self.module).items():
            if not name.startswith(_PREFIX) or not callable(value):
                continue
            marks = manager.parse_hookimpl_opts(self.module, name)
            if marks is None:
                raise PluginError(f"{name} needs the @hookimpl decorator")
            if marks.get("wrapper") or marks.get("hookwrapper"):
                raise PluginError(f"{name} is a wrapper; to run around a phase, use {_PREFIX}phase")
            hook = (marks.get("specname") or name).removeprefix(_PREFIX)
            if hook not in HOOKS and not marks.get("optionalhook"):
                nearest = difflib.get_close_matches(hook, HOOKS, n=1, cutoff=0)[0]
                raise PluginError(f"{name} is not a hook; the nearest is {_PREFIX}{nearest}")

    def metadata(self) -> Optimization:
        metadata = self.call("describe")
        if not isinstance(metadata, Optimization):
            raise PluginError("it needs a perfadvisor_describe hook that returns an Optimization")
        return metadata

    def call(self, hook: str, **arguments: Any) -> Any:
        if hook not in self.hooks:
            return None
        # Bypass pluggy's caller. It costs a short step about 3%, which only the candidate pays.
        arguments |= self._bound_arguments
        impl = self.hooks[hook]
        return impl.function(*[arguments[name] for name in impl.argnames])

    @property
    def acts(self) -> bool:
        """Whether it has a hook that can change a training."""
        return bool(set(self.hooks) - {"describe", "advise", "integration", "edits"})

    def why_unavailable(self, training: Training) -> str | None:
        if training.models and self.acts:
            from perfadvisor.worker.torch_compat import sharding_of  # the coordinator has no torch

            if sharding_of(training.models) == "FSDP1":
                return ONLY_FSDP2
        if reason := self.call("unavailable", training=training):
            return str(reason)
        if "step" in self.hooks and "model" not in self.hooks and training.host == "script":
            return "it replaces the whole training step, which is not possible in your own script"
        return None

    def phase_hook(self, training: Training) -> Callable[[str], Any]:
        """Return `perfadvisor_phase` with all but the name bound: it runs six times a step."""
        impl = self.hooks["phase"]
        known = {"training": training, **self._bound_arguments}
        if impl.argnames[:1] == ("name",):
            rest = [known[argument] for argument in impl.argnames[1:]]
            return (lambda name: impl.function(name, *rest)) if rest else impl.function
        return lambda name: self.call("phase", training=training, name=name)


def load(spec: PluginSpec) -> Plugin | str:
    """Return the plugin, or the reason why the script's older environment cannot load it."""
    try:
        return Plugin(spec.location, spec.choice, spec.settings)
    except Exception as error:
        if reason := why_too_new(error):
            return reason
        raise


def _in_call_order(plugins: list[Plugin], hook: str) -> list[Plugin]:
    implementing = [plugin for plugin in plugins if hook in plugin.hooks]
    return sorted(
        implementing, key=lambda plugin: plugin.hooks[hook].trylast - plugin.hooks[hook].tryfirst
    )


class Stack:
    """The active plugins. Hooks run in ladder order, except for `tryfirst` and `trylast`."""

    def __init__(
        self, plugins: Iterable[Plugin], training: Training, applied: Iterable[Plugin] = ()
    ) -> None:
        self.training = training
        self.applied = list(applied)
        self.setup_seconds = 0.0
        self.arrange(plugins)

    def arrange(self, plugins: Iterable[Plugin]) -> None:
        #: The plugins that the coordinator asked for, and gets reports on. The script itself may
        #: have `applied` more.
        self.asked = list(plugins)
        by_location = {plugin.location: plugin for plugin in (*self.applied, *self.asked)}
        self.plugins = list(by_location.values())
        #: Maps a plugin whose hook was never reached to the plugin that did the job, and the hook.
        self.preempted: dict[Plugin, tuple[Plugin, str]] = {}
        self._by_hook = {hook: _in_call_order(self.plugins, hook) for hook in HOOKS}
        #: The plugins whose `watch` hook is to observe the next forward pass.
        self.watchers = [plugin for plugin in self.plugins if plugin.has_to_watch]
        self.phase_hooks = [plugin.phase_hook(self.training) for plugin in self._by_hook["phase"]]

    def drop(self, plugin: Plugin) -> None:
        """Stop calling the plugin's hooks."""
        self._by_hook = {
            hook: [other for other in plugins if other is not plugin]
            for hook, plugins in self._by_hook.items()
        }
        self.plugins.remove(plugin)
        self.phase_hooks = [other.phase_hook(self.training) for other in self._by_hook["phase"]]

    def has(self, hook: str) -> bool:
        return bool(self._by_hook[hook])

    def each(self, hook: str, **arguments: Any) -> None:
        """Call a setup hook of every plugin, and count its time as setup time."""
        began = time.perf_counter()
        for plugin in self._by_hook[hook]:
            plugin.call(hook, training=self.training, **arguments)
        self.setup_seconds += time.perf_counter() - began

    def handled(self, hook: str, needed: str | None = None, **arguments: Any) -> Any:
        """Offer a job to each plugin in turn, and return the answer of the one that did it.

        If `needed` is given, plugins whose hook does not take that argument are skipped.
        """
        for index, plugin in enumerate(self._by_hook[hook]):
            if needed and needed not in plugin.hooks[hook].argnames:
                continue
            if answer := plugin.call(hook, training=self.training, **arguments):
                for later in self._by_hook[hook][index + 1 :]:
                    # A plugin with a step hook still has that job to do.
                    if hook == "step" or "step" not in later.hooks:
                        self.preempted[later] = plugin, hook
                return answer
        return None

    def chain(self, hook: str, argument: str, value: Any) -> Any:
        """Pass a value through each plugin, which may replace it."""
        for plugin in self._by_hook[hook]:
            result = plugin.call(hook, training=self.training, **{argument: value})
            value = value if result is None else result
        return value
