"""The schema of a training recipe: model, data, loss, optimizer, schedule and evaluation. See docs/recipes.md."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    JsonValue,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    field_validator,
)

from hsrblocks.config.validation import Options
from hsrblocks.errors import InputError, make_unknown_name_error
from hsrblocks.metrics import Convention
from hsrblocks.models.spec import MAX_SCALE
from hsrblocks.training.any_sensor.source import AnySensorOptions
from hsrblocks.training.losses import LOSSES
from hsrblocks.training.patches import PatchOptions
from hsrblocks.training.source import DatasetOptions

FORMAT_VERSION = 1
DEFAULT_DATASET_TYPE = "scenes"
DATASET_OPTIONS_BY_TYPE: dict[str, type[DatasetOptions]] = {
    "scenes": PatchOptions,
    "any_sensor": AnySensorOptions,
}


class OptimizerOptions(Options):
    """The `optimizer` section: a timm optimizer or `batched_muon`. `options` are passed to its constructor."""

    name: str = "adamw"
    lr: PositiveFloat = 1e-4
    weight_decay: NonNegativeFloat = 0.01
    clip: PositiveFloat | None = None  # maximum gradient norm
    options: dict[str, JsonValue] = Field(default_factory=dict)

    @field_validator("options")
    @classmethod
    def _parse_numeric_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        return {key: _parse_numeric_strings(value) for key, value in options.items()}


class ScheduleOptions(Options):
    """The `schedule` section: training length and learning rate schedule. `steps` takes precedence over `epochs`."""

    steps: PositiveInt | None = None
    epochs: PositiveFloat | None = None
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.0  # fraction of the steps
    decay: Literal["constant", "linear", "cosine"] = "constant"
    final: Annotated[float, Field(ge=0, le=1)] = 0.0  # fraction of the peak learning rate

    def get_total_steps(self, steps_per_epoch: int | None) -> int:
        """Return the total number of training steps. `steps_per_epoch` is None for a dataset without epochs."""
        if self.steps:
            return self.steps
        if not self.epochs or not steps_per_epoch:
            raise InputError("the recipe does not specify how long to train; set schedule.steps (CLI: --steps)")
        return math.ceil(self.epochs * steps_per_epoch)

    def get_lr_factor(self, step: int, total_steps: int) -> float:
        """Return the learning rate at the zero-based `step`, as a fraction of the peak learning rate."""
        warmup_steps = int(self.warmup * total_steps)
        if step < warmup_steps:
            return (step + 1) / warmup_steps
        progress = (step - warmup_steps) / (total_steps - warmup_steps)
        if self.decay == "linear":
            decay_factor = 1 - progress
        elif self.decay == "cosine":
            decay_factor = (1 + math.cos(math.pi * progress)) / 2
        else:
            decay_factor = 1.0
        return self.final + (1 - self.final) * decay_factor


class EvaluationOptions(Options):
    """The `evaluation` section: validation interval in steps, checkpoint selection and metric convention."""

    every: PositiveInt | None = None
    keep: Literal["best", "last"] = "best"
    convention: Convention = "standard"


class Recipe(Options):
    """An immutable, validated training configuration. `read_recipe` creates one from a name or a file.

    Attributes:
        format: The version of the recipe format.
        description: Free text, which a child recipe does not inherit.
        model: The name of a zoo spec or the path of a spec file. If None, `start` is fine-tuned as it is.
        model_options: Overrides for the model's spec, such as `{"width": 32}`.
        scale: The upscaling factor.
        any_bands: Whether to train an any-band model, which operates on principal components.
        near_bicubic: Whether to initialize a fixed-band model so that its output is close to bicubic upsampling.
        start: The initial checkpoint: a pretrained model name or a path.
        teacher: A pretrained model name or a checkpoint path. Its output replaces the training target.
        seed: The seed for the initial weights, the batches and the noise.
        data: The dataset options. Their `type` selects the dataset.
        loss: The weight of each loss term, by name.
        optimizer: The optimizer, its learning rate, weight decay and gradient clipping.
        schedule: The training length and the learning rate schedule.
        ema: The decay of an exponential moving average of the weights, or None to disable it.
        precision: `"32"` or `"bf16-mixed"`.
        cuda_graph: Whether to capture the forward and backward pass in a CUDA graph.
        evaluation: The validation interval, the checkpoint selection and the metric convention.
        log_every: The logging interval, in steps.

    Examples:
        >>> from hsrblocks.training.recipe import Recipe
        >>> recipe = Recipe(model="hsrmamba_lite", scale=2, schedule={"steps": 100})
        >>> recipe.schedule.steps, recipe.optimizer.name
        (100, 'adamw')
    """

    format: int = FORMAT_VERSION
    description: str = ""
    model: str | None = None
    model_options: dict[str, JsonValue] = Field(default_factory=dict)
    scale: Annotated[int, Field(ge=2, le=MAX_SCALE)] = 4
    any_bands: bool = False
    near_bicubic: bool = False
    start: str | None = None
    teacher: str | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    data: SerializeAsAny[DatasetOptions] = PatchOptions()
    loss: dict[str, NonNegativeFloat] = Field(default_factory=lambda: {"l1": 1.0})
    optimizer: OptimizerOptions = OptimizerOptions()
    schedule: ScheduleOptions = ScheduleOptions()
    ema: Annotated[float, Field(ge=0, lt=1)] | None = None
    precision: Literal["32", "bf16-mixed"] = "32"
    cuda_graph: bool = False
    evaluation: EvaluationOptions = EvaluationOptions()
    log_every: PositiveInt = 20

    @field_validator("data", mode="before")
    @classmethod
    def _parse_dataset_options(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        dataset_type = str(data.get("type", DEFAULT_DATASET_TYPE))
        if dataset_type not in DATASET_OPTIONS_BY_TYPE:
            raise make_unknown_name_error("type", dataset_type, DATASET_OPTIONS_BY_TYPE)
        return DATASET_OPTIONS_BY_TYPE[dataset_type].model_validate(data)

    @field_validator("loss")
    @classmethod
    def _validate_loss_weights(cls, weights: dict[str, float]) -> dict[str, float]:
        for name in weights:
            if name not in LOSSES:
                raise make_unknown_name_error("loss", name, LOSSES)
        if not any(weights.values()):
            raise InputError(f"at least one loss must have a positive weight, got {weights}")
        return dict(sorted(weights.items()))  # a fixed summation order makes the rounding reproducible

    @field_validator("precision", mode="before")
    @classmethod
    def _convert_precision_to_string(cls, precision: Any) -> str:
        return str(precision)  # YAML loads `32` as an integer


def _parse_numeric_strings(value: Any) -> Any:
    """Convert numeric strings to floats, including those in lists, because YAML loads `1e-8` as a string."""
    if isinstance(value, list):
        return [_parse_numeric_strings(item) for item in value]
    if not isinstance(value, str):
        return value
    try:
        return float(value)
    except ValueError:
        return value
