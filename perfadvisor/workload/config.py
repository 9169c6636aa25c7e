"""The settings of the reference workload. Every default is the reference recipe's."""

import itertools
import math
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from perfadvisor.errors import BadInput
from perfadvisor.protocol import Sendable
from perfadvisor.workload.placement import MAX_RANKS, Placement

CPU_BATCH_PER_RANK = 4  # keeps a ResNet-50 step under a second
RECIPE_BATCH = 128  # the batch that the recipe's learning rate is for
#: The settings that determine what a training step does.
STEP_KEYS = (
    *("model", "batch_size", "workers", "seed", "lr", "momentum", "weight_decay", "nesterov"),
    *("augment", "crop_padding", "flip", "rotation_degrees", "mean", "std", "drop_last"),
)
#: The tutorial's switches, and the optimizations that each stands for.
SWITCHES = {
    "enable_amp": ("amp",),
    "enable_nhwc": ("nhwc",),
    "enable_extra_opts": ("fused_sgd", "set_to_none", "cudnn_benchmark"),
}
#: The settings that also apply to a script.
SCRIPT_KEYS = {"opt", "plugins", *SWITCHES}
OTHER_NAMES = {
    "cifar100_mean": "mean",
    "cifar100_std": "std",
    "epochs": "max_epochs",
    "learning_rate": "lr",
    "num_data_workers": "workers",
    "rnd_rotation_angle": "rotation_degrees",
}


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return value


def _as_fraction(value: Any) -> Any:
    """Read 0.35, 35 and 35% as the same accuracy."""
    number = float(str(value).removesuffix("%"))
    return number / 100 if number > 1 or str(value).endswith("%") else number


