"""Says in words what the probe saw in a script."""

from perfadvisor.errors import plural
from perfadvisor.protocol import Observation, Schedule, ScriptFacts, Status
from perfadvisor.results.places import place


def _location(*observations: Observation) -> str:
    """Return " (file:line)" for the first observation, or "" if its location is unknown."""
    sites = observations[0].stack if observations else []
    return f" ({place(sites[0].file, sites[0].line)})" if sites else ""


def _step(facts: ScriptFacts, steps_per_epoch: int | None) -> str:
    if facts.anchor is None:
        where = _location(*facts.of_kind("backward"))
        return f"one backward pass{where} and the update after it; there is no optimizer object"
    optimizers, calls = facts.of_kind("optimizer"), facts.of_kind("step")
    where = _location(*(calls[facts.anchor :] or calls[-1:]))
    passes = plural(facts.backwards_per_step, "backward pass", "es")
    text = f"{passes}, ending with {optimizers[facts.anchor].name}.step(){where}"
    if len(optimizers) > 1:
        text += f", the last of {len(optimizers)} optimizers"
    return f"{text}; {steps_per_epoch:,} steps in an epoch" if steps_per_epoch else text


def total_steps(status: Status, is_picked: bool = False) -> int | None:
    """Return the steps of the whole run. With several trainings, the user must have picked one."""
    schedule = status.script.schedule if status.script else Schedule()
    is_whole = is_picked or not (schedule.later_trainings or schedule.training > 1)
    return schedule.steps if schedule.is_exact and is_whole else None


def _models(facts: ScriptFacts) -> str:
    descriptions = [
        (f"{model.network} in " if model.network and not model.parts else "")
        + f"{model.name}{_location(model)}, {model.parameters:,} trained parameters"
        + (f", called through {', '.join(model.parts)}" if model.parts else "")
        for model in facts.of_kind("owner") or facts.of_kind("model")
    ]
    return "; ".join(descriptions) or "no nn.Module was seen"


def _other_models(facts: ScriptFacts) -> str:
    frozen = [f"{model.name}{_location(model)}, frozen" for model in facts.of_kind("frozen")]
    teachers = [
        f"{model.name}{_location(model)}, without gradients" for model in facts.of_kind("teacher")
    ]
    return "; ".join(frozen + teachers)


def _loaders(facts: ScriptFacts) -> str:
    descriptions = [
        f"{loader.name}{_location(loader)}, batch {loader.batch or 'by its sampler'}, "
        f"{loader.workers} workers"
        for loader in facts.of_kind("loader")
    ]
    descriptions += (f"{feed.name}{_location(feed)}" for feed in facts.of_kind("feed"))
    return "; ".join(descriptions) or "none was found, so the time for data is not observed"


def _length(schedule: Schedule, given: int | None) -> str:
    if given:
        text = f"{plural(given, 'step')}, by --total-steps"
    elif schedule.steps and schedule.is_exact:
        text = f"{plural(schedule.steps, 'step')}, from {schedule.source}"
    elif schedule.steps:
        text = f"at most {plural(schedule.steps, 'step')}, from {schedule.source}"
    else:
        text = "length unknown (--total-steps gives it)"
    for what, period in (
        ("validation", schedule.validates_every),
        ("saving", schedule.saves_every),
    ):
        if period is None:
            text += f"; {what} unknown"
        elif not period or period > (given or schedule.steps or period):
            text += f"; no {what} before the end"
        else:
            text += f"; {what} every {plural(period, 'step').removeprefix('1 ')}"
    return text


def _trainings(schedule: Schedule) -> str:
    if not schedule.later_trainings:
        return f"this is training {schedule.training}" if schedule.training > 1 else ""
    places = ", ".join(str(place(site.file, site.line)) for site in schedule.later_trainings[:3])
    return (
        f"this is training {schedule.training}, and more seems to follow ({places}). "
        f"--training {schedule.training + 1} measures the next one"
    )


def describe(
    facts: ScriptFacts, steps_per_epoch: int | None, given_steps: int | None = None
) -> dict[str, str]:
    """Return the rows of the header that describes a script, by their labels."""
    validation, saving = facts.of_kind("validation", "other_loader"), facts.of_kind("saving")
    errors = [f"could not read {error}" for error in facts.errors]
    rows = {
        "Step": _step(facts, steps_per_epoch),
        "Model": _models(facts),
        "Also runs": _other_models(facts),
        "Optimizer": "; ".join(o.name + _location(o) for o in facts.of_kind("optimizer")) or "none",
        "Loader": _loaders(facts),
        "Framework": ", ".join([*(framework.title for framework in facts.frameworks), *errors]),
        "Run": _length(facts.schedule, given_steps),
        "Trainings": _trainings(facts.schedule),
        "Left out": f"start-up, validation{_location(*validation)} and saving{_location(*saving)}",
    }
    return {label: text for label, text in rows.items() if text}
