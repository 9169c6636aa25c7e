"""The flags and help texts of the commands for saved results and plugins."""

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
    """Show a saved result again, or write it as HTML or Markdown."""
    from perfadvisor.commands.report import Outputs, report

    report(file, Outputs(html=html, markdown=markdown))


def plugins(
    plugin: list[Path] | None = options.PLUGINS, json_file: Path | None = options.JSON
) -> None:
    """List the optimizations, and whether each can run on this machine."""
    options.require_linux()
    from perfadvisor.commands.plugins import plugins

    plugins(plugin or [], json_file)


def new_plugin(
    name: Annotated[str, Argument(metavar="NAME", help="The name to use in --opt NAME.")],
) -> None:
    """Create a plugin package, with a test, in the folder NAME."""
    options.require_linux()
    from perfadvisor.kit.new_plugin import new_plugin

    new_plugin(name)


@options.takes("opt", "plugins", "device", "set")
def doctor(
    job: "Job",
    full: bool = options.switch(
        "--full", "Also test each plugin with 2 ranks, in a script and across a resume."
    ),
) -> None:
    """Check this machine's hardware and software, and test every plugin on it."""
    from perfadvisor.commands.doctor import doctor

    doctor(job, full)
