"""Step more environments at once in reinforcement learning, so that the model gets larger batches.

A rollout calls the model once for all its environments, and a small model takes about as long for
16 as for 4. Only the script's own option can change their number, so this exists only as an edit.
"""

from __future__ import annotations

import gc

from perfadvisor import Optimization, Training, hookimpl

FACTOR = 4
#: From this many environments on, the model's batch is large enough.
ENOUGH = 64
_OPTIONS = ("num_envs", "n_envs", "env_num", "num_environments", "num_processes", "num_actors")


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="more_envs",
        summary=f"up to {FACTOR} times as many environments in each rollout",
        aliases=("num_envs",),
        changes="batches",
        hurts="Each update then learns from more samples, so the same number of environment steps "
        "may give fewer updates.",
        edit="step several environments at once, so that the model gets them as one batch",
        own_options=tuple(f"{name}={{choice}}" for name in _OPTIONS),
        saves={"other": 0.6},
        only_as_edit=True,
        order=6,
        default_for=(),
    )


def _environments() -> int:
    """Return the size of the script's largest vectorized environment, or 0 if it has none.

    Gymnasium, Stable-Baselines3 and their like all give one a `num_envs` and a `step`.
    """
    steppers: dict[type, bool] = {}
    counts = [0]
    for thing in gc.get_objects():
        if (kind := type(thing)) not in steppers:
            steppers[kind] = any("step" in vars(base) for base in kind.__mro__)
        if steppers[kind] and kind.__dictoffset__:
            # Reading an attribute could run a wrapper's own code.
            count = object.__getattribute__(thing, "__dict__").get("num_envs")
            counts += [count] if type(count) is int else []
    return max(counts)


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    has_begun = training.optimizers or training.backward_passes
    if training.host != "script" or (has_begun and not _environments()):
        return "no vectorized environment was found"
    return "it works only as an edit, which optimize makes" if training.is_real_run else None


@hookimpl
def perfadvisor_choices() -> list[str]:
    return [str(min(ENOUGH, FACTOR * _environments()))]


@hookimpl
def perfadvisor_in_effect(choice: str | None) -> bool:
    return _environments() == int(choice) if choice else _environments() >= ENOUGH
