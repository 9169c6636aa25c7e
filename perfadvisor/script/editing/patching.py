"""What is handed over for a script: the edits, their check, the patch, and the command to run."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from perfadvisor.masking import MASK, masked_data
from perfadvisor.measure.runner import Runner
from perfadvisor.process.worker import OutOfTime
from perfadvisor.protocol import Status
from perfadvisor.results.cards import Card, with_tried
from perfadvisor.results.races import Advice, HandedOver
from perfadvisor.script.editing.confirming import Confirmation
from perfadvisor.script.editing.patch_file import is_outside
from perfadvisor.script.editing.ways import Plan, Way, ways_of, with_cautions
from perfadvisor.script.editing.writing import on_the_copy, write_edits
from perfadvisor.script.target import ScriptTarget


def _standing_alone(ways: Sequence[Way], cards: Sequence[Card]) -> list[Way]:
    """Without the ways that depend on an optimization which only `perfadvisor run` can give."""

    def depends(way: Way, plugin: Card) -> bool:
        # A line that changes the model runs before any plugin does, which may be the wrong order.
        must_follow = way.edits_at("model") and plugin.is_among(way.card.after)
        return must_follow or plugin.is_among(way.card.requires)

    plugins = [card for card in cards if all(way.card.name != card.name for way in ways)]
    kept = [way for way in ways if not any(depends(way, plugin) for plugin in plugins)]
    return kept if len(kept) == len(ways) else _standing_alone(kept, cards)


def _confirmed(
    confirmation: Confirmation, choices: Sequence[Sequence[Way]], cards: Sequence[Card]
) -> list[Way]:
    possible = _standing_alone([ways[0] for ways in choices], cards)
    chosen = confirmation.choose([ways for ways in choices if ways[0] in possible])
    if len(kept := _standing_alone(chosen, cards)) == len(chosen):
        return chosen
    return _confirmed(confirmation, [[way] for way in kept], cards)


def _with_requirements(plugins: Sequence[Card], cards: Sequence[Card]) -> list[Card]:
    """`run` would add these by itself, but without the choices that were measured."""
    needed = [c for c in cards if c in plugins or any(c.is_among(p.requires) for p in plugins)]
    return needed if len(needed) == len(plugins) else _with_requirements(needed, cards)


def _choose(
    confirmation: Confirmation,
    choices: Sequence[Sequence[Way]],
    cards: Sequence[Card],
    has_patch: bool,
    warnings: list[str],
) -> tuple[list[Way], list[Way]]:
    """The ways that have run as they are handed over, and those that are only advice."""
    # An option is only a guess until it has run. Code is run when it is to go into a patch.
    to_run = [[way for way in ways if has_patch or way.kind == "options"] for ways in choices]
    to_run = list(filter(None, to_run))
    try:
        if not has_patch and all(ways[0].card.is_tried for ways in to_run):
            confirmed = [ways[0] for ways in to_run]  # what was tried has run as it is
        else:
            confirmed = _confirmed(confirmation, to_run, cards)
    except OutOfTime:
        confirmation.numerics = None
        warnings.append("The edits were not run: no time was left.")
        left = [ways[0] for ways in choices if ways[0].card.name not in confirmation.withheld]
        return [], _standing_alone(left, cards)
    names, unrun = {way.card.name for way in confirmed}, []
    for ways in () if has_patch else choices:
        if ways[0].card.name not in names:
            unrun += [way for way in ways if way.kind != "options"][:1]
    return confirmed, unrun


@dataclass
class Edits:
    """What has been chosen, and run, for some optimizations. Nothing is written yet."""

    cards: Sequence[Card]
    confirmation: Confirmation
    #: By optimization: its mechanical ways, and what to do by hand.
    every: dict[str, tuple[list[Way], list[Advice]]]
    confirmed: list[Way]
    unrun: list[Way]
    has_patch: bool

    @cached_property
    def plan(self) -> Plan:
        return self.confirmation.plan([*self.confirmed, *self.unrun])

    @cached_property
    def unreached(self) -> list[Card]:
        advice = self.plan.advice
        in_part = {
            e.optimization for e in advice if not (e.in_command or (self.has_patch and e.in_patch))
        }
        reached = {way.card.name for way in self.confirmed} - in_part
        return [card for card in self.cards if card.name not in reached]

    @property
    def plugins(self) -> list[Card]:
        """Those that `perfadvisor run` must turn on."""
        return _with_requirements([c for c in self.unreached if not c.is_tried], self.cards)

    def withheld(self, why: str) -> "Edits":
        """Without any edit, so that `perfadvisor run` turns all of them on. A `--try` stays."""
        tried = [way for way in self.confirmed if way.card.is_tried]
        self.confirmation.withheld |= {w.card.name: why for w in self.confirmed if w not in tried}
        return replace(self, confirmed=tried, unrun=[])

    def script(self) -> ScriptTarget | None:
        """With the edits that have run. None if there are none."""
        return (
            self.confirmation.edited(self.confirmation.plan(self.confirmed))
            if self.confirmed
            else None
        )


def prepare(
    cards: Sequence[Card], status: Status, runner: Runner, has_patch: bool, warnings: list[str]
) -> Edits:
    confirmation = Confirmation(runner, status)
    every = {card.name: ways_of(status, confirmation.command, card) for card in cards}
    choices = [ways for ways, _ in every.values() if ways]
    confirmed, unrun = _choose(confirmation, choices, cards, has_patch, warnings)
    warnings += confirmation.passed_over
    return Edits(cards, confirmation, every, confirmed, unrun, has_patch)


def _why_no_patch(edits: Edits, has_own_options: bool) -> str:
    from perfadvisor.script.editing.project import Project  # which imports LibCST

    if edits.confirmation.withheld:
        return "its edits were withheld"
    if has_own_options:
        return "no file needs a change"
    script = edits.confirmation.status.script
    files = Project(script).files if script and edits.cards else []
    for file in filter(is_outside, files):
        return f"{file} is outside this folder, and a patch cannot reach it"
    if any(ways for ways, _ in edits.every.values()):
        return "its edits depend on an optimization that has none"
    return "none of the edits is mechanical" if edits.cards else "there is no optimization to keep"


def deliver(
    edits: Edits,
    result: HandedOver,
    patch_file: Path | None,
    run_words: Callable[[Sequence[Card]], list[str]],
) -> None:
    """Writes the patch, and gives `result` its edits and its command.

    `run_words` gives the start of the `perfadvisor run` command for some cards, up to its `--`.
    """
    plan, confirmation = edits.plan, edits.confirmation
    planned = {way.card.name for way in plan.ways}
    by_hand = [e for name, (_, own) in edits.every.items() if name not in planned for e in own]
    for each in by_hand:
        each.withheld = confirmation.withheld.get(each.optimization, each.withheld)
    result.edits = with_cautions([*plan.advice, *by_hand], edits.cards)

    patch = result.patch = write_edits(plan, patch_file, result.warnings) if patch_file else None
    own_command = on_the_copy(plan.command, patch)
    result.own_command = shlex.join(own_command) if own_command != confirmation.command else None
    if patch:
        patch.numerics = confirmation.numerics
        patch.reason = "not timed" if patch.numerics else "not run: no time was left"
    elif patch_file:
        why = _why_no_patch(edits, bool(result.own_command))
        result.warnings.append(f"{patch_file} was not written: {why}.")
    if edits.cards:
        command = with_tried(
            own_command if edits.confirmed else confirmation.command, edits.unreached
        )
        result.optimized_command = [*(run_words(edits.plugins) if edits.plugins else ()), *command]
        result.left_to_run = [card.name for card in edits.plugins]
        if masked_data(command) != command:
            result.warnings.append(f"Before you run the command, put your secret back for {MASK}.")
