"""Turns plugins on and off between the steps of a running training."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from perfadvisor.protocol import PluginSpec, encode
from perfadvisor.worker.plugin import Plugin, PluginError, Stack
from perfadvisor.worker.tensors import align_state

#: These hooks act on objects that are created before the first step, so they cannot be run again.
_ONLY_AT_THE_START = {"ddp", "replica", "shard", "loader", "validation_loader", "epoch", "step"}


def can_switch(plugin: Plugin, stack: Stack) -> bool:
    if stack.applied or _ONLY_AT_THE_START & set(plugin.hooks):
        return False
    return callable(plugin.call("switch", training=stack.training))


class Switchboard:
    def __init__(self, stack: Stack) -> None:
        self._stack, self._training = stack, stack.training
        self._fixed = list(stack.asked)
        self._loaded: dict[bytes, Plugin] = {}
        self._on: list[tuple[Plugin, Callable[[], object]]] = []
        self._object_ids: list[int] = []
        #: Each plugin's `in_effect` answer from before it was first on. It is used once, to check
        #: that switching the plugin off works.
        self._was_in_effect: dict[Plugin, object] = {}

    def _plugin(self, spec: PluginSpec) -> Plugin:
        if (key := encode(spec)) not in self._loaded:
            plugin = self._loaded[key] = Plugin(**vars(spec))
            self._was_in_effect[plugin] = plugin.call("in_effect", training=self._training)
        return self._loaded[key]

    def set(self, specs: Sequence[PluginSpec]) -> None:
        """Have exactly these plugins on, undoing earlier ones in reverse order where needed."""
        training, wanted = self._training, list(map(self._plugin, specs))
        object_ids = list(map(id, (*training.models, *training.optimizers)))
        if self._on and object_ids != self._object_ids:
            raise PluginError(
                "the training created a new model or optimizer, so switching cannot be undone"
            )
        self._object_ids = object_ids
        while [plugin for plugin, _ in self._on] != wanted[: len(self._on)]:
            self._switch_off()
        for plugin in wanted[len(self._on) :]:
            self._switch_on(plugin)
        for optimizer in training.optimizers:
            align_state(optimizer)
        self._stack.arrange([*self._fixed, *wanted])

    def _switch_off(self) -> None:
        plugin, undo = self._on.pop()
        undo()
        if not self._was_in_effect.pop(plugin, True) and plugin.call(
            "in_effect", training=self._training
        ):
            raise PluginError("it is still in effect after it was switched off")

    def _switch_on(self, plugin: Plugin) -> None:
        training = self._training
        if not callable(undo := plugin.call("switch", training=training)):
            raise PluginError("it can no longer be switched")
        self._on.append((plugin, undo))
        plugin.call("setup", training=training)
        for model in training.models:
            plugin.call("model", training=training, model=model)
        for optimizer in training.optimizers:
            if plugin.call("optimizer", training=training, optimizer=optimizer) not in (
                None,
                optimizer,
            ):
                raise PluginError("an optimizer cannot be replaced between steps")
