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
from perfadvisor.measure import budget, interference, runner, timed_worker
from perfadvisor.measure.benchmark import ab_benchmark, cross_process, in_process
from perfadvisor.measure.ladder.ladder import Ladder
from perfadvisor.optimize import trials as brief_trials
from perfadvisor.optimize.candidates import shortlist
from perfadvisor.optimize.pipeline import Pipeline
from perfadvisor.optimize.proving import Prover
from perfadvisor.process.worker import OutOfTime, WorkerFailed
from perfadvisor.protocol import Answer, BlockTiming, CheckReport, Distance, Fault, Status
from perfadvisor.results.timing import LadderResult, Rung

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
    #: The shares of a step.
    phases: dict = field(default_factory=lambda: {"data": 0.8, "backward": 0.2})


@dataclass
class World:
    """A plugin's summary may say how it misbehaves: see `Worker`."""

    #: A factor on the step time for each group of names that is all on.
    effects: dict = field(default_factory=dict)
    #: How far a stack's processes differ from each other, if it has one of these names.
    spread: dict = field(default_factory=dict)
    most_workers: int = 99
    #: The names of those that can be switched.
    switchable: set = frozenset()
    #: A factor on the step time that holds only inside one process, and one for each minute passed.
    illusions: dict = field(default_factory=dict)
    drift: float = 1.0
    #: The pace of a loader with workers, which only a block from an empty queue shows.
    loader_seconds: float = 0.0
    #: What the first block from that time on takes besides its steps.
    stall_seconds: float = 0.0
    stall_time: float = 0.0
    #: Every so many steps of a worker, one takes these seconds more.
    rollouts: tuple = (1, 0.0)
    busy_cores: float = 0.0
    start_seconds: float = START_SECONDS
    rates: dict = field(default_factory=dict)
    in_process: list = field(default_factory=list)
    now: float = 0.0
    alive: set = field(default_factory=set)
    benchmarks: list = field(default_factory=list)
    checks: list = field(default_factory=list)
    starts: collections.Counter = field(default_factory=collections.Counter)

    def factor(self, names):
        return math.prod(f for group, f in self.effects.items() if set(group) <= set(names))

    @contextlib.contextmanager
    def runner(self, target=None):
        world, clock = self, types.SimpleNamespace(monotonic=lambda: self.now, process_time=float)

        class Recording(runner.Runner):
            def _check(self, stack, *more):
                world.checks.append(_names(stack))
                return super()._check(stack, *more)

            def benchmark_in_process(self, reference, candidate, *more):
                if outcome := super().benchmark_in_process(reference, candidate, *more):
                    world.in_process.append((_names(reference), _names(candidate)))
                return outcome

            def benchmark_cross_process(self, reference, candidate, *more):
                world.benchmarks.append((_names(reference), _names(candidate)))
                return super().benchmark_cross_process(reference, candidate, *more)

        with contextlib.ExitStack() as patches:
            for module in (
                budget,
                cross_process,
                interference,
                ab_benchmark,
                runner,
                in_process,
                timed_worker,
                brief_trials,
            ):
                patches.enter_context(mock.patch.object(module, "time", clock))
            patches.enter_context(mock.patch.object(runner, "Worker", Worker))
            patches.enter_context(
                mock.patch.object(
                    interference, "_machine_cpu_seconds", lambda: self.now * self.busy_cores
                )
            )
            # In place of the scratch space, so that each worker is given the world.
            yield Recording(self, target or Target())
        assert not self.alive

    def new_folder(self):
        return Path("unused")

    def climb(self, plugins, seconds=600, done=(), target=None, **options):
        """With `seconds=None`, the user gave no budget."""
        rungs = [Rung(name="baseline", verdict="baseline", kept=True), *done]
        self.result = LadderResult(environment=ENVIRONMENT, settings={}, rungs=rungs)
        with self.runner(target) as running:
            self.plugins = {plugin.name: plugin for plugin in plugins}
            allowed = budget.Budget(seconds or 0, strict=seconds is not None)
            discovery = running.discover(plugins, allowed)
            ladder = Ladder(self.result, plugins, running, discovery, allowed, **options)
            self.announced = self.now + ladder.scheduler.seconds_left()
            ladder.climb()
        return self.result

    def optimize(self, plugins, seconds=1000, is_thorough=True, steps=None):
        """Returns the pipeline, with every plugin as a usual one."""
        with self.runner() as running:
            self.plugins = {plugin.name: plugin for plugin in plugins}
            allowed = budget.Budget(seconds, strict=True)
            discovery = running.discover(plugins, allowed)
            prover = Prover(running, discovery, False, steps, lambda _: None)
            pipeline = Pipeline(prover, plugins, allowed, lambda _: None, is_thorough)
            with contextlib.suppress(OutOfTime):
                pipeline.run(shortlist(plugins, self.plugins, (), discovery, [], steps).candidates)
            running.close_idle_worker()
        return pipeline


def _names(stack):
    return [plugin.name for plugin in stack]


