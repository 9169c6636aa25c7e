"""One whole `ladder` command: survey, climb, and save after every rung."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from perfadvisor.errors import Failure
from perfadvisor.measure.cards import Card
from perfadvisor.measure.environment import describe_environment
from perfadvisor.measure.lab import Lab, Survey
from perfadvisor.measure.ladder import Budget, Ladder
from perfadvisor.measure.stats import MIN_PAIRS
from perfadvisor.measure.worker import WorkerFailed
from perfadvisor.report.results import LadderResult, Rung
from perfadvisor.report.store import Folder

#: The default budget for each rung that can run, and for the total. Five rungs on two CPU cores
#: then take under 5 minutes, or 8 with several ranks.
SECONDS_PER_RUNG = 52
SECONDS_PER_RUNG_WITH_RANKS = 84


class Listener(Protocol):
    def activity(self, text: str) -> None: ...

    def planned(self, result: LadderResult, budget: Budget) -> None: ...

    def rung_done(self, rung: Rung) -> None: ...


def default_budget(survey: Survey, cards: Sequence[Card]) -> float:
    answers = [survey.answers[card.name] for card in cards if card.name in survey.answers]
    races = sum(not any(map(a.get, ("unavailable", "in_effect", "failed"))) for a in answers)
    usual = SECONDS_PER_RUNG if len(survey.statuses) == 1 else SECONDS_PER_RUNG_WITH_RANKS
    least = (MIN_PAIRS + 1) * (survey.start_seconds + 6 * survey.step_seconds)
    return max(usual, least) * (races + 1 if races != 1 else 1.1)


def baseline_failure(failure: WorkerFailed, folder: Folder) -> Failure:
    log = folder.save_log("baseline", failure.output)
    return Failure(f"the baseline failed: {failure.cause}. Its output is in {log}")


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
    keep_all: bool = False
    #: Filled as it goes, so that an interrupted ladder still has its finished rungs.
    result: LadderResult | None = None

    def run(self, budget: Budget, earlier: LadderResult | None = None) -> LadderResult:
        self.listener.activity("starting the baseline")
        try:
            survey = self.lab.survey([card for card in self.cards if not card.error])
        except WorkerFailed as failure:
            raise baseline_failure(failure, self.folder) from None
        result = self._first_result(survey)
        if earlier:
            names = {card.name for card in self.cards}
            result.rungs = [earlier.rungs[0], *(r for r in earlier.rungs[1:] if r.name in names)]
            result.warnings += earlier.warnings
        if not budget.strict:
            done = {rung.name for rung in result.rungs[1:]}
            budget.seconds = default_budget(survey, [c for c in self.cards if c.name not in done])
        result.settings["budget"] = round(budget.seconds)
        self.result = result
        self.folder.save(result)
        self.listener.planned(result, budget)
        Ladder(
            result,
            self.cards,
            survey,
            self.lab,
            budget,
            self.keep_all,
            self.folder.save_log,
            self.listener.activity,
            self._rung_done,
        ).climb()
        result.warnings = list(dict.fromkeys(result.warnings + self.lab.warnings()))
        result.command = self._command(result)
        self.folder.save(result)
        return result

    def _rung_done(self, rung: Rung) -> None:
        assert self.result is not None
        self.folder.save(self.result)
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
        return LadderResult(
            environment=describe_environment(host, survey.statuses, pinned=True),
            settings={
                **host.settings(),
                "optimizations": [card.label for card in self.cards],
                "keep_all": self.keep_all,
                "asked": self.asked,
            },
            header=host.header(survey.statuses[0]),
            steps_per_epoch=survey.statuses[0]["steps_per_epoch"],
            rungs=[baseline],
        )

    def _command(self, result: LadderResult) -> str | None:
        if not result.recommended:
            return None
        rungs = [rung for rung in result.rungs[1:] if rung.name in result.recommended]
        files = [c.source for c in self.cards if c.is_file and c.name in result.recommended]
        words = ["perfadvisor", "run", "--opt", ",".join(rung.label for rung in rungs)]
        words += [word for file in files for word in ("--plugin", file)]
        return shlex.join(words + self.run_arguments)
