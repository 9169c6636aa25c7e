"""The result classes of the Python API, which print as text and render in a notebook."""

from typing import Any

from perfadvisor.report.formats import to_html
from perfadvisor.report.pages import build_page
from perfadvisor.report.printing import lines
from perfadvisor.report.terminal import console, show
from perfadvisor.results import advice, timing
from perfadvisor.results.base import Result

_NOT_YET = "No result yet: it is filled in when the `with` block ends, unless profiling fails."


class _Displayed(Result):
    def __str__(self) -> str:
        if "environment" not in vars(self):
            return _NOT_YET
        plain = console()
        with plain.capture() as captured:
            show(lines(self), plain)
        return captured.get()

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return to_html(build_page(self), whole=False) if "environment" in vars(self) else _NOT_YET


class LadderResult(_Displayed, timing.LadderResult):
    """The result of a ladder. It has the fields that `perfadvisor ladder --json` writes."""


class AdviseResult(_Displayed, advice.AdviseResult):
    """The result of a profile. It has the fields that `perfadvisor advise --json` writes."""
