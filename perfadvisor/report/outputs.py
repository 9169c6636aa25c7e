"""Checks and writes the output files named by --json, --html and --markdown."""

import shlex
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from perfadvisor.errors import BadInput
from perfadvisor.files import (
    refuse_named_in,
    refuse_overwriting,
    require_writable,
    write_atomically,
)
from perfadvisor.masking import masked_data
from perfadvisor.results.base import Result

_FLAGS = ("--json", "--html", "--markdown")


def invocation() -> str:
    """Return this command line without its output flags."""
    words, arguments = ["perfadvisor"], iter(sys.argv[1:])
    for word in arguments:
        if word == "--":
            words += [word, *arguments]
        elif word in _FLAGS:
            next(arguments, None)
        elif word.partition("=")[0] not in _FLAGS:
            words.append(word)
    return shlex.join(words).encode(errors="replace").decode()


@dataclass(frozen=True)
class Outputs:
    json: Path | None = None
    html: Path | None = None
    markdown: Path | None = None

    @property
    def paths(self) -> list[Path]:
        return [path for path in (self.json, self.html, self.markdown) if path]

    def refuse_overwriting(self, inputs: Iterable[Path]) -> None:
        if len({path.resolve() for path in self.paths}) < len(self.paths):
            raise BadInput("--json, --html and --markdown each need a file of their own.")
        for path in self.paths:
            refuse_overwriting(path, list(inputs))

    def refuse_named_in(self, command: Sequence[str]) -> None:
        for path in self.paths:
            refuse_named_in(path, command)

    def require_writable(self, inputs: Iterable[Path] = ()) -> None:
        for path in self.paths:
            require_writable(path, list(inputs))

    def write_json(self, result: Result) -> None:
        result.invocation = result.invocation or invocation()
        if self.json:
            write_atomically(self.json, result.to_json())

    def write_pages(self, result: Result) -> None:
        if self.html or self.markdown:
            from perfadvisor.report.formats import to_html, to_markdown
            from perfadvisor.report.pages import build_page

            # Mask secrets first: building the page escapes and shortens text, which would hide them
            # from the masking.
            fields = result.model_dump()
            safe = masked_data(fields)
            page = build_page(result if safe is fields else type(result).model_validate(safe))
            for path, write in ((self.html, to_html), (self.markdown, to_markdown)):
                if path:
                    write_atomically(path, write(page))
                    print(f"Wrote {path}", file=sys.stderr)
