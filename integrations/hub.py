"""The integration for the Hugging Face Hub. It stops uploads from measuring runs."""

from __future__ import annotations

import re
from types import ModuleType

from perfadvisor import Integration, hookimpl, turn_off

#: Matches the methods of `HfApi` that change something on the Hub.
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
    # In offline mode, cached files load at once instead of waiting for the network.
    offline_variables = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    guards = {"huggingface_hub.hf_api": _stop_uploads}


@hookimpl
def perfadvisor_integration() -> Integration:
    return Hub()
