"""`perfadvisor doctor`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from perfadvisor.cli import options
from perfadvisor.cli.shared_flags import with_shared_flags

if TYPE_CHECKING:
    from perfadvisor.report.outputs import Outputs


@with_shared_flags()
def doctor(
    outputs: "Outputs",
    opt: options.Opt = None,
    plugin: options.PluginFiles = None,
    full: Annotated[
        bool, Option("--full", help="Also with 2 ranks, in a script and across a resume.")
    ] = False,
    device: options.Device = None,
    set: options.Assignments = None,
) -> None:
    """Say what this machine has, and try every plugin on it."""
    from perfadvisor.cli.jobs.doctor import examine
    from perfadvisor.workload.request import read_plugin_settings

    examine(
        options.split_names(opt),
        plugin or [],
        read_plugin_settings(set or []),
        full,
        device or "auto",
        outputs,
    )
