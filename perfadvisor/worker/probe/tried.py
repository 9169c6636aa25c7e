"""The plugin behind `--try` and `--try-env`. It has no effect itself: those change the command."""

from perfadvisor.hooks import Optimization, hookimpl


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(name="try", summary="the script's own arguments or variables")
