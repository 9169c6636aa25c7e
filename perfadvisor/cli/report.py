"""`perfadvisor report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from perfadvisor.cli import options


def report(
    file: Annotated[Path, Argument(metavar="RESULT.json", help="A saved result, or its folder.")],
    html: options.HtmlFile = None,
    markdown: options.MarkdownFile = None,
) -> None:
    """Show a saved result again, or write it as a page."""
    from perfadvisor.report import terminal
    from perfadvisor.report.outputs import Outputs
    from perfadvisor.report.printing import print_result
    from perfadvisor.report.store import read_result

    outputs = Outputs(html=html, markdown=markdown)
    outputs.require_writable(inputs=[file, file / "result.json"])
    result = read_result(file)
    if html or markdown:
        outputs.write_pages(result)
    else:
        print_result(terminal.console(), result)
        terminal.print_warnings(result)
