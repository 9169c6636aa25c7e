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
    from perfadvisor.report.results import CompareResult
    from perfadvisor.report.store import read_result

    outputs = Outputs(html=html, markdown=markdown)
    outputs.refuse_overwriting([file, file / "result.json"])
    outputs.require_writable()
    result = read_result(file)
    if html or markdown:
        outputs.write_pages(result)
    else:
        print_result(terminal.console(), result)
        if not isinstance(result, CompareResult):  # whose caveats are a part of its table
            terminal.print_warnings(result)
