"""The settings of the reference workload, and where its ranks run."""

import math
from importlib import resources
from typing import Literal

import yaml
from pydantic import BaseModel, ConfigDict

from perfadvisor.errors import BadInput, unknown

MODELS = ("resnet50", "convnet")
GPU_BATCH = 256
CPU_BATCH_PER_RANK = 4  # keeps a ResNet-50 step under a second
CPU_CORES_PER_LOADER_WORKER = 4
RECIPE_BATCH = 128  # the batch that the recipe's learning rate is for
MAX_RANKS = 64  # on one machine; a typing slip must not start thousands of processes


class Request(BaseModel):
    """The workload's flags as they were given. None leaves the choice to us."""

    model: str | None = None
    data: str | None = None
    batch_size: int | None = None
    workers: int | None = None
    seed: int | None = None
    gpus: int | None = None
    device: str | None = None

    def flags(self) -> list[str]:
        given = self.model_dump(exclude_none=True)
        return [
            word for name in given for word in ("--" + name.replace("_", "-"), str(given[name]))
        ]

    def validate_early(self) -> None:
        """Everything that can be refused without asking torch."""
        if self.model is not None and self.model.lower() not in MODELS:
            raise unknown("model", self.model, MODELS)
        if self.gpus is not None and not 1 <= self.gpus <= MAX_RANKS:
            raise BadInput(
                f"--gpus is the number of ranks, from 1 to {MAX_RANKS}, not {self.gpus}. "
                "To run without a GPU, give --device cpu."
            )
        for flag, value, least in (
            ("--batch-size", self.batch_size, 1),
            ("--workers", self.workers, 0),
            ("--seed", self.seed, 0),
        ):
            if value is not None and not least <= value < 2**31:
                raise BadInput(f"{flag} must be at least {least} and below 2^31, not {value}.")
        ranks = self.gpus or 1
        if self.batch_size and self.batch_size % ranks:
            nearest = math.ceil(self.batch_size / ranks) * ranks
            raise BadInput(
                f"--batch-size {self.batch_size} is the global batch and does not divide by "
                f"{ranks} ranks. Try {nearest}."
            )


class Placement(BaseModel):
    device: Literal["cpu", "cuda"]
    ranks: int
    backend: Literal["nccl", "gloo"] | None
    gpus: int
    cores_per_rank: int

    @property
    def loader_cores(self) -> int:
        """On a CPU, loader workers share the cores with the arithmetic, and crowding is noisy."""
        return self.cores_per_rank // (1 if self.device == "cuda" else CPU_CORES_PER_LOADER_WORKER)

    def describe(self) -> str:
        if self.backend is None:
            return f"one process on {'one GPU' if self.gpus else 'the CPU'}, without DDP"
        ranks = f"{self.ranks} DDP rank{'s' * (self.ranks > 1)}"
        if self.backend == "nccl":
            return f"{ranks} over NCCL, one GPU each"
        if self.gpus:
            return f"{ranks} sharing {self.gpus} GPU{'s' * (self.gpus > 1)} over gloo"
        cores = f"{self.cores_per_rank} core{'s' * (self.cores_per_rank > 1)}"
        return f"{ranks} on the CPU over gloo, {cores} each; no GPU is used"


def place(request: Request, gpus: int, cores: int) -> Placement:
    if request.device == "cuda" and not gpus:
        raise BadInput(
            "--device cuda was given, but torch finds no CUDA GPU. Check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    ranks = request.gpus or 1
    used = 0 if request.device == "cpu" else min(gpus, ranks)
    return Placement(
        device="cuda" if used else "cpu",
        ranks=ranks,
        # NCCL refuses two ranks on one GPU.
        backend=None if request.gpus is None else "nccl" if used == ranks else "gloo",
        gpus=used,
        cores_per_rank=max(1, cores // ranks),
    )


class Config(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str
    batch_size: int
    workers: int
    seed: int
    lr: float
    momentum: float
    weight_decay: float
    crop_padding: int
    rotation_degrees: float
    mean: tuple[float, float, float]
    std: tuple[float, float, float]


def configure(request: Request, placement: Placement) -> Config:
    recipe = yaml.safe_load(
        (resources.files("perfadvisor_profiles") / "baseline.yaml").read_bytes()
    )
    ranks = placement.ranks
    per_rank = math.ceil(GPU_BATCH / ranks) if placement.device == "cuda" else CPU_BATCH_PER_RANK
    batch = request.batch_size or per_rank * ranks
    workers = min(recipe["workers"], placement.loader_cores)
    chosen = {
        "model": (request.model or recipe["model"]).lower(),
        "batch_size": batch,
        "workers": workers if request.workers is None else request.workers,
        "seed": request.seed or 0,
        "lr": float(f"{recipe['lr'] * math.sqrt(batch / RECIPE_BATCH):.2g}"),
    }
    return Config(**recipe | chosen)
