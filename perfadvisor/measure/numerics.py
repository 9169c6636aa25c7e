"""The numerics verdict: is a rung further from the baseline than a harmless disturbance is?

Pure functions over the reports of `worker/checking`. Training is chaotic: one rounding error moves
a ResNet-50 update by 2%. So no fixed tolerance works, and each comes from a control: the baseline
with its weights and activations disturbed at the rung's own precision.
"""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from perfadvisor.protocol import BATCHES_SETTING, WEIGHTS_SETTING, CastLoss, CheckReport, Distance
from perfadvisor.results.base import Numerics

#: The control's relative disturbance of each weight: about one rounding error of that type, and
#: several for fp32, where a changed order of summation is what has to pass.
NOISE = {"fp32": 2.0**-21, "tf32": 2.0**-11, "fp16": 2.0**-11, "bf16": 2.0**-8}
#: The significant bits of a type in which activations are held too.
BITS = {"fp16": 11, "bf16": 8}
#: A rung may be this many times as far from the baseline as the control is.
MARGIN = 4.0
#: No tolerance is tighter than this, however calm the control was.
FLOOR = 0.01
#: One flipped ReLU can move a small model's update by a few percent in one step. So a difference
#: must show in both steps, or be this many times its tolerance in one.
GROSS = 20.0
#: A gradient this far below the typical one is rounding noise around a true zero, as for a bias
#: in front of a batch norm.
NEGLIGIBLE = 1e-4
#: A tensor this many times smaller than one of its neighbours may be a sum that nearly cancels, and
#: may be off by this many rounding errors of that neighbour.
SMALL_BESIDE, NEIGHBOURS, CANCELLATION = 10, 3, 32
#: A norm of fewer values than this can be anything when they nearly cancel.
MIN_VALUES_FOR_NORM = 16
#: A cast may move values by this share of their spread. Rounding alone gives under 1%.
MOST_LOST_TO_A_CAST = 0.1
#: Identical samples occur by chance in small data, up to this share.
MOST_REPEATS = 0.1
ANOTHER_TRAINING = "its batches differ, so this is another training, which may learn otherwise"
_GROUPS = ("gradient", "update", "buffer", "optimizer state")


@dataclass(frozen=True)
class Judgement:
    answer: Numerics
    reason: str | None = None
    has_other_batches: bool = False


@dataclass(frozen=True)
class _Finding:
    key: tuple[Any, ...]
    excess: float  # the distance over its tolerance
    text: str


def _key(distance: Distance) -> tuple[str, int, str]:
    return distance.group, distance.index, distance.part


def _error(distance: Distance) -> float:
    return max(0.0, distance.error - distance.resolution) / distance.expected


def _log_ratio(distance: Distance) -> float:
    expected, gap = distance.expected, distance.actual - distance.expected
    beyond_rounding = math.copysign(max(0.0, abs(gap) - distance.resolution), gap)
    return math.log(max(1 + beyond_rounding / expected, 1e-30))


def _is_measured(distance: Distance) -> bool:
    return not distance.missing and distance.expected > 0


def _allowing_cancellation(step: Sequence[Distance], noise: float) -> list[Distance]:
    """A sum that nearly cancels keeps the rounding error of its terms, however small it is itself.

    Such are a batch norm's mean, or its gradient, next to another batch norm. The tensors around it
    stand in for the size of the terms.
    """
    sizes = {
        _key(d): d.expected / math.sqrt(d.size) for d in step if _is_measured(d) and d.size > 1
    }
    allowed = []
    for distance in step:
        group, index, part = _key(distance)
        if _key(distance) in sizes and distance.actual:
            around = range(index - NEIGHBOURS, index + NEIGHBOURS + 1)
            terms = max(sizes.get((group, other, part), 0.0) for other in around)
            slack = CANCELLATION * noise * terms * math.sqrt(distance.size)
            if terms > SMALL_BESIDE * sizes[_key(distance)]:
                distance = replace(distance, resolution=distance.resolution + slack)
        allowed.append(distance)
    return allowed


