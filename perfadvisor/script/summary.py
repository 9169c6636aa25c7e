"""Says in words what the probe saw in a script."""

from perfadvisor.errors import plural
from perfadvisor.protocol import Observation, ScriptFacts
from perfadvisor.results.places import place


def _at(*observations: Observation) -> str:
    """Where the first of them is."""
    sites = observations[0].stack if observations else []
    return f" ({place(sites[0].file, sites[0].line)})" if sites else ""


def _step(facts: ScriptFacts, steps_per_epoch: int | None) -> str:
    if facts.anchor is None:
        where = _at(*facts.of_kind("backward"))
        return f"one backward pass{where} and the update after it; there is no optimizer object"
    optimizers, calls = facts.of_kind("optimizer"), facts.of_kind("step")
    where = _at(*(calls[facts.anchor :] or calls[-1:]))
    passes = plural(facts.backwards_per_step, "backward pass", "es")
    text = f"{passes}, ending with {optimizers[facts.anchor].name}.step(){where}"
    if len(optimizers) > 1:
        text += f", the last of {len(optimizers)} optimizers"
    return f"{text}; {steps_per_epoch:,} steps in an epoch" if steps_per_epoch else text


def describe(facts: ScriptFacts, steps_per_epoch: int | None) -> dict[str, str]:
    models = [
        f"{m.name}{_at(m)}, {m.parameters:,} trained parameters" for m in facts.of_kind("model")
    ]
    loaders = [
        f"{each.name}{_at(each)}, batch {each.batch or 'by its sampler'}, {each.workers} workers"
        for each in facts.of_kind("loader")
    ]
    validation, saving = facts.of_kind("other_loader", "validation"), facts.of_kind("saving")
    framework = {"lightning": "Lightning", "transformers": "the Hugging Face Trainer"}
    rows = {
        "Step": _step(facts, steps_per_epoch),
        "Model": "; ".join(models) or "no nn.Module was seen",
        "Optimizer": "; ".join(o.name + _at(o) for o in facts.of_kind("optimizer")) or "none",
        "Loader": "; ".join(loaders) or "no DataLoader, so the time for data is not observed",
        "Left out": f"start-up, validation{_at(*validation)} and saving{_at(*saving)}",
    }
    return rows | ({"Trainer": framework[facts.framework]} if facts.framework else {})
