"""`perfadvisor doctor`."""

from typing import Annotated

from typer import Option

from perfadvisor.cli import options


def doctor(
    opt: options.Opt = None,
    plugin: options.PluginFiles = None,
    full: Annotated[
        bool, Option("--full", help="Also with 2 ranks, in a script and across a resume.")
    ] = False,
    device: options.Device = None,
    json_file: options.JsonFile = None,
) -> None:
    """Say what this machine has, and try every plugin on it."""
    options.require_linux()
    from perfadvisor.cli.jobs.doctor import examine

    examine(options.split_names(opt), plugin or [], full, device or "auto", json_file)
