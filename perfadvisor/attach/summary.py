"""Says in words what the probe saw in a script."""

from pathlib import Path
from typing import Any

Sight = dict[str, Any]


def shown_path(file: str) -> str:
    path = Path(file)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def of_kind(status: dict[str, Any], kind: str) -> list[Sight]:
    return [sight for sight in status["sights"] if sight["kind"] == kind]


def _at(sight: Sight) -> str:
    sites = sight["stack"]
    return f" ({shown_path(sites[0]['file'])}:{sites[0]['line']})" if sites else ""


def _step(status: dict[str, Any]) -> str:
    optimizers, calls = of_kind(status, "optimizer"), of_kind(status, "step")
    backwards = status["backwards_per_step"]
    passes = f"{backwards} backward pass{'es' * (backwards != 1)}"
    if status["anchor"] is None:
        where = "".join(map(_at, of_kind(status, "backward")[:1]))
        return f"one backward pass{where} and the update after it; there is no optimizer object"
    call = calls[min(status["anchor"], len(calls) - 1)] if calls else {"stack": []}
    text = f"{passes}, ending with {optimizers[status['anchor']]['name']}.step(){_at(call)}"
    if len(optimizers) > 1:
        text += f", the last of {len(optimizers)} optimizers"
    if status["steps_per_epoch"]:
        text += f"; {status['steps_per_epoch']:,} steps in an epoch"
    return text


def describe(status: dict[str, Any]) -> dict[str, str]:
    models = [
        f"{s['name']}{_at(s)}, {s['parameters']:,} parameters" for s in of_kind(status, "model")
    ]
    optimizers = [s["name"] + _at(s) for s in of_kind(status, "optimizer")]
    loaders = [
        f"{s['name']}{_at(s)}, batch {s['batch'] or 'by its sampler'}, {s['workers']} workers"
        for s in of_kind(status, "loader")
    ]
    left_out = []
    for label, kinds in (("validation", ("other_loader", "validation")), ("saving", ("saving",))):
        sights = [sight for kind in kinds for sight in of_kind(status, kind)]
        left_out.append(label + "".join(map(_at, sights[:1])))
    framework = {"lightning": "Lightning", "transformers": "the Hugging Face Trainer"}
    rows = {
        "Step": _step(status),
        "Model": "; ".join(models) or "no nn.Module was seen",
        "Optimizer": "; ".join(optimizers) or "none",
        "Loader": "; ".join(loaders) or "no DataLoader, so the time for data is not observed",
        "Left out": f"start-up, {' and '.join(left_out)}",
    }
    return rows | ({"Trainer": framework[status["framework"]]} if status["framework"] else {})
