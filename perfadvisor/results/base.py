"""What all results share. Keys are only ever added; anything else needs a new SCHEMA."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

SCHEMA = 1

Verdict = Literal[
    "baseline",
    "faster",
    "slower",
    "no_change",
    "unclear",
    "unavailable",
    "already_on",
    "failed",
    "changes_results",
]
Numerics = Literal["same", "differs", "unclear"]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Interval(BaseModel):
    """A speedup with its 95% interval. Above 1 is faster."""

    value: Positive
    low: float
    high: float


class Environment(BaseModel):
    device: Literal["cpu", "cuda"]
    ranks: int
    backend: str | None = None
    placement: str = ""
    gpus: list[str] = []
    cpu: str = ""
    cores: int = 0
    threads: int = 0
    allocator: Literal["pinned", "default"] = "default"
    system: str = ""
    python: str = ""
    torch: str = ""
    cuda: str | None = None
    cudnn: int | None = None
    perfadvisor: str = ""


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class Result(BaseModel):
    model_config = ConfigDict(populate_by_name=True, ser_json_inf_nan="null")

    schema_version: int = Field(default=SCHEMA, alias="schema")
    created: str = Field(default_factory=_now)
    #: The command that repeats it.
    invocation: str | None = None
    environment: Environment
    settings: dict[str, Any]
    header: dict[str, str] = {}
    warnings: list[str] = []

    def to_json(self) -> str:
        return self.model_dump_json(by_alias=True, indent=1) + "\n"
