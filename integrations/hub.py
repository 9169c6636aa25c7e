"""The Hugging Face Hub, which Transformers, timm and many others download from and upload to."""

from __future__ import annotations

import re
from types import ModuleType

from perfadvisor import Integration, hookimpl, turn_off

_WRITES = re.compile(
    "(create|delete|upload|preupload|update|move|copy|duplicate|sync|batch|super|permanently|add"
    "|merge|comment)_"
)


def _stop_uploads(api: ModuleType) -> None:
    turn_off(api, {f"HfApi.{name}": None for name in filter(_WRITES.match, vars(api.HfApi))})


class Hub(Integration):
    name, title = "hub", "the Hugging Face Hub"
    packages = ("huggingface_hub",)
    variables = {"HF_HUB_DISABLE_TELEMETRY": "1"}
    # So that what is cached loads at once.
    offline_variables = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    guards = {"huggingface_hub.hf_api": _stop_uploads}


@hookimpl
def perfadvisor_integration() -> Integration:
    return Hub()
