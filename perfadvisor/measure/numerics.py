"""Judges whether a candidate trains the same as the baseline, up to rounding.

These are pure functions over the reports of `worker/checking`. Training is chaotic: one rounding
error moves a ResNet-50 update by 2%, so no fixed tolerance works. Each tolerance comes from a
control instead, which is a baseline run whose weights and activations are disturbed at the
candidate's own precision.
"""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from perfadvisor.protocol import BATCHES_SETTING, WEIGHTS_SETTING, CastLoss, CheckReport, Distance
from perfadvisor.results.base import Numerics

#: The control's relative disturbance of each weight. It is about one rounding error of that type,
#: but several for fp32, where a changed order of summation has to pass.
NOISE = {"fp32": 2.0**-21, "tf32": 2.0**-11, "fp16": 2.0**-11, "bf16": 2.0**-8}
#: The significant bits of the types in which products take their activations. The control
#: rounds its own to these.
BITS = {"tf32": 11, "fp16": 11, "bf16": 8}
#: A candidate may be this many times as far from the baseline as the control is.
CONTROL_MARGIN = 4.0
#: No tolerance is tighter than this, however close the control was to the baseline.
MIN_TOLERANCE = 0.01
#: One flipped ReLU can move a small model's update by a few percent in one step. So a difference
#: must show in both steps, or be this many times its tolerance in one.
GROSS_EXCESS = 20.0
#: A gradient this far below the typical one is rounding noise around a true zero, as for a bias
#: in front of a batch norm.
NEGLIGIBLE = 1e-4
#: A tensor that is `SMALL_BESIDE` times smaller than one of its `NEIGHBOURS` on either side may be
#: a sum that nearly cancels. It may be off by `CANCELLATION` rounding errors of that neighbour.
SMALL_BESIDE, NEIGHBOURS, CANCELLATION = 10, 3, 32
#: The norms of smaller tensors are not compared, since a few values that nearly cancel can have any
#: norm.
MIN_VALUES_FOR_NORM = 16
#: A cast may move values by this share of their spread. Ordinary rounding gives under 1%.
MAX_CAST_LOSS = 0.1
#: Up to this share of the samples may be identical by chance, in a small dataset.
MAX_REPEATED_SHARE = 0.1
ANOTHER_TRAINING = "its batches differ, so this is another training, which may learn differently"
_GROUPS = ("gradient", "update", "buffer", "optimizer state")


@dataclass(frozen=True)
class Judgement:
    """The verdict of a numerics check, with its reason."""

    answer: Numerics
    reason: str | None = None
    has_other_batches: bool = False


@dataclass(frozen=True)
class _Finding:
    """A possible difference in one tensor, or in a whole group of them."""

    key: tuple[Any, ...]
    excess: float  # the distance divided by its tolerance, so above 1 is a difference
    text: str


def _key(distance: Distance) -> tuple[str, int, str]:
    return distance.group, distance.index, distance.part


def _error(distance: Distance) -> float:
    """Return the tensor's relative error, beyond what rounding explains."""
    return max(0.0, distance.error - distance.resolution) / distance.expected


def _log_ratio(distance: Distance) -> float:
    """Return the log of the tensor's norm over the baseline's, beyond what rounding explains."""
    expected, gap = distance.expected, distance.actual - distance.expected
    beyond_rounding = math.copysign(max(0.0, abs(gap) - distance.resolution), gap)
    return math.log(max(1 + beyond_rounding / expected, 1e-30))


def _is_measured(distance: Distance) -> bool:
    return not distance.missing and distance.expected > 0


