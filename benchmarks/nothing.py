"""A plugin that does nothing: both sides of its race run identical code."""

from perfadvisor import Optimization, hookimpl


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(name="nothing", summary="no change at all", changes="nothing")
