"""The result of `doctor`."""

from typing import Literal

from pydantic import BaseModel

from perfadvisor.results.base import Result


class Facility(BaseModel):
    name: str
    present: bool
    detail: str


class Clause(BaseModel):
    """The outcome of one clause of the plugin contract, for one plugin."""

    plugin: str
    clause: str
    outcome: Literal["passed", "failed", "skipped"]
    reason: str
    log: str | None = None


class DoctorResult(Result):
    kind: Literal["doctor"] = "doctor"
    ok: bool
    machine: list[Facility]
    checks: list[Clause]
