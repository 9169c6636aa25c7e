"""What every plugin must do. `doctor` and `perfadvisor.testing` both run this."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from perfadvisor.errors import Failure
from perfadvisor.measure.policy.trials import Trials
from perfadvisor.measure.runner import Runner
from perfadvisor.process.scratch import Scratch
from perfadvisor.process.target import Target
from perfadvisor.process.worker import WorkerFailed
from perfadvisor.protocol import Status
from perfadvisor.registry import selection
from perfadvisor.registry.catalog import Catalog
from perfadvisor.report.train_tables import describe_divergence
from perfadvisor.results.cards import Card
from perfadvisor.results.doctor import Clause
from perfadvisor.results.races import Rung
from perfadvisor.script.outside import Network
from perfadvisor.script.protection import strongest_protection
from perfadvisor.script.staging import stage
from perfadvisor.script.target import ScriptTarget
from perfadvisor.trainer.resume_check import check_resume
from perfadvisor.workload.config import Config
from perfadvisor.workload.target import SAMPLE_MODEL, WorkloadTarget

CLAUSES = ("card", "workload", "two ranks", "script", "resume")
_SCRIPT = Path(__file__).with_name("sample_script.py")
#: The steps, and the crash. Each run gets past its warm-up, when a CUDA graph starts.
_RESUME = 30, (21,)
#: Checks on a GPU mostly wait for imports and compilers, and time nothing, so several run at once.
_CORES_PER_CHECK, _MOST_AT_ONCE = 3, 6


@dataclasses.dataclass
class Contract:
    scratch: Scratch
    catalog: Catalog
    device: str = "auto"
    on_activity: Callable[[str], None] = lambda activity: None
    save_log: Callable[[str, str], str | None] = lambda name, output: None
    #: The target and the statuses of the first baseline that ran.
    seen: tuple[Target, list[Status]] | None = None
    _unavailable: dict[str, str | None] | None = None

    def check(self, cards: Sequence[Card], clause: str) -> list[Clause]:
        if clause == "card":
            return [_read_card(card) for card in cards]
        cards = [card for card in cards if not card.error]
        if clause == "resume":
            target = self._workload(1, test=True)
            if self._unavailable is None:
                self._run(target, cards, "workload")
            return [self._resume(target, card) for card in cards]
        if clause == "script":
            cards = [card.within("script") for card in cards]
            return self._run(self._script(cards), cards, clause)
        return self._run(self._workload(2 if clause == "two ranks" else 1), cards, clause)

    def _stack(self, card: Card) -> list[Card]:
        known = [card if each.name == card.name else each for each in self.catalog.cards]
        return selection.select(known, [card.label])

    def _workload(self, ranks: int, test: bool = False) -> WorkloadTarget:
        # With DDP even for one rank, and with a loader worker, so that their options can act.
        asked = {"model": SAMPLE_MODEL, "data": "synthetic", "batch_size": 8 * ranks, "workers": 1}
        config = Config.model_validate({**asked, "gpus": ranks, "device": self.device})
        return WorkloadTarget.prepare(config, self.catalog.machine, self.scratch.new_folder(), test)

    def _script(self, cards: Sequence[Card]) -> ScriptTarget:
        needed = [each for card in cards for each in self._stack(card)]
        staged = stage(self.scratch.new_folder(), needed)
        command = [sys.executable, "-P", str(_SCRIPT), self.device]
        protection = strongest_protection(self.scratch)
        network = Network(protection.why_no_closing)
        return ScriptTarget(command, staged, self.scratch.folder, protection, network=network)

    def _run(self, target: Target, cards: Sequence[Card], clause: str) -> list[Clause]:
        runner = Runner(self.scratch, target)
        self.on_activity(f"{clause}: starting the baseline")
        try:
            survey = runner.survey(cards)
        except WorkerFailed as failure:
            log = self.save_log("baseline", failure.output)
            raise Failure(f"the baseline does not run: {failure}. Log: {log}") from None
        self.seen = self.seen or (target, survey.statuses)
        if clause == "workload":
            self._unavailable = {name: a.unavailable for name, a in survey.answers.items()}
        trials = Trials(survey, runner, self.save_log, self.on_activity)

        def judge(card: Card) -> Clause:
            if survey.settles(card):
                return _from_rung(trials.settled(card), clause)
            card = card.choosing(card.choice or next(iter(survey.answer(card).choices), None))
            if isinstance(vetted := trials.vet(card, self._stack(card)[:-1]), Rung):
                return _from_rung(vetted, clause)
            checked = trials.checked[card.name]
            said = "takes effect" if checked.in_effect else "runs (it has no in_effect hook)"
            judgement = checked.judgement
            reason = ": ".join(
                filter(None, (f"{said}; numerics {judgement.answer}", judgement.reason))
            )
            return Clause(plugin=card.name, clause=clause, outcome="passed", reason=reason)

        at_once = min(_MOST_AT_ONCE, self.catalog.machine.cores // _CORES_PER_CHECK)
        if survey.statuses[0].device == "cpu" or at_once < 2:
            return list(map(judge, cards))
        pool = ThreadPoolExecutor(at_once)
        try:
            slowest_first = sorted(cards, key=lambda card: not card.slow_start)
            futures = {card.name: pool.submit(judge, card) for card in slowest_first}
            return [futures[card.name].result() for card in cards]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _resume(self, target: WorkloadTarget, card: Card) -> Clause:
        clause = Clause(plugin=card.name, clause="resume", outcome="failed", reason="")
        if reason := (self._unavailable or {}).get(card.name):
            return clause.model_copy(update={"outcome": "skipped", "reason": reason})
        try:
            result = check_resume(
                self.scratch, target, self._stack(card), *_RESUME, self.on_activity
            )
        except Failure as failure:
            return clause.model_copy(update={"reason": str(failure)})
        if result.identical:
            clause.outcome, clause.reason = "passed", "the same weights as an unbroken run"
        elif result.warnings:  # as when cuDNN's autotuning picks other algorithms
            clause.outcome, clause.reason = "skipped", result.warnings[0]
        else:
            clause.reason = f"it differs {describe_divergence(result)}; see perfadvisor_save_state"
        return clause


def _read_card(card: Card) -> Clause:
    fault = card.error or ("" if card.summary.strip() else "its summary is empty")
    outcome = "failed" if fault else "passed"
    return Clause.model_validate(
        {"plugin": card.name, "clause": "card", "outcome": outcome, "reason": fault or card.summary}
    )


def _from_rung(rung: Rung, clause: str) -> Clause:
    # An `unavailable` rung that has numerics was applied, and did not take effect.
    is_excused = rung.verdict in ("unavailable", "already_on") and rung.numerics is None
    return Clause(
        plugin=rung.name,
        clause=clause,
        outcome="skipped" if is_excused else "failed",
        reason=rung.reason or "",
        log=rung.log,
    )