class Worker:
    processes = types.SimpleNamespace(parts=None, cpu_seconds=float, has_ended=bool)

    def __init__(self, world, target, stack, mode, deadline):
        self.world, self.target, self.stack = world, target, list(stack)
        self.steps_taken, self.deadline = target.steps_before_ready, deadline
        self.fixed = names = _names(stack)
        self.batch = target.batch * (float(stack[0].choice) if "batch_factor" in names else 1)
        self.spread, self.has_compiled = 1.0, False
        world.alive.add(self)
        if not mode.checking:
            world.starts[tuple(names)] += 1
            spread = max((world.spread.get(name, 0) for name in names[-1:]), default=0)
            self.spread = 1 + spread * (world.starts[tuple(names)] % 3 - 1)

    @property
    def kinds(self):
        return [plugin.summary for plugin in self.stack]

    @property
    def seconds(self):
        world, names = self.world, _names(self.stack)
        illusion = math.prod(world.illusions.get(n, 1) for n in names if n not in self.fixed)
        machine = world.drift ** (world.now / 60)
        return self.target.seconds * world.factor(names) * self.spread * illusion * machine

    def __enter__(self):
        return self

    def close(self, *_):
        self.world.alive.discard(self)

    __exit__ = close

    def _wait(self, seconds):
        if self.world.now + seconds > self.deadline:
            self.world.now = max(self.world.now, self.deadline + 0.01)
            raise OutOfTime
        self.world.now += seconds

    def _fail(self, kind, text):
        raise WorkerFailed(Fault(kind, text), self.stack, "its log")

    def wait_until_ready(self, seconds):
        self._wait(self.world.start_seconds)
        if len(self.world.alive) > self.world.most_workers or self.batch > 8 * self.target.ranks:
            self._fail("out_of_memory", "no room")
        if "crash" in self.kinds or self.target.fails:
            self._fail("error", "it crashed")
        if "modern" in self.kinds:
            self._fail("needs_newer", "it needs a newer torch")

    def ask(self, request, seconds):
        if isinstance(request, protocol.RunBlock):
            return self._run_block(request)
        return [self._answer(request)] * self.target.ranks

    def _run_block(self, block):
        if "crash" in self.kinds:
            self._fail("error", "it crashed")
        compiles = any(plugin.slow_start for plugin in self.stack) and not self.has_compiled
        self.has_compiled |= compiles
        took = block.steps * self.seconds + COMPILE_SECONDS * compiles
        every, extra = self.world.rollouts
        first = self.steps_taken + block.lead_in
        took += extra * sum(step % every == 0 for step in range(first, first + block.steps))
        if self.world.now >= self.world.stall_time:
            took, self.world.stall_seconds = took + self.world.stall_seconds, 0.0
        starving = (
            block.empties_queue * block.steps * max(0, self.world.loader_seconds - self.seconds)
        )
        self._wait(took + starving + block.lead_in * self.seconds)
        samples, readings = round(block.steps * self.batch / self.target.ranks), []
        for rank in range(self.target.ranks):
            waiting = took * self.target.lag * (rank + 1 < self.target.ranks)
            phases = {name: share * took for name, share in self.target.phases.items()}
            phases |= {"data": phases["data"] - waiting + starving, "all_reduce": waiting}
            readings.append(BlockTiming(took + starving, phases, samples=samples))
        return readings

    def _answer(self, request):
        if isinstance(request, protocol.AskPlugin):
            kind = self.world.plugins[request.plugin.location].summary
            switches = request.plugin.location in self.world.switchable
            choices = ["2", "4", "8", "16"] if kind == "loader" else []
            unavailable = "no GPU" if kind == "missing" else None
            return Answer(unavailable, kind == "on", choices, switches=switches)
        if isinstance(request, protocol.CheckSteps):
            size = 0.5 if "wrong" in self.kinds or self.kinds.count("clash") > 1 else 1.0
            step = [Distance("update", 0, "", "w", 1.0, size=100, actual=size, error=1 - size)]
            report = CheckReport([step] * 2, [False] * 2, True, [1], [1], {}, "fp32", request.noise)
            report.in_effect = [kind != "idle" for kind in self.kinds]
            report.details = [None] * len(self.stack)
            return report
        if isinstance(request, protocol.MeasureMatmul) and request.precision in self.world.rates:
            return self.world.rates[request.precision]
        if isinstance(request, protocol.CountFlops | protocol.MeasureMatmul):
            return 10**9
        nothing = [None] * len(self.stack)
        status = Status("cpu", "3.11", "2.14", details=nothing, preempted=nothing)
        status.loader_workers = status.prefetch_factor = 2 * bool(self.world.loader_seconds)
        for plugin in (plugin for plugin in self.stack if plugin.summary == "loader"):
            status.loader_workers = int(plugin.choice)
        status.finite = "diverges" not in self.kinds
        status.memory_bytes = 60 if "thrifty" in self.kinds else 100
        return status
