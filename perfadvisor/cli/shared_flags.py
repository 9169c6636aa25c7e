"""Gives commands the flags that they share, so that each is spelt and read in one place."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from perfadvisor.cli import options

_WORKLOAD = {
    "config": options.ConfigName,
    "config_file": options.ConfigFile,
    "set": options.Assignments,
    "gpus": options.Gpus,
    "device": options.Device,
    "model": options.Model,
    "data": options.Data,
    "batch_size": options.BatchSize,
    "workers": options.Workers,
    "seed": options.Seed,
}
_OUTPUTS = {"json": options.JsonFile, "html": options.HtmlFile, "markdown": options.MarkdownFile}
Command = Callable[..., None]


def with_shared_flags(but: str = "", needs_linux: bool = True) -> Callable[[Command], Command]:
    """Its argument `request` stands for the workload's flags, and `outputs` for the result's."""

    def decorate(command: Command) -> Command:
        own = dict(inspect.signature(command).parameters)
        workload = {n: kind for n, kind in _WORKLOAD.items() if n != but and "request" in own}

        @functools.wraps(command)
        def with_flags(**given: Any) -> None:
            if needs_linux:
                options.require_linux()
            from perfadvisor.report.outputs import Outputs
            from perfadvisor.workload.request import Request

            values = {name: value for name in workload if (value := given.pop(name)) is not None}
            request = {"request": Request(**values)} if workload else {}
            outputs = Outputs(**{name: given.pop(name) for name in _OUTPUTS})
            outputs.refuse_overwriting(request["request"].files if workload else [])
            command(**request, outputs=outputs, **given)

        parameters = [each for name, each in own.items() if name not in ("request", "outputs")]
        parameters += [
            inspect.Parameter(name, parameters[0].kind, default=None, annotation=kind)
            for name, kind in (workload | _OUTPUTS).items()
        ]
        with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_flags.__annotations__ = {each.name: each.annotation for each in parameters}
        return with_flags

    return decorate