def _rising(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    if any(later[0] <= earlier[0] for earlier, later in itertools.pairwise(points)):
        raise ValueError("the epochs must rise")
    return points


def _without_exponent(value: Any) -> Any:
    """Convert text such as 1e4 to a number, so that an integer field accepts it."""
    has_exponent = isinstance(value, str) and re.fullmatch(r"[\d.]{1,20}[eE]\+?\d{1,2}", value)
    return float(value) if has_exponent else value


AllowExponent = BeforeValidator(_without_exponent)
Count = Annotated[int, Field(ge=0, lt=2**31), AllowExponent]
Positive = Annotated[int, Field(ge=1, lt=2**31), AllowExponent]
NonNegative = Annotated[float, Field(ge=0)]
Deviation = Annotated[float, Field(gt=0)]
CommaSeparated = BeforeValidator(_as_list)
Lowercase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Names = Annotated[list[str], CommaSeparated]
Accuracy = Annotated[float, Field(gt=0, le=1), BeforeValidator(_as_fraction)]


class Config(BaseModel, Sendable):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model: Annotated[str, Lowercase] = Field("resnet50", description="the model's name")
    num_classes: Positive | None = Field(
        None, description="the model's outputs; by default the number of classes in the data"
    )
    data: str | None = Field(None, description="cifar100, cifar10, mnist, synthetic or a folder")
    data_path: str | None = Field(
        None, description="the folder that holds a named data set, or to download it to"
    )
    gpus: Annotated[int, Field(ge=1, le=MAX_RANKS)] | None = Field(
        None, description="the number of DDP ranks"
    )
    device: Annotated[Literal["auto", "cpu", "cuda"], Lowercase] = Field(
        "auto", description="auto, cpu or cuda"
    )
    batch_size: Positive = Field(
        256, description="the global batch; on a CPU the default is 4 per rank"
    )
    drop_last: bool = Field(True, description="leave out an epoch's short last batch")
    workers: Annotated[int, Field(ge=0, le=1024)] = Field(
        6, description="loader workers per rank; the default is capped by the cores"
    )
    seed: Count = Field(0, description="seeds the weights, the data order and the augmentation")

    opt: Names = Field([], description="optimizations, as for `--opt`")
    plugins: dict[str, dict[str, Any]] = Field(
        {}, description="each plugin's settings, by its name; also `--set NAME.KEY=VALUE`"
    )
    enable_amp: bool | None = Field(None, description="adds or removes `amp`")
    enable_nhwc: bool | None = Field(None, description="adds or removes `nhwc`")
    enable_extra_opts: bool | None = Field(
        None, description="adds or removes `fused_sgd`, `set_to_none` and `cudnn_benchmark`"
    )

    augment: bool = Field(True, description="crop, flip and rotate the training images")
    crop_padding: Annotated[int, Field(ge=0, le=32)] = Field(
        4, description="pixels of padding before the random crop"
    )
    flip: bool = Field(True, description="mirror half of the images; off by default for MNIST")
    rotation_degrees: Annotated[float, Field(ge=0, le=180)] = Field(
        15, description="the largest random rotation"
    )
    mean: Annotated[tuple[float, float, float], CommaSeparated] = Field(
        (0.5071, 0.4865, 0.4409), description="per channel; a named data set has its own default"
    )
    std: Annotated[tuple[Deviation, Deviation, Deviation], CommaSeparated] = Field(
        (0.2673, 0.2564, 0.2762), description="per channel; a named data set has its own default"
    )

    lr: NonNegative = Field(
        0.1, description="the default is scaled by the square root of batch / 128"
    )
    momentum: Annotated[float, Field(ge=0, lt=1)] = Field(0.9, description="SGD's momentum")
    nesterov: bool = Field(False, description="Nesterov momentum")
    weight_decay: NonNegative = Field(5e-4, description="SGD's weight decay")
    max_epochs: Positive = Field(100, description="the length of the training")
    schedule: Annotated[Literal["plateau", "piecewise", "constant"], Lowercase] = Field(
        "plateau", description="plateau, piecewise or constant"
    )
    lr_warmup_epochs: Count = Field(0, description="epochs over which the learning rate rises")
    plateau_factor: Annotated[float, Field(gt=0, lt=1)] = Field(
        0.2, description="for plateau: multiplies the learning rate at each cut"
    )
    plateau_patience: Count = Field(
        10, description="for plateau: epochs without a better validation loss before a cut"
    )
    lr_milestones: Annotated[
        list[tuple[NonNegative, NonNegative]], Field(min_length=1), AfterValidator(_rising)
    ] = Field([(0, 0), (4, 1), (24, 0)], description="for piecewise: [epoch, share of `lr`] pairs")

    valid_every: Positive = Field(1, description="epochs between validations")
    valid_batch_size_per_gpu: Positive = Field(
        128, description="the validation batch per rank; it changes no result"
    )
    target_accuracy: Accuracy | None = Field(
        None, description="report the time to reach this top-1 accuracy"
    )
    save_checkpoint: bool = Field(True, description="write checkpoints at all")
    checkpoint_every: Positive = Field(
        200, description="steps between checkpoints; each epoch also ends with one"
    )
    log_to_screen: bool = Field(True, description="show progress")
    log_freq: Positive = Field(20, description="steps between progress lines in a log")
    log_to_tensorboard: bool = Field(True, description="write TensorBoard events")
    histograms: bool = Field(
        False, description="log histograms of weights and gradients each epoch"
    )
    enable_profiling: bool = Field(False, description="cut epochs short, and mark one as PROFILE")
    profiling_epoch_start: Positive = Field(
        2, description="the epoch to mark as PROFILE, counted from 1"
    )
    profiling_iters_per_epoch: Positive = Field(100, description="steps per epoch while profiling")

    def optimizations(self) -> list[str]:
        names = list(self.opt)
        for switch, switched in SWITCHES.items():
            if getattr(self, switch):
                names += switched
            elif getattr(self, switch) is False:
                names = [name for name in names if name not in switched]
        return list(dict.fromkeys(names))

    def unless_given(self, defaults: dict[str, Any]) -> "Config":
        """Return a copy with `defaults` applied to the settings that the user did not give."""
        updates = {
            key: value for key, value in defaults.items() if key not in self.model_fields_set
        }
        return self.model_copy(update=updates)

    def placed(self, placement: Placement) -> "Config":
        """Return a copy with the defaults that depend on the machine filled in."""
        ranks = placement.ranks
        on_gpu = placement.device == "cuda"
        per_rank = math.ceil(self.batch_size / ranks) if on_gpu else CPU_BATCH_PER_RANK
        workers = min(self.workers, placement.loader_cores)
        config = self.unless_given({"batch_size": per_rank * ranks, "workers": workers})
        require_even_split(config.batch_size, ranks)
        lr = self.lr * math.sqrt(config.batch_size / RECIPE_BATCH)
        return config.unless_given({"lr": float(f"{lr:.2g}")})


def require_even_split(batch_size: int, ranks: int) -> None:
    if batch_size % ranks:
        raise BadInput(
            f"--batch-size {batch_size} is the global batch and does not divide by "
            f"{ranks} ranks. Try {math.ceil(batch_size / ranks) * ranks}."
        )
