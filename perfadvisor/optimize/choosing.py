"""Builds one stack from the shortlist by brief trials, leaving enough time to prove it."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from perfadvisor.optimize.candidates import LARGE_WASTE, WORTH_TRYING, Candidate
from perfadvisor.optimize.proving import FAILS
from perfadvisor.optimize.trials import Trials
from perfadvisor.process.worker import WorkerFailed
from perfadvisor.registry.selection import in_order, prerequisites
from perfadvisor.results.plugin_info import PluginInfo

#: A trial in fresh processes is noisier, so it must save at least this share of the step.
MIN_FRESH_TRIAL_SHARE = 0.04
#: An optimization must be likely to save this share to get such a trial, or to be kept without one.
MIN_GUESSED_SHARE = 0.1
#: Once something is kept, these seconds are better spent on the final benchmark than on such a
#: trial, unless the candidate is likely to save this many times as much as all that is kept.
BENCHMARK_RESERVE_SECONDS, MUCH_LARGER = 30, 3
#: At this saved share a step takes twice as long, which no partner is likely to make up for.
HOPELESS_SHARE = -1.0
NO_GAIN, NO_TIME = "it gained nothing in a brief trial", "there was no time to try it"


def stack_of(kept: Sequence[Candidate], plugins: Sequence[PluginInfo]) -> list[PluginInfo]:
    """Return the candidates' plugins with their prerequisites, in the order of `plugins`."""
    chosen = {candidate.plugin.name: candidate.plugin for candidate in kept}
    needed = {
        plugin.name: plugin
        for candidate in kept
        for plugin in prerequisites(candidate.plugin, plugins)
    }
    by_name = needed | chosen
    return in_order([by_name[plugin.name] for plugin in plugins if plugin.name in by_name])


def _conflict(one: Sequence[PluginInfo], other: Sequence[PluginInfo]) -> bool:
    return any(a.conflicts_with(b) for a, b in itertools.product(one, other))


