"""The integration for Accelerate: its `Accelerator`, and `accelerate launch`."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from types import FrameType

from perfadvisor import FrameworkRun, Integration, enclosing, hookimpl

_TORCHRUN_FLAGS = {
    "num.machines": "nnodes",
    "machine.rank": "node-rank",
    "main.process.ip": "master-addr",
    "main.process.port": "master-port",
}
_DEFAULT_PORT = "29500"
_OPTIONS = {
    "amp": {"mixed_precision": '"bf16"'},
    "amp=fp16": {"mixed_precision": '"fp16"'},
    "bf16": {"mixed_precision": '"bf16"'},
    "fsdp_bf16": {"mixed_precision": '"bf16"'},
}


class Accelerate(Integration):
    name, title = "accelerate", "Accelerate"
    packages = ("accelerate",)
    option_calls = {"accelerate.accelerator": "Accelerator.__init__"}

    def find_run(self, frames: Sequence[FrameType]) -> FrameworkRun | None:
        if (optimizer := enclosing(frames, "AcceleratedOptimizer", "accelerate")) is None:
            # Accelerate has not prepared this optimizer. Mixed precision applies only to what it
            # has prepared, so its options are not offered.
            state = sys.modules.get("accelerate.state")
            return FrameworkRun() if state and state.is_initialized() else None
        gradient_state = optimizer.gradient_state
        steps_at_loader_end = gradient_state.sync_with_dataloader
        return FrameworkRun(
            accumulation=gradient_state.num_steps if steps_at_loader_end else None, options=_OPTIONS
        )

    def as_torchrun(self, command: str) -> str | None:
        # Match only up to the script, since the arguments after that are the script's own.
        launcher = re.search(r"accelerate[ .-](commands\.)?launch( .*?\.py\b| .*)", command)
        if launcher is None:
            return None
        flags = launcher[2]
        for accelerate_flag, torchrun_flag in _TORCHRUN_FLAGS.items():
            flags = re.sub(rf"(?<=\s)--{accelerate_flag}(?=[= ])", f"--{torchrun_flag}", flags)
        address = re.search(r"--master-addr[= ](\S+)", flags)
        port = re.search(r"--master-port[= ](\S+)", flags)
        # With any rendezvous backend, the nodes meet at the main process.
        if address and not re.search(r"--rdzv.endpoint", flags):
            flags = f" --rdzv-endpoint {address[1]}:{port[1] if port else _DEFAULT_PORT}{flags}"
        return f" torchrun{flags}"


@hookimpl
def perfadvisor_integration() -> Integration:
    return Accelerate()
