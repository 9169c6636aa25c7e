"""Builds one stack from the shortlist, within the time that proving it leaves over."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from perfadvisor.optimize.candidates import WORTH_TRYING, Candidate
from perfadvisor.optimize.proving import FAILS
from perfadvisor.optimize.trials import Trials
from perfadvisor.process.worker import WorkerFailed
from perfadvisor.registry.selection import in_order, prerequisites
from perfadvisor.results.plugin_info import PluginInfo

#: A trial in processes of their own is noisier, so it must show more.
WORTH_OF_A_FRESH_TRIAL = 0.04
#: One must be likely to save this share to get such a trial, or to be kept with none.
WORTH_A_GUESS = 0.1
#: Once there is something to compare, these seconds are worth more there than in such a trial.
MORE_FOR_THE_COMPARISON = 30
#: No partner is likely to make up for one that adds this share to a step.
HOPELESS = -1.0
NO_GAIN, NO_TIME = "it gained nothing in a brief trial", "there was no time to try it"


def stack_of(kept: Sequence[Candidate], plugins: Sequence[PluginInfo]) -> list[PluginInfo]:
    """With what they require, in the order of `cards`."""
    chosen = {each.plugin.name: each.plugin for each in kept}
    needed = {
        plugin.name: plugin for each in kept for plugin in prerequisites(each.plugin, plugins)
    }
    return in_order([own for plugin in plugins if (own := (needed | chosen).get(plugin.name))])


def _conflict(one: Sequence[PluginInfo], other: Sequence[PluginInfo]) -> bool:
    return any(a.conflicts_with(b) for a, b in itertools.product(one, other))


@dataclass
class Chooser:
    plugins: Sequence[PluginInfo]
    trials: Trials
    spare_seconds: Callable[[], float]
    on_activity: Callable[[str], None]
    #: It also tries each rival of a kept one, and pairs of those that gain nothing alone.
    is_thorough: bool = False
    #: For trials inside one process, even if no time is spare: a wrong guess costs more.
    least_seconds: float = 0.0
    kept: list[Candidate] = field(default_factory=list)
    #: By optimization, why it is not kept.
    dropped: dict[str, str] = field(default_factory=dict)
    _spent: list[float] = field(default_factory=list)

    def choose(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        # Those that can be switched share one process, so they come first.
        for each in sorted(candidates, key=lambda each: not self.trials.switches([each.plugin])):
            if why := self._consider(each):
                self.dropped[each.plugin.name] = why
        if self.is_thorough:
            self._try_again([e for e in candidates if self.dropped.get(e.plugin.name) == NO_GAIN])
        self.trials.runner.close_idle_worker()
        return self.kept

    def _rivals(self, group: Sequence[Candidate]) -> list[Candidate]:
        new = stack_of(group, self.plugins)
        return [each for each in self.kept if _conflict(new, stack_of([each], self.plugins))]

    def _consider(self, each: Candidate) -> str | None:
        """Keeps it, or returns why not."""
        plugin, trials = each.plugin, self.trials
        for own in prerequisites(plugin, self.plugins):
            is_out = self.dropped.get(own.name, "").startswith(FAILS)
            if is_out or trials.discovery.answer(own).unavailable:
                return f"it requires {own.name}"
        spare = self.spare_seconds()
        if self.kept and not (trials.switches([plugin]) or each.is_asked or self.is_thorough):
            spare -= MORE_FOR_THE_COMPARISON
        if trials.switches([plugin]):
            spare = max(spare, self.least_seconds - sum(self._spent))
        has_no_trial = plugin.slow_start or trials.cost([plugin]) > spare
        if (rivals := self._rivals([each])) and (has_no_trial or not self.is_thorough):
            return f"it conflicts with {rivals[0].plugin.name}"
        is_small = each.share < WORTH_A_GUESS and not trials.switches([plugin])
        if is_small and not (each.is_asked or plugin.slow_start or self.is_thorough):
            return "its likely gain is too small for a trial to show"
        each.plugin = self._with_a_choice(plugin)
        if not has_no_trial:
            self._spent.append(trials.cost([plugin]))
            return self._try([each])
        # The comparison decides on it. One process cannot show what a loader's workers cost.
        is_likely = each.share >= WORTH_A_GUESS and (each.is_found or plugin.saves)
        is_best_guess = is_likely and "data" not in plugin.saves and not self.kept
        if not (each.is_asked or plugin.slow_start or is_best_guess):
            return NO_TIME
        self.kept.append(each)
        return None

    def _with_a_choice(self, plugin: PluginInfo) -> PluginInfo:
        choices = self.trials.discovery.answer(plugin).choices
        if plugin.choice or not choices:
            return plugin
        has_time = self.spare_seconds() > (len(choices) + 2) * self.trials.cost([plugin])
        if len(choices) > 1 and has_time:
            below = [e for e in stack_of(self.kept, self.plugins) if not e.conflicts_with(plugin)]
            return self.trials.runner.choose(below, [plugin.choosing(each) for each in choices])
        return plugin.choosing(choices[(len(choices) - 1) // 2])

    def _try(self, group: Sequence[Candidate]) -> str | None:
        """Keeps them in place of their rivals, or returns why not."""
        rivals = self._rivals(group)
        kept = [*(each for each in self.kept if each not in rivals), *group]
        before, after = stack_of(self.kept, self.plugins), stack_of(kept, self.plugins)
        self.on_activity(f"trying {' with '.join(each.plugin.label for each in group)}")
        try:
            reading = self.trials.share_saved(before, after)
        except WorkerFailed as failure:
            return f"{FAILS}: {failure}"
        is_first_try = not rivals and group[0].plugin.name not in self.dropped
        share = reading.weighed_with(group[0].share) if is_first_try else reading.share
        for each in group:
            each.share = share + sum(rival.share for rival in rivals)
        is_precise = self.trials.switches([each.plugin for each in group])
        if share < (WORTH_TRYING if is_precise else WORTH_OF_A_FRESH_TRIAL):
            return f"it was no faster than {rivals[0].plugin.name}" if rivals else NO_GAIN
        self.kept = kept
        self.dropped |= {each.plugin.name: f"{group[0].plugin.name} was faster" for each in rivals}
        for each in group:
            self.dropped.pop(each.plugin.name, None)
        return None

    def _try_again(self, losers: Sequence[Candidate]) -> None:
        hopeful = sorted((e for e in losers if e.share > HOPELESS), key=lambda each: -each.share)
        # Alone first, on the stack as it now is, or one that does nothing would ride in with it.
        for group in [*((each,) for each in hopeful), *itertools.combinations(hopeful, 2)]:
            first, last = (stack_of([each], self.plugins) for each in (group[0], group[-1]))
            stacks = stack_of(self.kept, self.plugins), stack_of([*self.kept, *group], self.plugins)
            is_new = stacks not in self.trials.made and not any(e in self.kept for e in group)
            has_time = self.trials.cost([each.plugin for each in group]) < self.spare_seconds()
            if is_new and has_time and not _conflict(first, last):
                self._try(group)
