"""The plugin behind `--try` and `--try-env`. They act from outside, on the script's command."""

from perfadvisor.hooks import Optimization, hookimpl


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(name="try", summary="the script's own arguments or variables")