def _noise_only(step: Sequence[Distance]) -> set[int]:
    """The weights whose true gradient is zero."""
    gradients = [d for d in step if d.group == "gradient" and _is_measured(d)]
    sizes = {d.index: d.expected / math.sqrt(d.size) for d in gradients}
    typical = statistics.median(sizes.values()) if sizes else 0.0
    return {index for index, size in sizes.items() if size < NEGLIGIBLE * typical}


def _subject(group: str, name: str) -> str:
    if group == "optimizer state":
        return f"the optimizer state {name}"
    return f"the change of {name}" if group == "buffer" else f"the {group} of {name}"


def _group_findings(
    group: str, step: Sequence[Distance], control: Sequence[Distance]
) -> Iterator[_Finding]:
    """`control` holds the control's distances in this group, from every step."""
    measured = [d for d in step if _is_measured(d)]
    if not measured or not control:
        return
    own_error: dict[tuple[str, int, str], float] = {}
    for distance in control:
        own_error[_key(distance)] = max(own_error.get(_key(distance), 0.0), _error(distance))
    typical_error = statistics.median(own_error.values())
    wobble = sorted(abs(_log_ratio(d)) for d in control)
    norm_tolerance = FLOOR + MARGIN * wobble[int(0.95 * (len(wobble) - 1))]

    # A wrong rate or scale moves every tensor alike, by less than any one of them wobbles.
    shift = statistics.median(map(_log_ratio, measured))
    text = f"{group}s are {math.exp(shift):.3g}× the baseline's in size"
    text = text.replace("buffers are", "buffers change by").replace("states are", "state is")
    yield _Finding((group,), abs(shift) / (FLOOR + MARGIN * statistics.median(wobble)), text)

    for distance in measured:
        expected_error = max(own_error.get(_key(distance), 0.0), typical_error)
        excess = _error(distance) / (FLOOR + MARGIN * expected_error)
        if distance.size >= MIN_VALUES_FOR_NORM:
            # Where the control turns directions at random, sizes are still told apart.
            allowed = max(norm_tolerance, FLOOR + expected_error)
            excess = max(excess, abs(_log_ratio(distance)) / allowed)
        subject = _subject(group, distance.name)
        if distance.actual == 0:
            text = f"{distance.name} is not updated" if group != "gradient" else f"{subject} is 0"
        else:
            text = (
                f"{subject} is off by {_error(distance):.0%} "
                f"(rounding alone gives {expected_error:.1%})"
            )
        yield _Finding(_key(distance), excess, text)


def _findings(
    step: Sequence[Distance], control_steps: Sequence[Sequence[Distance]]
) -> list[_Finding]:
    ignored = _noise_only(step)

    def counts(distance: Distance) -> bool:
        return distance.group == "buffer" or distance.index not in ignored

    findings: list[_Finding] = []
    for group in _GROUPS:
        control = [d for s in control_steps for d in s if d.group == group and _is_measured(d)]
        mine = [d for d in step if d.group == group and counts(d)]
        findings += _group_findings(group, mine, list(filter(counts, control)))
    for distance in step:
        if distance.missing and distance.group in ("update", "buffer"):
            kind = "weight" if distance.group == "update" else "buffer"
            text = f"{kind} {distance.index} of the baseline is missing"
            findings.append(_Finding(_key(distance), 2.0, text))
        moved = counts(distance) and distance.actual > 10 * distance.resolution
        if distance.group in ("update", "buffer") and not distance.expected and moved:
            text = f"{distance.name} changes, and in the baseline it does not"
            findings.append(_Finding(_key(distance), 2.0, text))
    return [finding for finding in findings if finding.excess > 1]


