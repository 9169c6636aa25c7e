"""A plugin that does nothing: the baseline and the candidate run identical code."""

from collections.abc import Callable

from perfadvisor import Optimization, hookimpl


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(name="nothing", summary="no change at all", changes="nothing")


@hookimpl
def perfadvisor_switch() -> Callable[[], None]:
    return lambda: None
