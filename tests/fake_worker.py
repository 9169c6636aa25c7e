"""Workers that only answer, on a simulated clock: all above them is the real thing."""

import collections
import contextlib
import math
import types
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

from helpers import ENVIRONMENT

from perfadvisor import protocol
from perfadvisor.measure import budget, costs, interference, race, runner, side, trials
from perfadvisor.measure.policy.ladder import Ladder
from perfadvisor.measure.policy.search import Search
from perfadvisor.process.worker import WorkerFailed
from perfadvisor.protocol import Answer, CheckReport, Distance, Fault, Reading, Status
from perfadvisor.results.races import LadderResult, Rung, SearchResult

STEP_SECONDS, START_SECONDS, COMPILE_SECONDS = 0.1, 1.0, 8.0


@dataclass
class Target:
    ranks: int = 1
    seconds: float = STEP_SECONDS
    batch: int = 4
    #: The share of a step that the last rank works alone, while the others wait.
    lag: float = 0.0
    fails: bool = False
    kind: str = "workload"
    steps_before_ready: int = 0


@dataclass
class World:
    """A card's summary may say how it misbehaves: see `Worker`."""

    #: A factor on the step time for each group of names that is all on.
    effects: dict = field(default_factory=dict)
    #: How far a stack's processes differ from each other, if it has one of these names.
    luck: dict = field(default_factory=dict)
    most_workers: int = 99
    now: float = 0.0
    alive: set = field(default_factory=set)
    races: list = field(default_factory=list)
    checks: list = field(default_factory=list)
    starts: collections.Counter = field(default_factory=collections.Counter)

    def factor(self, names):
        return math.prod(f for group, f in self.effects.items() if set(group) <= set(names))

    @contextlib.contextmanager
    def runner(self, target=None):
        world, clock = self, types.SimpleNamespace(monotonic=lambda: self.now, process_time=float)

        class Recording(runner.Runner):
            def check(self, stack):
                world.checks.append(_names(stack))
                return super().check(stack)

            def race(self, reference, candidate, *more):
                world.races.append((_names(reference), _names(candidate)))
                return super().race(reference, candidate, *more)

        with contextlib.ExitStack() as patches:
            for module in (budget, interference, race, runner, side, trials):
                patches.enter_context(mock.patch.object(module, "time", clock))
            for module in (costs, runner):
                patches.enter_context(mock.patch.object(module, "Worker", Worker))
            patches.enter_context(mock.patch.object(interference, "_machine_cpu_seconds", float))
            # In place of the scratch space, so that each worker is given the world.
            yield Recording(self, target or Target())
        assert not self.alive

    def new_folder(self):
        return Path("unused")

    def climb(self, cards, policy=Ladder, seconds=600, done=(), **options):
        kind = SearchResult if policy is Search else LadderResult
        rungs = [Rung(name="baseline", verdict="baseline", kept=True), *done]
        result = kind(environment=ENVIRONMENT, settings={}, rungs=rungs)
        with self.runner() as running:
            self.cards = {card.name: card for card in cards}
            on_trial = trials.Trials(running.survey(cards), running)
            policy(result, cards, on_trial, budget.Budget(seconds, strict=True), **options).climb()
        return result


def _names(stack):
    return [card.name for card in stack]


class Worker:
    processes = types.SimpleNamespace(cpu_seconds=float, has_ended=bool)

    def __init__(self, world, target, stack, mode):
        self.world, self.target, self.stack = world, target, list(stack)
        self.steps_before_ready = target.steps_before_ready
        self.kinds, names = [card.summary for card in stack], _names(stack)
        self.seconds = target.seconds * world.factor(names)
        self.batch = target.batch * (float(stack[0].choice) if "batch_factor" in names else 1)
        self.first = COMPILE_SECONDS * any(card.slow_start for card in stack)
        if not mode.checking:
            world.starts[tuple(names)] += 1
            luck = max((world.luck.get(name, 0) for name in names[-1:]), default=0)
            self.seconds *= 1 + luck * (world.starts[tuple(names)] % 3 - 1)

    def __enter__(self):
        self.world.alive.add(self)
        return self

    def __exit__(self, *_):
        self.world.alive.discard(self)

    def _fail(self, kind, text):
        raise WorkerFailed(Fault(kind, text), self.stack, "its log")

    def wait_until_ready(self, seconds):
        self.world.now += START_SECONDS
        if len(self.world.alive) > self.world.most_workers or self.batch > 8 * self.target.ranks:
            self._fail("out_of_memory", "no room")
        if "crash" in self.kinds or self.target.fails:
            self._fail("error", "it crashed")
        if "modern" in self.kinds:
            self._fail("needs_newer", "it needs a newer torch")

    def ask(self, request, seconds):
        if isinstance(request, protocol.TakeTurn):
            return self._turn(request)
        return [self._answer(request)] * self.target.ranks

    def _turn(self, turn):
        took, self.first = turn.steps * self.seconds + self.first, 0
        self.world.now += took + turn.lead_in * self.seconds
        samples, readings = round(turn.steps * self.batch / self.target.ranks), []
        for rank in range(self.target.ranks):
            waiting = took * self.target.lag * (rank + 1 < self.target.ranks)
            phases = {"data": 0.8 * took - waiting, "backward": 0.2 * took, "all_reduce": waiting}
            readings.append(Reading(took, phases, samples=samples))
        return readings

    def _answer(self, request):
        if isinstance(request, protocol.AskPlugin):
            kind = self.world.cards[request.plugin.location].summary
            return Answer("no GPU" if kind == "missing" else None, in_effect=kind == "on")
        if isinstance(request, protocol.CheckSteps):
            size = 0.5 if "wrong" in self.kinds or self.kinds.count("clash") > 1 else 1.0
            step = [Distance("update", 0, "", "w", 1.0, size=100, actual=size, error=1 - size)]
            report = CheckReport([step] * 2, [False] * 2, True, [1], [1], {}, "fp32", request.noise)
            report.in_effect = [kind != "idle" for kind in self.kinds]
            report.details = [None] * len(self.stack)
            return report
        if isinstance(request, protocol.CountFlops | protocol.MeasureMatmul):
            return 10**9
        nothing = [None] * len(self.stack)
        status = Status("cpu", "3.11", "2.14", details=nothing, preempted=nothing)
        status.finite = "diverges" not in self.kinds
        status.memory_bytes = 60 if "thrifty" in self.kinds else 100
        return status
