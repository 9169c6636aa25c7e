"""The flags of the commands for saved results and for plugins."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from perfadvisor.cli import options

if TYPE_CHECKING:
    from perfadvisor.commands._job import Job


def report(
    file: Annotated[Path, Argument(metavar="RESULT.json", help="A saved result, or its folder.")],
    html: Path | None = options.HTML,
    markdown: Path | None = options.MARKDOWN,
) -> None:
    """Show a saved result again, or write it as a page."""
    from perfadvisor.commands.report import Outputs, report

    report(file, Outputs(html=html, markdown=markdown))


def plugins(
    plugin: list[Path] | None = options.PLUGINS, json_file: Path | None = options.JSON
) -> None:
    """List the optimizations, and which can run here."""
    options.require_linux()
    from perfadvisor.commands.plugins import plugins

    plugins(plugin or [], json_file)


def new_plugin(
    name: Annotated[str, Argument(metavar="NAME", help="Of the optimization, as in --opt NAME.")],
) -> None:
    """Write a plugin's package, with a test, into the folder NAME."""
    options.require_linux()
    from perfadvisor.kit.new_plugin import new_plugin

    new_plugin(name)


@options.takes("opt", "plugins", "device", "set")
def doctor(
    job: "Job",
    full: bool = options.switch("--full", "Also with 2 ranks, in a script and across a resume."),
) -> None:
    """Say what this machine has, and try every plugin on it."""
    from perfadvisor.commands.doctor import doctor

    doctor(job, full)
