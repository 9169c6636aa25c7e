"""The results of `ladder`, `run` and `compare`."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from perfadvisor.findings import Where
from perfadvisor.hooks import Goal
from perfadvisor.results.base import Interval, Numerics, Positive, Result, Verdict
from perfadvisor.results.time_split import TimeSplit


class Round(BaseModel):
    """One timed block of the reference and one of the candidate, as mean step times."""

    pair: int
    candidate_first: bool
    reference_ms: Positive
    candidate_ms: Positive
    reference_steps: int
    candidate_steps: int
    #: If the batches differ: the tokens, or else samples, per step. Times are divided by this.
    reference_work: Positive | None = None
    candidate_work: Positive | None = None


class Figures(BaseModel):
    step_ms: Positive | None = None
    samples_per_second: float | None = None
    #: Text tokens per second, without padding.
    tokens_per_second: float | None = None
    #: The time in each phase. A phase that was not observed is absent.
    phases_ms: dict[str, float] | None = None
    peak_memory_bytes: int | None = None
    page_faults_per_step: float | None = None
    warm_up_seconds: float | None = None
    #: For a script: the time from its start or fork to the end of its first step.
    start_seconds: float | None = None
    epoch_start_ms: float | None = None
    precision: str | None = None

    def figures(self) -> "Figures":
        return Figures(**{name: getattr(self, name) for name in Figures.model_fields})


class PhaseSaving(BaseModel):
    """The milliseconds per step that one phase saves, with their 95% interval."""

    phase: str
    ms: float
    low: float
    high: float


class _Outcome(BaseModel):
    name: str
    verdict: Verdict
    kept: bool = False
    reason: str | None = None


class Rung(Figures, _Outcome):
    #: The text after `=` in `--opt workers=4`.
    choice: str | None = None
    detail: str | None = None
    numerics: Numerics | None = None
    #: The speedup over the stack in `on_top_of`.
    speedup: Interval | None = None
    #: The kept rungs that it was added to. `reference` has their figures from the same rounds.
    on_top_of: list[str] = []
    reference: Figures | None = None
    #: The extra start-up time, compared with the stack below.
    one_off_seconds: float | None = None
    #: The number of steps after which that time is won back.
    pays_back_after_steps: int | None = None
    #: The goal by which the rung was judged.
    goal: Goal = "speed"
    #: The memory saved, as a share of the peak of the stack below.
    memory_saved: float | None = None
    #: The step's FLOP/s as a share of this device's matrix multiplication rate at this precision.
    flop_share: float | None = None
    #: Whether it was timed inside one process. A round's `pair` then numbers its group of rounds.
    switched: bool = False
    #: The saving in the phase that it acts on, if that phase was shown to be shorter.
    phase_saving: PhaseSaving | None = None
    #: Whether it is `unavailable` only because it could gain too little. Name it to measure it.
    left_out: bool = False
    #: Whether the batches differ from the baseline's. The speedup is then in samples or tokens/s.
    another_training: bool = False
    log: str | None = None
    rounds: list[Round] = []

    def prepend_reason(self, reason: str) -> None:
        self.reason = "; ".join(filter(None, (reason, self.reason)))

    @property
    def label(self) -> str:
        return self.name if self.choice is None else f"{self.name}={self.choice}"


class Advice(BaseModel):
    """One edit to make to the script. Without a `file`, it is a trainer's option or a recipe."""

    optimization: str
    code: str
    file: str | None = None
    line: int | None = None
    #: The cell, in a notebook. `line` then counts within that cell.
    cell: int | None = None
    in_patch: bool = False
    #: Whether it is one of the script's own options, and so appears in `own_command`.
    in_command: bool = False
    #: Why not to make this edit, if it was tried and did not behave like the measured plugin.
    withheld: str | None = None
    #: Says when the optimization hurts.
    caution: str | None = None

    @property
    def where(self) -> str:
        return str(Where(self.file, self.line or 0, self.cell)) if self.file else ""


class Patch(BaseModel):
    """The patched script, benchmarked against the unchanged script."""

    #: The path of the diff, or of the edited copy if only a notebook is edited.
    file: str
    #: The edited copy of a notebook.
    notebook: str | None = None
    verdict: Verdict | None = None
    speedup: Interval | None = None
    reason: str | None = None
    #: The numerics check of the patched script, against the measured stack or the original.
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
    """A result that ends by telling the user what to change."""

    edits: list[Advice] = []
    patch: Patch | None = None
    #: The script's command, extended by those of its own options that the edits set.
    own_command: str | None = None
    #: The command to run after applying the patch, if usable. Null if nothing is handed over.
    optimized_command: list[str] | None = None
    #: The optimizations that this command turns on through `perfadvisor run` instead of an edit.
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
    #: The rungs that the total covers. It is null in the first release, where it covered all kept.
    total_of: list[str] | None = None
    #: False if the total was not benchmarked itself, but is the product of the rungs' speedups.
    total_is_measured: bool = True
    #: The figures of the baseline and of the final stack, if the total was benchmarked itself.
    total_figures: tuple[Figures, Figures] | None = None
    steps_per_epoch: int | None = None
    #: The number of optimizer steps in the script's whole run, if known.
    total_steps: int | None = None
    seconds_saved_per_epoch: float | None = None
    #: How the script's time was split. Only results of earlier releases have it.
    whole_run: TimeSplit | None = None
    #: The total including start-up, one-off costs and validation, for a script of known length.
    whole_run_speedup: Interval | None = None
    #: The FLOPs of one step on one rank.
    flops_per_step: int | None = None
    #: The device's matrix multiplication rate in FLOP/s, by precision.
    matmul_rates: dict[str, float] = {}
    #: The --budget with which every `unclear` rung would probably get a verdict.
    suggested_budget: int | None = None
    #: The optimizations that could run here but were not tried.
    untried: list[str] = []
    #: The `verify` commands for the recommended stack, and for its patch and options if any.
    verify_commands: list[str] = []
    #: The rungs. The first is named `baseline`.
    rungs: Annotated[list[Rung], Field(min_length=1)]
    total_rounds: list[Round] = []

    def in_total(self) -> list[Rung]:
        names = self.total_of
        if names is None:
            return [rung for rung in self.rungs[1:] if rung.kept]
        return [rung for rung in self.rungs[1:] if rung.name in names]

    def unrecommended_in_total(self) -> list[Rung]:
        return [rung for rung in self.in_total() if rung.name not in self.recommended]

    def share_saved(self) -> float | None:
        """Return the share of a step saved, if the total holds for the recommended stack."""
        holds = self.recommended and all(
            rung.verdict == "no_change" for rung in self.unrecommended_in_total()
        )
        return 1 - 1 / self.total.value if holds and self.total and self.total.value > 1 else None


class RunResult(Result):
    kind: Literal["run"] = "run"
    details: dict[str, str] = {}
    step_ms: Positive
    samples_per_second: float | None
    peak_memory_bytes: int
    parameters: int
    #: The loss of each warm-up step, averaged over the ranks, or null if it was not finite.
    warm_up_losses: list[float | None]
    #: The losses of the steps inside the PROFILE range. Both lists are empty for a script.
    losses: list[float | None]


class CompareRow(BaseModel):
    name: str
    baseline_ms: float | None
    candidate_ms: float | None
    speedup: Interval | None = None
    verdict: Verdict | None = None
    note: str | None = None
    #: Whether it ran in the first result, but fails or changes results in the second.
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
    #: The rung that decides the verdict: the slowest, or else the highest.
    decided_by: str
    rungs: list[CompareRow]
    differences: list[Difference]
    rounds: list[Round] = []
