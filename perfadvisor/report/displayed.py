"""The results that the Python API returns, which print themselves and show in a notebook."""

from typing import Any

from perfadvisor.report.formats import to_html
from perfadvisor.report.pages import build_page
from perfadvisor.report.printing import lines
from perfadvisor.report.terminal import console, show
from perfadvisor.results import advice, timing
from perfadvisor.results.base import Result

_NOT_YET = "No result yet: it is filled when its block has ended, unless something went wrong."


class _Displayed(Result):
    def __str__(self) -> str:
        if "environment" not in vars(self):
            return _NOT_YET
        with (plain := console()).capture() as captured:
            show(lines(self), plain)
        return captured.get()

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return to_html(build_page(self), whole=False) if "environment" in vars(self) else _NOT_YET


class LadderResult(_Displayed, timing.LadderResult):
    """What `perfadvisor ladder --json` writes."""


class AdviseResult(_Displayed, advice.AdviseResult):
    """What `perfadvisor advise --json` writes."""
