"""The fields that all results share.

Keys may only be added. Any other change needs a new SCHEMA.
"""

import json
import math
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from perfadvisor.masking import masked_data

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


def _finite(value: Any) -> Any:
    """Return the value with each NaN and infinity replaced by None, since JSON has neither."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class Result(BaseModel):
    model_config = ConfigDict(populate_by_name=True)

    schema_version: int = Field(default=SCHEMA, alias="schema")
    created: str = Field(default_factory=_now)
    #: The command that reproduces this result.
    invocation: str | None = None
    environment: Environment
    settings: dict[str, Any]
    header: dict[str, str] = {}
    warnings: list[str] = []

    def to_json(self) -> str:
        """Return the result as JSON, with secrets masked.

        This avoids pydantic's own writer, which refuses a file name that is not valid UTF-8.
        """
        fields = masked_data(_finite(self.model_dump(by_alias=True)))
        return json.dumps(fields, indent=1, ensure_ascii=False, default=str) + "\n"
