"""What the first run of the baseline showed, and what each plugin made of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from perfadvisor.hooks import Edit
from perfadvisor.measure.side import Side
from perfadvisor.measure.turns import Turn
from perfadvisor.process.worker import WorkerFailed
from perfadvisor.protocol import EPOCH_START, Answer, Status
from perfadvisor.results.cards import Card


@dataclass
class Survey:
    statuses: list[Status]
    step_seconds: float
    samples_per_step: float
    start_seconds: float
    #: By optimization: what it said, or how it took the worker down.
    answers: dict[str, Answer] = field(default_factory=dict)
    failures: dict[str, WorkerFailed] = field(default_factory=dict)
    #: Seconds of a step in each phase.
    phases: dict[str, float] = field(default_factory=dict)
    #: Of one rank's step, if they could be counted.
    flops: int | None = None
    matmul_rates: dict[str, float] = field(default_factory=dict)
    #: The start of each later worker, which is shorter if it is forked.
    restart_seconds: float = 0.0
    #: Those that come before the checked steps.
    lead_steps: int = 1
    tokens_per_step: float = 0.0

    @property
    def precision(self) -> str:
        return self.statuses[0].precision

    def take_step_times(self, turns: Sequence[Turn], side: Side) -> None:
        steps, names = sum(t.steps for t in turns), {name for t in turns for name in t.phases}
        self.step_seconds = sum(turn.seconds for turn in turns) / steps
        self.phases = {name: sum(t.phases.get(name, 0.0) for t in turns) / steps for name in names}
        if side.status.steps_per_epoch:
            self.phases[EPOCH_START] = side.per_step(side.epoch_start(first=True) or 0.0)

    def describes(self, statuses: list[Status]) -> bool:
        def facts(ranks: list[Status]) -> list[object]:
            return [(each.device, each.threads, each.loader_workers) for each in ranks]

        return facts(statuses) == facts(self.statuses)

    def loader_is_tight(self, status: Status, step_seconds: float) -> bool:
        """Whether those workers need over half of such a step for the baseline's loading."""
        loading = self.phases.get("data", 0.0) * max(1, self.statuses[0].loader_workers)
        return loading > status.loader_workers * step_seconds / 2 > 0

    def answer(self, card: Card) -> Answer:
        return self.answers.get(card.name, Answer())

    def with_edits(self, cards: list[Card]) -> list[Card]:
        """With the edits that their plugins wrote for this very training, where they did."""
        edited = []
        for card in cards:
            if (own := self.answer(card).edits) is not None:
                card = card.model_copy(update={"patch": [Edit(**each) for each in own]})  # type: ignore[arg-type]
            edited.append(card)
        return edited

    def computes_in(self, card: Card) -> str | None:
        choices = [card.choice, *self.answer(card).choices[:1]]
        return "fp16" if card.computes_in and "fp16" in choices else card.computes_in

    def settles(self, card: Card) -> bool:
        """Then there is nothing to check or to race."""
        answer = self.answer(card)
        return bool(
            card.error or card.name in self.failures or answer.unavailable or answer.in_effect
        )

    def switches(self, card: Card) -> bool:
        # A peak of memory is surer from a process of its own.
        return self.answer(card).switches and card.goal == "speed"

    def lets_others_switch(self, card: Card) -> bool:
        """Another's plugin may capture the step as it first finds it, as a CUDA graph does."""
        return card.is_built_in and not (card.slow_start or self.answer(card).takes_over)
