"""What every plugin must do. `doctor` and `perfadvisor.testing` both run this."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from perfadvisor.attach.host import ScriptHost
from perfadvisor.attach.protection import strongest_protection
from perfadvisor.attach.staging import stage
from perfadvisor.errors import Failure
from perfadvisor.measure import cards as selection
from perfadvisor.measure.cards import Card
from perfadvisor.measure.catalog import Catalog
from perfadvisor.measure.host import Host
from perfadvisor.measure.lab import Lab
from perfadvisor.measure.scratch import Scratch
from perfadvisor.measure.trials import Trials
from perfadvisor.measure.worker import Reply, WorkerFailed
from perfadvisor.report.doctor_results import Clause
from perfadvisor.report.results import Rung
from perfadvisor.report.train_tables import describe_divergence
from perfadvisor.train.resume_check import check_resume
from perfadvisor.workload.config import Config
from perfadvisor.workload.host import SAMPLE_MODEL, WorkloadHost

CLAUSES = ("card", "workload", "two ranks", "script", "resume")
_SCRIPT = Path(__file__).parents[1] / "workload/sample_script.py"
#: Long enough for each of the runs to get past its warm-up, when a CUDA graph starts.
_RESUME_STEPS, _CRASH_AT = 30, 21
#: Checks on a GPU mostly wait for imports and compilers, and time nothing, so several run at once.
_CORES_PER_CHECK, _MOST_AT_ONCE = 3, 6


@dataclasses.dataclass
class Contract:
    scratch: Scratch
    catalog: Catalog
    device: str = "auto"
    on_activity: Callable[[str], None] = lambda activity: None
    save_log: Callable[[str, str], str | None] = lambda name, output: None
    #: The host and the statuses of the first baseline that ran.
    seen: tuple[Host, list[Reply]] | None = None
    _unavailable: dict[str, str | None] | None = None

    def check(self, cards: Sequence[Card], clause: str) -> list[Clause]:
        if clause == "card":
            return [_read_card(card) for card in cards]
        cards = [card for card in cards if not card.error]
        if clause == "resume":
            host = self._workload(1, test=True)
            if self._unavailable is None:
                self._run(host, cards, "workload")
            return [self._resume(host, card) for card in cards]
        ranks = 2 if clause == "two ranks" else 1
        host_ = self._script(cards) if clause == "script" else self._workload(ranks)
        return self._run(host_, cards, clause)

    def _stack(self, card: Card) -> list[Card]:
        return selection.select(self.catalog.cards, [card.label])

    def _workload(self, ranks: int, test: bool = False) -> WorkloadHost:
        # With DDP even for one rank, and with a loader worker, so that their options can act.
        asked = {"model": SAMPLE_MODEL, "data": "synthetic", "batch_size": 8 * ranks, "workers": 1}
        config = Config.model_validate({**asked, "gpus": ranks, "device": self.device})
        return WorkloadHost.prepare(config, self.catalog, self.scratch.new_folder(), test)

    def _script(self, cards: Sequence[Card]) -> ScriptHost:
        needed = [each for card in cards for each in self._stack(card)]
        staged = stage(self.scratch.new_folder(), needed)
        command = [sys.executable, "-P", str(_SCRIPT), self.device]
        return ScriptHost(command, staged, self.scratch.folder, strongest_protection(self.scratch))

    def _run(self, host: Host, cards: Sequence[Card], clause: str) -> list[Clause]:
        lab = Lab(self.scratch, host)
        self.on_activity(f"{clause}: starting the baseline")
        try:
            survey = lab.survey(cards)
        except WorkerFailed as failure:
            log = self.save_log("baseline", failure.output)
            raise Failure(f"the baseline does not run: {failure.cause}. Log: {log}") from None
        self.seen = self.seen or (host, survey.statuses)
        if clause == "workload":
            self._unavailable = {name: a.get("unavailable") for name, a in survey.answers.items()}
        trials = Trials(survey, lab, self.save_log, self.on_activity)

        def judge(card: Card) -> Clause:
            if trials.is_settled(card):
                return _from_rung(trials.settled(card), clause)
            choices = survey.answers[card.name].get("choices") or [None]
            card = card.choosing(card.choice or choices[0])
            if isinstance(vetted := trials.vet(card, self._stack(card)[:-1]), Rung):
                return _from_rung(vetted, clause)
            checked = trials.checked[card.name]
            said = "takes effect" if checked.in_effect else "runs (it has no in_effect hook)"
            judgement = checked.judgement
            reason = f"{said}; numerics {judgement.answer}" + f": {judgement.reason}" * bool(
                judgement.reason
            )
            return Clause(plugin=card.name, clause=clause, outcome="passed", reason=reason)

        at_once = min(_MOST_AT_ONCE, self.catalog.cores // _CORES_PER_CHECK)
        if survey.statuses[0]["device"] == "cpu" or at_once < 2:
            return list(map(judge, cards))
        pool = ThreadPoolExecutor(at_once)
        try:
            slowest_first = sorted(cards, key=lambda card: not card.slow_start)
            futures = {card.name: pool.submit(judge, card) for card in slowest_first}
            return [futures[card.name].result() for card in cards]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _resume(self, host: WorkloadHost, card: Card) -> Clause:
        clause = Clause(plugin=card.name, clause="resume", outcome="failed", reason="")
        if reason := (self._unavailable or {}).get(card.name):
            return clause.model_copy(update={"outcome": "skipped", "reason": reason})
        try:
            result = check_resume(
                self.scratch, host, self._stack(card), _RESUME_STEPS, [_CRASH_AT], self.on_activity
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