def _tensor_difference(steps: Sequence[Sequence[Distance]], control: CheckReport) -> str | None:
    controls = [_allowing_cancellation(step, control.noise) for step in control.steps]
    by_step = [_findings(_allowing_cancellation(s, control.noise), controls) for s in steps]
    in_every_step = set.intersection(*({f.key for f in findings} for findings in by_step))
    lasting = [f for fs in by_step for f in fs if f.key in in_every_step or f.excess > GROSS]
    if not lasting:
        return None
    # Name the earliest link of the chain: gradients before updates, all tensors before one.
    worst = min(lasting, key=lambda f: (_GROUPS.index(f.key[0]), len(f.key), -f.excess))
    others = len({f.key for f in lasting if len(f.key) > 1 and f.key[0] == worst.key[0]}) - 1
    return worst.text + (
        f"; {others} more tensors differ" if others > 0 and len(worst.key) > 1 else ""
    )


def _sample_difference(baseline: CheckReport, rung: CheckReport) -> str | None:
    expected, used = baseline.used, rung.used
    if len(used) != len(expected):
        how = "dropped" if len(used) < len(expected) else "added"
        return f"samples are {how}: {len(used)} were used where the baseline used {len(expected)}"
    repeats = len(set(expected)) - len(set(used))
    if repeats > 0 and (rung.loaded == baseline.loaded or repeats > MOST_REPEATS * len(used)):
        return f"samples are repeated: {repeats} of {len(used)} had been used already"
    return None


def _differ_only_in_padding(baseline: CheckReport, rung: CheckReport) -> bool:
    samples = zip(baseline.unpadded, rung.unpadded, strict=False)
    tensors = (pair for before, after in samples for pair in zip(before, after, strict=False))
    return all({*before} & {*after} for before, after in tensors)


def _stood_still(step: Sequence[Distance], side: str) -> bool:
    """As when a loss scaler finds an overflow."""
    return not any(getattr(d, side) for d in step if d.group == "update")


def judge(
    baseline: CheckReport,
    rung: CheckReport,
    control: CheckReport,
    different_rng: bool = False,
    may_pad: bool = False,
) -> Judgement:
    """With `different_rng`, the rung may load other samples; its steps were given the baseline's.

    With `may_pad`, it may load the same samples with other padding.
    """
    if not baseline.finite:
        return Judgement("unclear", "the baseline's own weights are NaN or infinite")
    steps = rung.steps
    if rung.precision == "fp16":
        overflows = zip(steps, rung.overflowed, strict=True)
        steps = [
            step
            for step, overflowed in overflows
            if not (overflowed and _stood_still(step, "actual"))
        ]
        if not steps:
            return Judgement(
                "differs", "its gradients overflow in every step, so nothing is updated"
            )
    if baseline.precision == "fp16":
        steps = [step for step in steps if not _stood_still(step, "expected")]
    broken = [d for step in steps for d in step if not d.finite]
    if broken or not rung.finite:
        where = _subject(broken[0].group, broken[0].name) if broken else "the weights"
        return Judgement("differs", f"NaN or infinity in {where}")
    for name, expected in baseline.settings.items():
        # A setting that the control misses too is drawn or timed by the script itself.
        if control.settings.get(name) == expected != rung.settings.get(name, expected):
            actual = rung.settings[name]
            return Judgement("differs", f"{name} is {actual} where the baseline has {expected}")
    if control.loaded != baseline.loaded:
        return Judgement("unclear", "the baseline loads other samples in every run, even seeded")
    if difference := _sample_difference(baseline, rung):
        return Judgement("differs", difference)
    is_allowed = different_rng or (may_pad and _differ_only_in_padding(baseline, rung))
    if rung.loaded != baseline.loaded and not is_allowed:
        return Judgement("differs", "other samples arrive than in the baseline")
    if not steps:
        return Judgement("unclear", "the baseline's loss scaler skipped both checked steps")
    if difference := _tensor_difference(steps, control):
        return Judgement("differs", difference)
    return _blindness(control) or Judgement("same")


