"""Reading saved results."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from perfadvisor.errors import BadInput
from perfadvisor.files import state_folder
from perfadvisor.report.advice import AdviseResult
from perfadvisor.report.base import SCHEMA, Result
from perfadvisor.report.doctor_results import DoctorResult
from perfadvisor.report.folder import Folder
from perfadvisor.report.results import CompareResult, LadderResult, RunResult, SearchResult
from perfadvisor.report.train_results import ResumeResult, ScaleResult, TrainResult

MAX_RESULT_BYTES = 100 * 2**20  # an hour of rounds is about 10 MiB
_TYPES: list[type[Result]] = [
    LadderResult,
    SearchResult,
    RunResult,
    CompareResult,
    AdviseResult,
    TrainResult,
    ScaleResult,
    ResumeResult,
    DoctorResult,
]
KINDS = {each.model_fields["kind"].default: each for each in _TYPES}


def read_result(path: Path) -> Result:
    advice = "Give a result that perfadvisor saved, or wrote with --json."
    try:
        with (path / "result.json" if path.is_dir() else path).open("rb") as file:
            content = file.read(MAX_RESULT_BYTES + 1)
        if len(content) > MAX_RESULT_BYTES:
            raise BadInput(f"{path} is over {MAX_RESULT_BYTES // 2**20} MiB. {advice}")
        stored = json.loads(content)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}. {advice}") from None
    except RecursionError:
        raise BadInput(f"{path} is nested too deeply to be a result. {advice}") from None
    except ValueError as error:
        raise BadInput(f"{path} is not whole JSON ({error}). {advice}") from None
    schema = stored.get("schema") if isinstance(stored, dict) else None
    if not isinstance(schema, int) or schema < 1:
        raise BadInput(f"{path} is not a perfadvisor result: it has no schema number. {advice}")
    if schema > SCHEMA:
        raise BadInput(
            f"{path} has schema {schema}, from a newer perfadvisor; this one reads up to schema "
            f"{SCHEMA}. Upgrade perfadvisor."
        )
    kind = str(stored.get("kind"))
    if kind not in KINDS:
        raise BadInput(f"{path} is a result of the kind {kind!r}. {advice}")
    try:
        return KINDS[kind].model_validate(stored)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"]))
        raise BadInput(f"{path} is damaged at {where}: {fault['msg']}. {advice}") from None


def interrupted_ladders() -> Iterator[tuple[Path, LadderResult]]:
    """Unfinished ladders that nobody is running, the newest first."""
    files = state_folder().glob("*-ladder-*/result.json")
    for file in sorted(files, key=os.path.getmtime, reverse=True):
        try:
            with Folder(file.parent):
                result = read_result(file)
        except (BadInput, OSError):
            continue
        if isinstance(result, LadderResult) and not result.complete:
            yield file.parent, result