@dataclass
class Chooser:
    """Builds a stack greedily: a candidate is kept if it gains on top of the kept ones."""

    plugins: Sequence[PluginInfo]
    trials: Trials
    spare_seconds: Callable[[], float]
    on_activity: Callable[[str], None]
    #: Also try the candidates that conflict with a kept one, and pairs of those that gain nothing
    #: alone.
    is_thorough: bool = False
    #: In-process trials get these seconds even if no time is spare, since a wrong guess costs more.
    min_trial_seconds: float = 0.0
    kept: list[Candidate] = field(default_factory=list)
    #: By optimization name: why it is not kept.
    dropped: dict[str, str] = field(default_factory=dict)
    _spent: list[float] = field(default_factory=list)
    _has_guessed: bool = False

    def choose(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        # Candidates that can be switched on and off share one process, so they come first.
        for candidate in sorted(
            candidates, key=lambda candidate: not self.trials.switches([candidate.plugin])
        ):
            if why := self._consider(candidate):
                self.dropped[candidate.plugin.name] = why
        if self.is_thorough:
            self._try_again(
                [
                    candidate
                    for candidate in candidates
                    if self.dropped.get(candidate.plugin.name) == NO_GAIN
                ]
            )
        self.trials.runner.close_idle_worker()
        return self.kept

    def reconsider(self, kept: list[Candidate], candidates: Sequence[Candidate]) -> list[Candidate]:
        """Continue from the smaller stack `kept`, with the candidates that got no trial."""
        self.kept, self._has_guessed = kept, False
        untried = [each for each in candidates if self.dropped.get(each.plugin.name) == NO_TIME]
        for candidate in untried:
            del self.dropped[candidate.plugin.name]
        return self.choose(untried) if untried else kept

    def _conflicting(self, group: Sequence[Candidate]) -> list[Candidate]:
        """Return the kept candidates that conflict with this group."""
        new = stack_of(group, self.plugins)
        return [
            candidate
            for candidate in self.kept
            if _conflict(new, stack_of([candidate], self.plugins))
        ]

    def _consider(self, candidate: Candidate) -> str | None:
        """Keep the candidate and return None, or return why it is not kept."""
        plugin, trials = candidate.plugin, self.trials
        for required in prerequisites(plugin, self.plugins):
            has_failed = self.dropped.get(required.name, "").startswith(FAILS)
            if has_failed or trials.discovery.answer(required).unavailable:
                return f"it requires {required.name}"
        if "validation" in plugin.saves:  # only the rehearsals can show its gain
            if conflicting := self._conflicting([candidate]):
                return f"it conflicts with {conflicting[0].plugin.name}"
            self.kept.append(candidate)
            return None
        spare = self.spare_seconds()
        kept_share = sum(other.share for other in self.kept)
        is_favoured = candidate.is_asked or candidate.share > MUCH_LARGER * kept_share
        if not (trials.switches([plugin]) or is_favoured or self.is_thorough):
            spare -= BENCHMARK_RESERVE_SECONDS
        if trials.switches([plugin]):
            spare = max(spare, self.min_trial_seconds - sum(self._spent))
        has_no_trial = plugin.slow_start or trials.cost([plugin]) > spare
        if (conflicting := self._conflicting([candidate])) and (
            has_no_trial or not self.is_thorough
        ):
            return f"it conflicts with {conflicting[0].plugin.name}"
        # A trial in fresh processes is too rough to add to a waste that has been measured.
        ends_a_waste = trials.discovery.share_of_waste(plugin) >= LARGE_WASTE
        ends_a_waste &= plugin.changes == "nothing" and not trials.switches([plugin])
        if ends_a_waste or self._gains_from_a_kept_cache(plugin):
            self.kept.append(candidate)
            return None
        is_small = candidate.share < MIN_GUESSED_SHARE and not trials.switches([plugin])
        if is_small and not (candidate.is_asked or plugin.slow_start or self.is_thorough):
            return "its likely gain is too small for a trial to show"
        candidate.plugin = self._with_a_choice(plugin)
        if not has_no_trial:
            self._spent.append(trials.cost([plugin]))
            return self._try([candidate])
        # A plugin that changes no result and has measured its own saving does not count as a guess.
        if plugin.changes == "nothing" and self._has_saving(plugin) and trials.switches([plugin]):
            self.kept.append(candidate)
            return None
        # Without a trial it may still be kept, and the final benchmark decides. Changes to data
        # loading are not kept on a guess, since one process cannot show what loader workers cost.
        is_likely = candidate.share >= MIN_GUESSED_SHARE and (
            candidate.is_found or bool(plugin.saves)
        )
        # One guess at most is kept, and none that could spoil a much larger gain.
        is_best_guess = is_likely and "data" not in plugin.saves and not self._has_guessed
        is_best_guess &= MUCH_LARGER * candidate.share > kept_share
        # A cache only removes work, and has timed its own hits before it said that it applies.
        is_sure = is_likely and plugin.fills_a_cache
        if not (candidate.is_asked or plugin.slow_start or is_best_guess or is_sure):
            return NO_TIME
        self._has_guessed = True
        self.kept.append(candidate)
        return None

    def _has_saving(self, plugin: PluginInfo) -> bool:
        return self.trials.discovery.answer(plugin).saving > 0

    def _gains_from_a_kept_cache(self, plugin: PluginInfo) -> bool:
        """Whether it has measured a saving that holds beside a cache, which no trial would fill."""
        caches = (other.plugin.name for other in self.kept if other.plugin.fills_a_cache)
        return self._has_saving(plugin) and any(name in plugin.after for name in caches)

    def _with_a_choice(self, plugin: PluginInfo) -> PluginInfo:
        """Pick the plugin's value by timing its choices or, with no time, take the middle one."""
        choices = self.trials.discovery.answer(plugin).choices
        if plugin.choice or not choices:
            return plugin
        has_time = self.spare_seconds() > (len(choices) + 2) * self.trials.cost([plugin])
        if len(choices) > 1 and has_time:
            below = [
                other
                for other in stack_of(self.kept, self.plugins)
                if not other.conflicts_with(plugin)
            ]
            return self.trials.runner.choose(below, [plugin.choosing(choice) for choice in choices])
        return plugin.choosing(choices[(len(choices) - 1) // 2])

    def _try(self, group: Sequence[Candidate]) -> str | None:
        """Try the group. Keep it in place of what it conflicts with, or return why not."""
        conflicting = self._conflicting(group)
        kept = [*(candidate for candidate in self.kept if candidate not in conflicting), *group]
        before, after = stack_of(self.kept, self.plugins), stack_of(kept, self.plugins)
        self.on_activity(f"trying {' with '.join(candidate.plugin.label for candidate in group)}")
        try:
            reading = self.trials.share_saved(before, after)
        except WorkerFailed as failure:
            return f"{FAILS}: {failure}"
        is_first_try = not conflicting and group[0].plugin.name not in self.dropped
        share = reading.weighed_with(group[0].share) if is_first_try else reading.share
        for candidate in group:
            candidate.share = share + sum(other.share for other in conflicting)
        is_precise = self.trials.switches([candidate.plugin for candidate in group])
        if share < (WORTH_TRYING if is_precise else MIN_FRESH_TRIAL_SHARE):
            return f"it was no faster than {conflicting[0].plugin.name}" if conflicting else NO_GAIN
        self.kept = kept
        self.dropped |= {
            candidate.plugin.name: f"{group[0].plugin.name} was faster" for candidate in conflicting
        }
        for candidate in group:
            self.dropped.pop(candidate.plugin.name, None)
        return None

    def _try_again(self, losers: Sequence[Candidate]) -> None:
        """Retry the candidates that gained nothing, on the current stack: alone, then in pairs."""
        promising = sorted(
            (candidate for candidate in losers if candidate.share > HOPELESS_SHARE),
            key=lambda candidate: -candidate.share,
        )
        # Singles come first. Otherwise a useless candidate could be kept along with a useful
        # partner.
        for group in [
            *((candidate,) for candidate in promising),
            *itertools.combinations(promising, 2),
        ]:
            first, last = (
                stack_of([candidate], self.plugins) for candidate in (group[0], group[-1])
            )
            stacks = stack_of(self.kept, self.plugins), stack_of([*self.kept, *group], self.plugins)
            is_new = stacks not in self.trials.made and not any(
                candidate in self.kept for candidate in group
            )
            has_time = (
                self.trials.cost([candidate.plugin for candidate in group]) < self.spare_seconds()
            )
            if is_new and has_time and not _conflict(first, last):
                self._try(group)
