"""How a ladder on a script ends: the edits, their check, the patch, and a race to time it."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from perfadvisor.files import write_atomically
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.policy.forecast import Cost
from perfadvisor.measure.runner import Runner
from perfadvisor.process.worker import OutOfTime, WorkerFailed
from perfadvisor.protocol import Status
from perfadvisor.results.cards import Card
from perfadvisor.results.races import LadderResult, Patch
from perfadvisor.script.editing.confirming import Confirmation
from perfadvisor.script.editing.ways import ways_of, with_cautions
from perfadvisor.script.target import ScriptTarget


def hand_over(
    result: LadderResult,
    cards: Sequence[Card],
    status: Status,
    runner: Runner,
    patch_file: Path | None,
) -> ScriptTarget | None:
    """Gives `result` its edits. Returns the script as they leave it, if it has a patch to time."""
    confirmation = Confirmation(runner, status)
    command = confirmation.plan([]).command
    every = {card.name: ways_of(status, command, card) for card in cards}
    choices = [ways for ways, _ in every.values() if ways]
    # An option is only a guess until it has run. Code is run when it is to go into a patch.
    unrun = [ways[0] for ways in choices if ways[0].kind == "code" and not patch_file]
    if not patch_file and all(ways[0] in unrun or ways[0].card.is_tried for ways in choices):
        unrun = [ways[0] for ways in choices]  # what was tried has run as it is
    try:
        chosen = confirmation.choose([ways for ways in choices if ways[0] not in unrun]) + unrun
    except OutOfTime:
        chosen = [ways[0] for ways in choices if ways[0].card.name not in confirmation.withheld]
        confirmation.numerics = None
        result.warnings.append("The edits were not run: no time was left.")
    result.warnings += confirmation.passed_over
    plan = confirmation.plan(chosen)
    covered = {way.card.name for way in chosen}
    by_hand = [
        each for name, (_, advice) in every.items() if name not in covered for each in advice
    ]
    for each in by_hand:
        each.withheld = confirmation.withheld.get(each.optimization)
    result.edits = with_cautions([*plan.advice, *by_hand], cards)
    result.own_command = shlex.join(plan.command) if plan.command != command else None
    if patch_file is None:
        return None
    if diff := plan.editor.diff():
        write_atomically(patch_file, diff)
        result.patch = Patch(file=str(patch_file), numerics=confirmation.numerics)
        result.patch.reason = "not timed" if confirmation.numerics else "not run: no time was left"
        return confirmation.edited(plan) if confirmation.numerics else None
    why = "none of the edits is mechanical" if cards else "there is no optimization to keep"
    if confirmation.withheld or result.own_command:
        why = "its edits were withheld" if confirmation.withheld else "no file needs a change"
    result.warnings.append(f"{patch_file} was not written: {why}.")
    return None


def race(
    result: LadderResult,
    runner: Runner,
    patched: ScriptTarget,
    cards: Sequence[Card],
    cost: Cost,
    budget: Budget,
) -> None:
    patch = result.patch
    assert patch is not None
    try:
        if budget.lacks(cost.least / 2):
            raise OutOfTime
        own = budget.portion() if budget.strict else Budget(cost.allowed, strict=False)
        outcome = runner.race([], [], own, patched, stands_for=cards)
    except WorkerFailed as failure:
        patch.verdict, patch.reason = "failed", str(failure)
    except OutOfTime:
        patch.reason = "not timed: no time was left"
    else:
        patch.speedup, patch.verdict = outcome.estimate.interval, outcome.estimate.verdict
        patch.rounds, patch.reason = outcome.rounds, None
        if outcome.diverged:
            patch.verdict, patch.reason = "changes_results", "its weights became NaN"
        elif patch.verdict == "unclear":
            patch.reason = outcome.estimate.lack
