"""The results of `ladder`, `run` and `compare`."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from perfadvisor.findings import Where
from perfadvisor.hooks import Goal
from perfadvisor.results.base import Interval, Numerics, Positive, Result, Verdict
from perfadvisor.results.time_split import TimeSplit


class Round(BaseModel):
    """One turn of each side, as mean step times."""

    pair: int
    candidate_first: bool
    reference_ms: Positive
    candidate_ms: Positive
    reference_steps: int
    candidate_steps: int
    #: Where the sides' batches differ: the tokens or else the samples in a step, by which the
    #: times are divided.
    reference_work: Positive | None = None
    candidate_work: Positive | None = None


class Figures(BaseModel):
    step_ms: Positive | None = None
    samples_per_second: float | None = None
    #: Of a text, without its padding.
    tokens_per_second: float | None = None
    #: A phase that was not observed is absent.
    phases_ms: dict[str, float] | None = None
    peak_memory_bytes: int | None = None
    page_faults_per_step: float | None = None
    warm_up_seconds: float | None = None
    #: Of a script: from its start, or its fork, to the end of its first step.
    start_seconds: float | None = None
    epoch_start_ms: float | None = None
    precision: str | None = None

    def figures(self) -> "Figures":
        return Figures(**{name: getattr(self, name) for name in Figures.model_fields})


class PhaseSaving(BaseModel):
    """Milliseconds a step, with their 95% interval."""

    phase: str
    ms: float
    low: float
    high: float


class _Ruling(BaseModel):
    name: str
    verdict: Verdict
    kept: bool = False
    reason: str | None = None


class Rung(Figures, _Ruling):
    #: The text after `=` in `--opt workers=4`.
    choice: str | None = None
    detail: str | None = None
    numerics: Numerics | None = None
    #: Against the rungs `on_top_of`.
    speedup: Interval | None = None
    #: The kept rungs that it was measured on and against, and their figures in the same rounds.
    on_top_of: list[str] = []
    reference: Figures | None = None
    #: What its start costs beyond that of the stack below, and the steps that win this back.
    one_off_seconds: float | None = None
    pays_back_after_steps: int | None = None
    #: What it was judged by.
    goal: Goal = "speed"
    #: A share of the peak of the stack below.
    memory_saved: float | None = None
    #: The step's FLOP/s over this device's rate for matrix products at the rung's precision.
    flop_share: float | None = None
    #: It was timed inside one process. The `pair` of a round is then its block.
    switched: bool = False
    #: Of the phase that it acts on, if that was shown to be shorter.
    phase_saving: PhaseSaving | None = None
    #: It is `unavailable` only because it could not gain enough here. Name it to have it measured.
    left_out: bool = False
    #: Its batches are not the baseline's, so its speedup is in tokens or samples a second.
    another_training: bool = False
    log: str | None = None
    rounds: list[Round] = []

    def prepend_reason(self, reason: str) -> None:
        self.reason = "; ".join(filter(None, (reason, self.reason)))

    @property
    def label(self) -> str:
        return self.name if self.choice is None else f"{self.name}={self.choice}"


class Advice(BaseModel):
    """One thing to write into the script. Without a file, it is a trainer's option or a recipe."""

    optimization: str
    code: str
    file: str | None = None
    line: int | None = None
    #: Of a notebook. The line is then within it.
    cell: int | None = None
    in_patch: bool = False
    #: It is an option of the script's own, and is in `own_command`.
    in_command: bool = False
    #: Why this edit is not to be made: it was tried, and did not do what was measured.
    withheld: str | None = None
    #: When the optimization hurts.
    caution: str | None = None

    @property
    def where(self) -> str:
        return str(Where(self.file, self.line or 0, self.cell)) if self.file else ""


class Patch(BaseModel):
    """The patched script, raced against the script as it stands."""

    #: The diff or, if only a notebook is edited, its copy.
    file: str
    #: The edited copy of a notebook.
    notebook: str | None = None
    verdict: Verdict | None = None
    speedup: Interval | None = None
    reason: str | None = None
    #: Of the patched script, against the stack that was measured.
    numerics: Numerics | None = None
    rounds: list[Round] = []

    @property
    def diff(self) -> str | None:
        return None if self.file == self.notebook else self.file

    @property
    def is_rejected(self) -> bool:
        return self.verdict in ("failed", "changes_results", "slower")

    @property
    def is_usable(self) -> bool:
        return bool(self.verdict or self.numerics) and not self.is_rejected