def judge_same_steps(
    baseline: CheckReport, rung: CheckReport, control: CheckReport, different_rng: bool = False
) -> Judgement:
    """However their samples are padded and split: one batch of 64 is four of 16, accumulated."""
    settings = {name: value for name, value in rung.settings.items() if name != BATCHES_SETTING}
    return judge(baseline, replace(rung, settings=settings), control, different_rng, may_pad=True)


def judge_own_switch(baseline: CheckReport, rung: CheckReport, control: CheckReport) -> Judgement:
    """For a rung that may make its own batches: the same steps, another training, or a fault."""
    found = judge_same_steps(baseline, rung, control)
    is_split_alike = rung.settings.get(BATCHES_SETTING) == baseline.settings.get(BATCHES_SETTING)
    is_same_model = rung.settings.get(WEIGHTS_SETTING) == baseline.settings.get(WEIGHTS_SETTING)
    has_same_batches = is_split_alike and rung.loaded == baseline.loaded
    has_same_batches &= bool(rung.loaded) or rung.shapes == baseline.shapes  # with no DataLoader
    if found.answer == "same" or has_same_batches or not (is_same_model and rung.finite):
        return found
    fresh, usual = (len(set(each.used)) / max(1, len(each.used)) for each in (rung, baseline))
    if fresh < usual - MOST_REPEATS:  # as from a stream that each loader worker reads whole
        return Judgement("differs", f"samples are repeated: {1 - fresh:.0%} had been used already")
    if control.loaded != baseline.loaded:  # then nothing shows whose doing that is
        return replace(found, has_other_batches=True)
    return Judgement("unclear", ANOTHER_TRAINING, has_other_batches=True)


def noise_free_control(baseline: CheckReport, rung: CheckReport) -> CheckReport:
    """One that repeats the baseline exactly, for the tensors that `rung` reports."""
    steps = [[replace(d, actual=d.expected, error=0.0) for d in step] for step in rung.steps]
    return replace(baseline, steps=steps, noise=NOISE["fp32"])


def _blindness(control: CheckReport) -> Judgement | None:
    """Passing means nothing if halving every update would have passed too."""
    updates = [d for step in control.steps for d in step if d.group == "update"]
    wobble = [abs(_log_ratio(d)) for d in updates if _is_measured(d)]
    if not wobble:
        return Judgement("unclear", "the baseline did not change its weights in the checked steps")
    typical_error = statistics.median(_error(d) for d in updates if _is_measured(d))
    unrepeatable = control.noise <= NOISE["fp32"] and typical_error > 0.5
    if unrepeatable or FLOOR + MARGIN * statistics.median(wobble) > math.log(2):
        return Judgement("unclear", "the baseline does not repeat its own steps closely enough")
    return None


def harmful_casts(losses: Sequence[CastLoss], own: Sequence[CastLoss] = ()) -> list[CastLoss]:
    """The worst first, without those that the baseline's `own` casts explain."""
    known = {(Path(e.site.file).name, e.site.line): e.share for e in own}
    return [
        each
        for each in sorted(losses, key=lambda each: -each.share)
        if each.share - known.get((Path(each.site.file).name, each.site.line), 0.0)
        > MOST_LOST_TO_A_CAST
    ]


def judge_cast(loss: CastLoss) -> Judgement:
    where = f"{Path(loss.site.file).name}:{loss.site.line}"
    where = f"in {loss.module} ({where})" if loss.module else f"at {where}"
    return Judgement(
        "differs",
        f"16 bits cannot tell apart the values {where}: what follows from them is off by "
        f"{loss.share:.0%}. Keep that line in fp32, under torch.autocast(..., enabled=False)",
    )


def worst_of(judgements: Sequence[Judgement]) -> Judgement:
    """Of the ranks'. It names the rank, if others passed."""
    worst = min(judgements, key=lambda each: ("differs", "unclear", "same").index(each.answer))
    if worst.answer == "differs" and any(each.answer == "same" for each in judgements):
        return replace(worst, reason=f"on rank {judgements.index(worst)}, {worst.reason}")
    return worst