def _allowing_cancellation(step: Sequence[Distance], noise: float) -> list[Distance]:
    """Return the distances with a wider allowance for tensors that may be sums which nearly cancel.

    Such a sum keeps the rounding error of its terms, however small it is itself. One example is a
    batch norm's mean, or its gradient, next to another batch norm. The size of the terms is
    estimated from the neighbouring tensors.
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
    """Return the indices of the weights whose true gradient is zero."""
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
    """Compare one group of tensors, such as the gradients, with its tolerances.

    `control` holds the control's distances in this group, from every step.
    """
    measured = [d for d in step if _is_measured(d)]
    if not measured or not control:
        return
    control_errors: dict[tuple[str, int, str], float] = {}
    for distance in control:
        control_errors[_key(distance)] = max(
            control_errors.get(_key(distance), 0.0), _error(distance)
        )
    typical_error = statistics.median(control_errors.values())
    norm_changes = sorted(abs(_log_ratio(d)) for d in control)
    norm_tolerance = (
        MIN_TOLERANCE + CONTROL_MARGIN * norm_changes[int(0.95 * (len(norm_changes) - 1))]
    )

    # A wrong learning rate or loss scale shifts all tensors alike. The shift may be smaller than
    # any one tensor's noise, so their median is tested too.
    shift = statistics.median(map(_log_ratio, measured))
    text = f"{group}s are {math.exp(shift):.3g}× the baseline's in size"
    text = text.replace("buffers are", "buffers change by").replace("states are", "state is")
    yield _Finding(
        (group,),
        abs(shift) / (MIN_TOLERANCE + CONTROL_MARGIN * statistics.median(norm_changes)),
        text,
    )

    for distance in measured:
        expected_error = max(control_errors.get(_key(distance), 0.0), typical_error)
        excess = _error(distance) / (MIN_TOLERANCE + CONTROL_MARGIN * expected_error)
        if distance.size >= MIN_VALUES_FOR_NORM:
            # Even if the control's directions are random, a wrong norm can still be detected.
            allowed = max(norm_tolerance, MIN_TOLERANCE + expected_error)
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
    """Return the differences in one step that exceed their tolerance."""
    ignored = _noise_only(step)

    def is_relevant(distance: Distance) -> bool:
        return distance.group == "buffer" or distance.index not in ignored

    findings: list[_Finding] = []
    for group in _GROUPS:
        control = [
            d for steps in control_steps for d in steps if d.group == group and _is_measured(d)
        ]
        distances = [d for d in step if d.group == group and is_relevant(d)]
        findings += _group_findings(group, distances, list(filter(is_relevant, control)))
    for distance in step:
        if distance.missing and distance.group in ("update", "buffer"):
            kind = "weight" if distance.group == "update" else "buffer"
            text = f"{kind} {distance.index} of the baseline is missing"
            findings.append(_Finding(_key(distance), 2.0, text))
        moved = is_relevant(distance) and distance.actual > 10 * distance.resolution
        if distance.group in ("update", "buffer") and not distance.expected and moved:
            text = f"{distance.name} changes, and in the baseline it does not"
            findings.append(_Finding(_key(distance), 2.0, text))
    return [finding for finding in findings if finding.excess > 1]


def _tensor_difference(steps: Sequence[Sequence[Distance]], control: CheckReport) -> str | None:
    """Describe the most telling difference that is gross or shows in every step, if any."""
    controls = [_allowing_cancellation(step, control.noise) for step in control.steps]
    by_step = [_findings(_allowing_cancellation(step, control.noise), controls) for step in steps]
    in_every_step = set.intersection(
        *({finding.key for finding in findings} for findings in by_step)
    )
    lasting = [
        finding
        for findings in by_step
        for finding in findings
        if finding.key in in_every_step or finding.excess > GROSS_EXCESS
    ]
    if not lasting:
        return None
    # Report what is closest to the cause: gradients before updates, and a group before one tensor.
    worst = min(
        lasting,
        key=lambda finding: (_GROUPS.index(finding.key[0]), len(finding.key), -finding.excess),
    )
    others = (
        len(
            {
                finding.key
                for finding in lasting
                if len(finding.key) > 1 and finding.key[0] == worst.key[0]
            }
        )
        - 1
    )
    return worst.text + (
        f"; {others} more tensors differ" if others > 0 and len(worst.key) > 1 else ""
    )


def _sample_difference(baseline: CheckReport, candidate: CheckReport) -> str | None:
    expected, used = baseline.used, candidate.used
    if len(used) != len(expected):
        how = "dropped" if len(used) < len(expected) else "added"
        return f"samples are {how}: {len(used)} were used where the baseline used {len(expected)}"
    repeats = len(set(expected)) - len(set(used))
    if repeats > 0 and (
        candidate.loaded == baseline.loaded or repeats > MAX_REPEATED_SHARE * len(used)
    ):
        return f"samples are repeated: {repeats} of {len(used)} had been used already"
    return None


def _differ_only_in_padding(baseline: CheckReport, candidate: CheckReport) -> bool:
    samples = zip(baseline.unpadded, candidate.unpadded, strict=False)
    tensors = (pair for before, after in samples for pair in zip(before, after, strict=False))
    return all({*before} & {*after} for before, after in tensors)


def _updated_nothing(step: Sequence[Distance], field: str) -> bool:
    """Whether the step updated no weight, as when a loss scaler finds an overflow."""
    return not any(getattr(d, field) for d in step if d.group == "update")


def judge(
    baseline: CheckReport,
    candidate: CheckReport,
    control: CheckReport,
    different_rng: bool = False,
    may_pad: bool = False,
) -> Judgement:
    """Judge one rank's `candidate` report against the baseline's, with tolerances from `control`.

    With `different_rng`, the candidate may load different samples, since its checked steps were fed
    the baseline's. With `may_pad`, it may load the same samples with different padding.
    """
    if not baseline.finite:
        return Judgement("unclear", "the baseline's own weights are NaN or infinite")
    steps = candidate.steps
    if candidate.precision == "fp16":
        overflows = zip(steps, candidate.overflowed, strict=True)
        steps = [
            step
            for step, overflowed in overflows
            if not (overflowed and _updated_nothing(step, "actual"))
        ]
        if not steps:
            return Judgement(
                "differs", "its gradients overflow in every step, so nothing is updated"
            )
    if baseline.precision == "fp16":
        steps = [step for step in steps if not _updated_nothing(step, "expected")]
    broken = [d for step in steps for d in step if not d.finite]
    if broken or not candidate.finite:
        where = _subject(broken[0].group, broken[0].name) if broken else "the weights"
        return Judgement("differs", f"NaN or infinity in {where}")
    for name, expected in baseline.settings.items():
        # If the control's value differs too, the script derives it from random numbers or the time.
        if control.settings.get(name) == expected != candidate.settings.get(name, expected):
            actual = candidate.settings[name]
            return Judgement("differs", f"{name} is {actual} where the baseline has {expected}")
    if control.loaded != baseline.loaded:
        return Judgement(
            "unclear", "the baseline loads different samples in every run, even with a seed"
        )
    if difference := _sample_difference(baseline, candidate):
        return Judgement("differs", difference)
    is_allowed = different_rng or (may_pad and _differ_only_in_padding(baseline, candidate))
    if candidate.loaded != baseline.loaded and not is_allowed:
        return Judgement("differs", "it loads different samples than the baseline")
    if not steps:
        return Judgement("unclear", "the baseline's loss scaler skipped both checked steps")
    if difference := _tensor_difference(steps, control):
        return Judgement("differs", difference)
    return _unclear_if_insensitive(control) or Judgement("same")


def judge_same_steps(
    baseline: CheckReport, candidate: CheckReport, control: CheckReport, different_rng: bool = False
) -> Judgement:
    """Like `judge`, but allow the samples to be padded and split differently.

    For example, one batch of 64 is the same step as four accumulated batches of 16.
    """
    settings = {
        name: value for name, value in candidate.settings.items() if name != BATCHES_SETTING
    }
    if candidate.is_packed != baseline.is_packed:  # only the gradients can show the same samples
        candidate = replace(candidate, loaded=baseline.loaded, used=baseline.used)
    if candidate.settings.get(BATCHES_SETTING) != baseline.settings.get(BATCHES_SETTING):
        # A loader's wrapper may have read one batch ahead, and the two batches differ in size.
        count = min(len(baseline.loaded), len(candidate.loaded))
        baseline, candidate, control = (
            replace(report, loaded=report.loaded[:count], used=report.used[:count])
            for report in (baseline, candidate, control)
        )
    return judge(
        baseline, replace(candidate, settings=settings), control, different_rng, may_pad=True
    )


def judge_own_batches(
    baseline: CheckReport, candidate: CheckReport, control: CheckReport
) -> Judgement:
    """Judge a candidate that may make its own batches, such as a --try option.

    It takes the same steps ("same"), is another training ("unclear"), or is faulty ("differs").
    """
    judgement = judge_same_steps(baseline, candidate, control)
    is_split_alike = candidate.settings.get(BATCHES_SETTING) == baseline.settings.get(
        BATCHES_SETTING
    )
    is_same_model = candidate.settings.get(WEIGHTS_SETTING) == baseline.settings.get(
        WEIGHTS_SETTING
    )
    has_same_batches = is_split_alike and candidate.loaded == baseline.loaded
    # Without a DataLoader no samples are recorded, so only the input shapes can be compared.
    has_same_batches &= bool(candidate.loaded) or candidate.shapes == baseline.shapes
    if judgement.answer == "same" or has_same_batches or not (is_same_model and candidate.finite):
        return judgement
    unique_share, usual_share = (
        len(set(report.used)) / max(1, len(report.used)) for report in (candidate, baseline)
    )
    # Samples repeat when every loader worker reads the whole of an iterable dataset.
    if unique_share < usual_share - MAX_REPEATED_SHARE:
        return Judgement(
            "differs", f"samples are repeated: {1 - unique_share:.0%} had been used already"
        )
    # If the baseline's own samples vary, there is no telling whether the candidate changed them.
    if control.loaded != baseline.loaded:
        return replace(judgement, has_other_batches=True)
    return Judgement("unclear", ANOTHER_TRAINING, has_other_batches=True)


def noise_free_control(baseline: CheckReport, candidate: CheckReport) -> CheckReport:
    """Return a control that matches the baseline exactly, and so gives the tightest tolerances."""
    steps = [[replace(d, actual=d.expected, error=0.0) for d in step] for step in candidate.steps]
    return replace(baseline, steps=steps, noise=NOISE["fp32"])


def _unclear_if_insensitive(control: CheckReport) -> Judgement | None:
    """Return `unclear` if the check is too weak to notice even that every update was halved."""
    updates = [d for step in control.steps for d in step if d.group == "update"]
    norm_changes = [abs(_log_ratio(d)) for d in updates if _is_measured(d)]
    if not norm_changes:
        return Judgement("unclear", "the baseline did not change its weights in the checked steps")
    typical_error = statistics.median(_error(d) for d in updates if _is_measured(d))
    unrepeatable = control.noise <= NOISE["fp32"] and typical_error > 0.5
    if unrepeatable or MIN_TOLERANCE + CONTROL_MARGIN * statistics.median(norm_changes) > math.log(
        2
    ):
        return Judgement("unclear", "the baseline does not repeat its own steps closely enough")
    return None


def harmful_casts(
    losses: Sequence[CastLoss], baseline_losses: Sequence[CastLoss] = ()
) -> list[CastLoss]:
    """Return the casts that lose too much beyond the baseline's own loss there, the worst first."""
    baseline_shares = {
        (Path(loss.site.file).name, loss.site.line): loss.share for loss in baseline_losses
    }
    return [
        loss
        for loss in sorted(losses, key=lambda loss: -loss.share)
        if loss.share - baseline_shares.get((Path(loss.site.file).name, loss.site.line), 0.0)
        > MAX_CAST_LOSS
    ]


def judge_cast(loss: CastLoss) -> Judgement:
    where = f"{Path(loss.site.file).name}:{loss.site.line}"
    where = f"in {loss.module} ({where})" if loss.module else f"at {where}"
    return Judgement(
        "differs",
        f"16 bits cannot tell apart the values {where}: the results are off by "
        f"{loss.share:.0%}. Keep that line in fp32, under torch.autocast(..., enabled=False)",
    )


def worst_of(judgements: Sequence[Judgement]) -> Judgement:
    """Return the worst of the ranks' judgements. It names the rank if another one passed."""
    worst = min(
        judgements, key=lambda judgement: ("differs", "unclear", "same").index(judgement.answer)
    )
    if worst.answer == "differs" and any(judgement.answer == "same" for judgement in judgements):
        return replace(worst, reason=f"on rank {judgements.index(worst)}, {worst.reason}")
    return worst