class HandedOver(Result):
    """A result that ends with what to do."""

    edits: list[Advice] = []
    patch: Patch | None = None
    #: The script's command, with those of its own options that the edits set.
    own_command: str | None = None
    #: What to run once the patch, if it is usable, is applied. None if nothing is handed over.
    optimized_command: list[str] | None = None
    #: The optimizations that this command turns on with `perfadvisor run`, and not by an edit.
    left_to_run: list[str] = []
    #: The SHA-256 of each of the user's modules, configs and plugin files that took part.
    sources: dict[str, str] = {}


class LadderResult(HandedOver):
    kind: Literal["ladder"] = "ladder"
    complete: bool = False
    recommended: list[str] = []
    command: str | None = None
    total: Interval | None = None
    total_verdict: Verdict | None = None
    total_reason: str | None = None
    total_numerics: Numerics | None = None
    #: The rungs that the total is of. In the first release it was of all that were kept.
    total_of: list[str] | None = None
    #: False if the total is only the product of the rungs' speedups, with no race of its own.
    total_is_measured: bool = True
    #: The baseline's figures and the final stack's, when the total had a race of its own.
    total_figures: tuple[Figures, Figures] | None = None
    steps_per_epoch: int | None = None
    #: A script's optimizer steps in its whole run, if they are known.
    total_steps: int | None = None
    seconds_saved_per_epoch: float | None = None
    #: How a script's time was split. Only results of earlier releases have it.
    whole_run: TimeSplit | None = None
    #: Of a script whose length is known: the total, with start-up, one-off costs and validation.
    whole_run_speedup: Interval | None = None
    #: For each rank. The rates are FLOP/s, by precision.
    flops_per_step: int | None = None
    matmul_rates: dict[str, float] = {}
    #: The --budget under which every `unclear` rung would likely be settled.
    suggested_budget: int | None = None
    #: Optimizations that could run here, and were not tried.
    untried: list[str] = []
    #: The longer proof: of what is recommended and, if there are any, of its patch and options.
    verify_commands: list[str] = []
    #: The first is named `baseline`.
    rungs: Annotated[list[Rung], Field(min_length=1)]
    total_rounds: list[Round] = []

    def in_total(self) -> list[Rung]:
        names = self.total_of
        return [r for r in self.rungs[1:] if (r.kept if names is None else r.name in names)]

    def unrecommended_in_total(self) -> list[Rung]:
        """A part of the total, but not recommended."""
        return [rung for rung in self.in_total() if rung.name not in self.recommended]

    def share_saved(self) -> float | None:
        """Of a step, if the total can stand for the recommended stack."""
        stands = self.recommended and all(
            r.verdict == "no_change" for r in self.unrecommended_in_total()
        )
        return 1 - 1 / self.total.value if stands and self.total and self.total.value > 1 else None


class RunResult(Result):
    kind: Literal["run"] = "run"
    details: dict[str, str] = {}
    step_ms: Positive
    samples_per_second: float | None
    peak_memory_bytes: int
    parameters: int
    #: The mean over the ranks for each step; None where it was not finite.
    warm_up_losses: list[float | None]
    #: Those inside PROFILE. Both lists are empty for a script.
    losses: list[float | None]


class CompareRow(BaseModel):
    name: str
    baseline_ms: float | None
    candidate_ms: float | None
    speedup: Interval | None = None
    verdict: Verdict | None = None
    note: str | None = None
    #: It ran in the first result, and fails or changes results in the second.
    broken: bool = False

    @property
    def slowdown_percent(self) -> float:
        return 100 * (1 / self.speedup.value - 1) if self.speedup else 0.0


class Difference(BaseModel):
    name: str
    baseline: Any
    candidate: Any


class CompareResult(Result):
    kind: Literal["compare"] = "compare"
    verdict: Verdict
    speedup: Interval
    #: The rung that the verdict is of: the slowest, or else the highest.
    decided_by: str
    rungs: list[CompareRow]
    differences: list[Difference]
    rounds: list[Round] = []
