"""One whole `ladder` command: survey, climb, and save after every rung."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from perfadvisor.attach.conclusion import conclude
from perfadvisor.errors import Failure
from perfadvisor.measure.batch_sizes import at_other_batches
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.cards import Card, describe_stack
from perfadvisor.measure.environment import describe_environment
from perfadvisor.measure.lab import Lab, Survey
from perfadvisor.measure.ladder import SECONDS_TO_COMPILE, Ladder
from perfadvisor.measure.search import Search
from perfadvisor.measure.side import HANG_SECONDS, MIN_SCRIPT_STEPS
from perfadvisor.measure.stats import MIN_PAIRS
from perfadvisor.measure.trials import Trials
from perfadvisor.measure.worker import WorkerFailed
from perfadvisor.report.folder import Folder
from perfadvisor.report.results import Advice, LadderResult, Rung, SearchResult

#: The default budget for each rung that can run, and for the total. Five rungs on two CPU cores
#: then take under 5 minutes, or 8 with several ranks.
SECONDS_PER_RUNG = 52
SECONDS_PER_RUNG_WITH_RANKS = 84
#: A search races most rungs more than once.
SEARCH_FACTOR = 1.5
LAST_LINES = 12


class Listener(Protocol):
    def activity(self, text: str) -> None: ...

    def planned(self, result: LadderResult, budget: Budget) -> None: ...

    def rung_done(self, rung: Rung) -> None: ...


def default_budget(survey: Survey, cards: Sequence[Card], later_races: int = 0) -> float:
    settled = ("unavailable", "in_effect", "failed")
    raced = [c for c in cards if not c.error and not any(map(survey.answers[c.name].get, settled))]
    races = len(raced)
    compiling = SECONDS_TO_COMPILE * sum(card.slow_start for card in raced)
    usual = SECONDS_PER_RUNG if len(survey.statuses) == 1 else SECONDS_PER_RUNG_WITH_RANKS
    least = (MIN_PAIRS + 1) * (survey.start_seconds + 6 * survey.step_seconds)
    return compiling + max(usual, least) * (later_races + (races + 1 if races != 1 else 1.1))


def survey_or_explain(lab: Lab, cards: Sequence[Card], budget: Budget, folder: Folder) -> Survey:
    if budget.strict and lab.host.name == "script":
        lab.patience.first_start_seconds = max(HANG_SECONDS / 2, budget.seconds)
    try:
        return lab.survey([card for card in cards if not card.error])
    except WorkerFailed as failure:
        raise explained(
            failure, lab.host.settings().get("command", "the baseline"), folder
        ) from None


def explained(failure: WorkerFailed, subject: str, folder: Folder) -> Failure:
    message = f"cannot measure {subject}: {failure.cause}"
    if failure.finished_after:
        message += f", and at least {MIN_SCRIPT_STEPS} are needed. Give it more steps or epochs"
    lines = [line for line in failure.output.splitlines() if line.strip()]
    if lines:
        last = "".join(f"\n  | {line[:300]}" for line in lines[-LAST_LINES:])
        log = folder.save_log("baseline", failure.output)
        message += f".\nIts last output (all of it is in {log}):{last}"
    return Failure(message)


@dataclass
class LadderJob:
    lab: Lab
    cards: list[Card]
    folder: Folder
    listener: Listener
    #: What was asked for, stored for --resume.
    asked: dict[str, Any]
    #: The flags that `run` needs for the same training.
    run_arguments: list[str]
    patch_file: Path | None = None
    keep_all: bool = False
    each: bool = False
    search: bool = False
    #: Not on the ladder, but named at its end if they could run.
    others: Sequence[Card] = ()
    #: The stack that is recommended, with its choices.
    winners: list[Card] = field(default_factory=list)
    #: Filled as it goes, so that an interrupted ladder still has its finished rungs.
    result: LadderResult | None = None
    _lab_warnings: list[str] = field(default_factory=list)

    def run(self, budget: Budget, earlier: LadderResult | None = None) -> LadderResult:
        self.listener.activity("starting the baseline")
        survey = survey_or_explain(self.lab, [*self.cards, *self.others], budget, self.folder)
        result = self._first_result(survey)
        if earlier:
            names = {card.name for card in self.cards}
            result.rungs = [earlier.rungs[0], *(r for r in earlier.rungs[1:] if r.name in names)]
            result.warnings += earlier.warnings
            result.invocation = earlier.invocation
        if not budget.strict:
            done = {rung.name for rung in result.rungs[1:]}
            budget.seconds = default_budget(
                survey, [c for c in self.cards if c.name not in done], self.patch_file is not None
            )
            budget.seconds *= SEARCH_FACTOR if self.search else 1
        result.settings["budget"] = round(budget.seconds)
        self.result = result
        self.folder.save(result)
        self.listener.planned(result, budget)
        trials = Trials(survey, self.lab, self.folder.save_log, self.listener.activity)
        result.untried = [card.name for card in self.others if not trials.is_settled(card)]
        arguments = self.cards, trials, budget, self.keep_all, self.each
        ladder = (
            Search(result, *arguments)
            if isinstance(result, SearchResult)
            else Ladder(result, *arguments)
        )
        ladder.later_races = (self.patch_file is not None) + self.search
        ladder.on_rung = self._rung_done
        ladder.climb()
        self.winners = [card for card in ladder.kept() if card.name in result.recommended]
        self._add_flop_shares(result, survey)
        if isinstance(result, SearchResult):
            self.listener.activity("other batch sizes: measuring")
            result.batch_sizes = at_other_batches(self.lab, self.winners, survey.samples_per_step)
        result.command = self._command(result)
        step_ms = result.rungs[0].step_ms
        if (share := result.share_saved()) and result.steps_per_epoch and step_ms:
            result.seconds_saved_per_epoch = result.steps_per_epoch * step_ms * share / 1000
        if self.lab.host.name == "workload":
            result.edits = [
                Advice(optimization=card.name, code=card.edit, caution=card.hurts or None)
                for card in self.winners
                if card.edit
            ]
        else:
            self.listener.activity("the patched script: measuring")
            conclude(
                result,
                self.winners,
                survey,
                self.lab,
                self.patch_file,
                budget.left(),
                budget.strict,
            )
        self._save(result)
        return result

    def _add_flop_shares(self, result: LadderResult, survey: Survey) -> None:
        if not survey.flops:
            return
        self.listener.activity("matrix products: measuring")
        timed = [rung for rung in result.rungs if rung.precision and rung.step_ms]
        rates = self.lab.matmul_rates({rung.precision for rung in timed if rung.precision})
        result.flops_per_step, result.matmul_rates = survey.flops, rates
        for rung in timed:
            if rung.step_ms and (rate := rates.get(rung.precision or "")):
                rung.flop_share = survey.flops / (rung.step_ms / 1000) / rate

    def _save(self, result: LadderResult) -> None:
        # The lab's warnings are about all races so far, so they replace its earlier ones.
        others = [warning for warning in result.warnings if warning not in self._lab_warnings]
        self._lab_warnings = self.lab.warnings()
        result.warnings = list(dict.fromkeys(others + self._lab_warnings))
        self.folder.save(result)

    def _rung_done(self, rung: Rung) -> None:
        assert self.result is not None
        self._save(self.result)
        self.listener.rung_done(rung)

    def _first_result(self, survey: Survey) -> LadderResult:
        host = self.lab.host
        # A first reading, from a few steps. The races replace it.
        baseline = Rung(
            name="baseline",
            verdict="baseline",
            kept=True,
            step_ms=1000 * survey.step_seconds,
            samples_per_second=survey.samples_per_step / survey.step_seconds or None,
        )
        return (SearchResult if self.search else LadderResult)(
            environment=describe_environment(host, survey.statuses, pinned=True),
            settings={
                **host.settings(),
                **describe_stack(self.cards),
                "keep_all": self.keep_all,
                "each": self.each,
                "asked": self.asked,
            },
            header=host.header(survey.statuses[0]),
            steps_per_epoch=survey.statuses[0]["steps_per_epoch"],
            rungs=[baseline],
        )

    def _command(self, result: LadderResult) -> str | None:
        if not result.recommended:
            return None
        # Every file, since a setting among the arguments may be for one that did not win.
        has_settings = any(card.settings for card in self.cards if card not in self.winners)
        files = [
            card.source for card in (self.cards if has_settings else self.winners) if card.is_file
        ]
        words = ["perfadvisor", "run", "--opt", ",".join(card.label for card in self.winners)]
        words += [word for file in files for word in ("--plugin", file)]
        return shlex.join(words + self.run_arguments)
