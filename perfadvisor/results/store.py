"""Reads and validates saved results."""

import json
import re
from pathlib import Path

from pydantic import ValidationError

from perfadvisor.errors import BadInput
from perfadvisor.masking import masked_data, remember
from perfadvisor.results import timing, training
from perfadvisor.results.advice import AdviseResult
from perfadvisor.results.base import SCHEMA, Result
from perfadvisor.results.doctor import DoctorResult
from perfadvisor.results.optimize import OptimizeResult
from perfadvisor.results.search import SearchResult
from perfadvisor.results.verify import VerifyResult

MAX_RESULT_BYTES = 100 * 2**20  # an hour of rounds is about 10 MiB
_TYPES: tuple[type[Result], ...] = (
    *(timing.LadderResult, SearchResult, timing.RunResult, timing.CompareResult, AdviseResult),
    *(training.TrainResult, training.ScaleResult, training.ResumeResult, DoctorResult),
    *(VerifyResult, OptimizeResult),
)
KINDS = {model.model_fields["kind"].default: model for model in _TYPES}
_SAVES_MEMORY = re.compile(r"it saves (no|\d+% of the peak) memory")


def _with_goals(result: Result) -> Result:
    """Fill in the rungs' goals, which the first release stored only as words in the reason."""
    for rung in result.rungs if isinstance(result, timing.LadderResult) else ():
        if "goal" not in rung.model_fields_set and _SAVES_MEMORY.search(rung.reason or ""):
            rung.goal = "memory"
    return result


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
        raise BadInput(f"{path} is not valid JSON ({error}). {advice}") from None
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
        raise BadInput(f"{path} is a result of the unknown kind {kind!r}. {advice}")
    # An earlier release stored the command unmasked, so its secrets must be masked here.
    settings = stored["settings"] if isinstance(stored.get("settings"), dict) else {}
    remember(map(str, (stored.get("invocation"), settings.get("command"))))
    try:
        return _with_goals(KINDS[kind].model_validate(masked_data(stored)))
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"]))
        raise BadInput(f"{path} is damaged at {where}: {fault['msg']}. {advice}") from None
