"""The validated config of a training run. `configs/train.yaml` has the defaults and describes each key."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from poseadapter.errors import PoseAdapterError

Fraction = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class LoraConfig(_Section):
    rank: NonNegativeInt
    targets: Annotated[list[str], Field(min_length=1)] | None


class BackboneConfig(_Section):
    name: str | None
    base_model: str | None = None
    train: bool
    allow_distilled: bool
    t5: bool | None
    max_sequence_length: Annotated[int, Field(ge=0, le=512)] | None
    lora: LoraConfig


class SourceConfig(_Section):
    root: Path
    weight: PositiveFloat = 1.0


class DataConfig(_Section):
    root: Path | None
    weight: PositiveFloat
    sources: dict[str, SourceConfig]
    synthetic: NonNegativeInt
    resolution: Annotated[int, Field(ge=16, le=4096, multiple_of=16)] | None
    aspects: list[Annotated[float, Field(ge=0.125, le=8)]] = Field(min_length=1)
    min_visible: Fraction
    random_crop: Annotated[float, Field(ge=0.1, le=1)]
    flip: bool
    sided_captions: Literal["keep", "swap"]
    rebalance: Fraction
    workers: NonNegativeInt
    max_unreadable: PositiveInt

    @property
    def all_sources(self) -> dict[str, SourceConfig]:
        """The training datasets, by config key."""
        main = {"data.root": SourceConfig(root=self.root, weight=self.weight)} if self.root else {}
        return main | {f"data.sources.{name}": self.sources[name] for name in sorted(self.sources)}


class DropoutConfig(_Section):
    everything: Fraction
    prompt: Fraction
    captions: Fraction
    layout: Fraction
    box: Fraction
    angles: Fraction


class ObjectiveConfig(_Section):
    box_weight: PositiveFloat
    logit_mean: float
    logit_std: PositiveFloat
    loss: str | None


class LoopConfig(_Section):
    epochs: PositiveInt
    steps: PositiveInt | None
    batch_size: PositiveInt
    micro_batch: PositiveInt
    gradient_checkpointing: Fraction | Literal["auto"]
    compile: bool
    max_nonfinite: Annotated[int, Field(ge=1, le=100)]


class LearningRateConfig(_Section):
    encoder: NonNegativeFloat
    adapter: NonNegativeFloat
    gates: NonNegativeFloat
    backbone: NonNegativeFloat
    lora: NonNegativeFloat
    field: NonNegativeFloat | None

    def get_rate(self, group: str) -> float:
        """Return the learning rate of parameter `group`. The `field` rate defaults to the `encoder` rate."""
        rate = getattr(self, group)
        return self.encoder if rate is None else rate


class OptimConfig(_Section):
    lr: LearningRateConfig
    betas: tuple[BelowOne, BelowOne]
    weight_decay: NonNegativeFloat
    max_grad_norm: PositiveFloat | None
    warmup_steps: NonNegativeInt
    decay_fraction: Fraction
    muon: re.Pattern[str] | None


class CacheConfig(_Section):
    dir: Path | None
    latents: bool
    captions: bool
    prompts: bool | Literal["auto"]
    max_prompt_gb: NonNegativeFloat
    lookahead: NonNegativeInt


class CheckpointConfig(_Section):
    every: PositiveInt
    keep: PositiveInt
    milestone_every: NonNegativeInt


class ValidationConfig(_Section):
    every: NonNegativeInt
    root: Path | None
    holdout: BelowOne
    rows: PositiveInt
    pictures: NonNegativeInt


class LogConfig(_Section):
    every: PositiveInt
    trackers: list[str]


# Settings that may change when a run resumes: its length, paths, and performance and logging options.
_MUTABLE_ON_RESUME: dict[str, Any] = {
    **dict.fromkeys(("output_dir", "init_from", "device", "cache", "checkpoint", "validation", "log"), True),
    "backbone": {"name", "base_model", "allow_distilled"},
    "data": {"root": True, "sources": {"__all__": {"root"}}, "workers": True, "max_unreadable": True},
    "train": set(LoopConfig.model_fields) - {"batch_size"},
}


class TrainConfig(_Section):
    """The config of a run. `model` contains the adapter's class and arguments, or is None to train no adapter."""

    output_dir: Path
    seed: Annotated[int, Field(ge=0, lt=2**63)]
    init_from: str | None
    init_partial: bool | None
    precision: Literal["auto", "bf16", "fp32"]
    device: Literal["auto", "cpu"]
    model: dict[str, Any] | None
    backbone: BackboneConfig
    data: DataConfig
    dropout: DropoutConfig
    objective: ObjectiveConfig
    train: LoopConfig
    optim: OptimConfig
    cache: CacheConfig
    checkpoint: CheckpointConfig
    validation: ValidationConfig
    log: LogConfig

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if not self.data.all_sources and not self.data.synthetic:
            raise ValueError("No dataset is set. Add data.root=DIR, or try the trainer with experiment=debug.")
        if self.backbone.name is None and self.init_from is None:
            raise ValueError("No backbone is set. Add backbone.name=DIR_OR_ID, or an adapter with init_from=DIR.")
        if self.init_partial and self.init_from is None:
            raise ValueError("init_partial requires an initial adapter. Add init_from=DIR.")
        if self.model is None and not self.trains_backbone:
            raise ValueError("model=none leaves nothing to train. Add backbone.train=true or backbone.lora.rank=16.")
        if self.backbone.train and self.backbone.lora.rank:
            raise ValueError("backbone.train and backbone.lora.rank are mutually exclusive. Set only one.")
        if self.data.random_crop < 1 and self.cache.latents:
            raise ValueError("Random crops cannot be cached. Add cache.latents=false, or keep data.random_crop=1.")
        return self

    @classmethod
    def parse(cls, settings: Any) -> Self:
        """Validate the plain data `settings`, raising one error that lists every invalid key."""
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            raise PoseAdapterError("\n".join(map(_format_validation_error, error.errors()))) from None

    @property
    def model_target(self) -> str | None:
        """The import path of the adapter's class, or None for `PoseAdapterModel`."""
        target = (self.model or {}).get("_target_")
        return None if target is None else str(target)

    @property
    def model_arguments(self) -> dict[str, Any]:
        """The keyword arguments of the adapter's class."""
        return {name: value for name, value in (self.model or {}).items() if name != "_target_"}

    @property
    def trains_backbone(self) -> bool:
        """Whether the backbone or its LoRA is trainable. If not, a sample without objects has a zero gradient."""
        return self.backbone.train or self.backbone.lora.rank > 0

    @property
    def applied_dropout(self) -> DropoutConfig:
        """`dropout`, with the modes disabled that would make a sample's gradient zero."""
        return self.dropout if self.trains_backbone else self.dropout.model_copy(update={"everything": 0, "layout": 0})

    @property
    def cache_dir(self) -> Path:
        """The root directory of the caches."""
        return self.cache.dir or self.output_dir / "cache"

    def get_recipe(self) -> dict[str, Any]:
        """Return the settings that must not change when a run resumes. They contain no paths."""
        recipe = self.model_dump(mode="json", exclude=_MUTABLE_ON_RESUME)
        if self.validation.holdout and not self.validation.root:  # these remove rows from the training set
            recipe["validation"] = {"holdout": self.validation.holdout, "rows": self.validation.rows}
        return recipe


def _format_validation_error(error: Any) -> str:
    if not error["loc"]:
        return error["msg"].removeprefix("Value error, ")
    key = ".".join(str(part) for part in error["loc"] if not re.search(r"\[|^constrained|^bool$", str(part)))
    if error["input"] is None or error["type"] == "missing":
        return f"{key} is not set. Add {key}=VALUE."
    if error["type"] == "extra_forbidden":
        return f"{key} is not a setting. `poseadapter train --show` lists them."
    return f"{key}={error['input']!r:.60}: {error['msg']}."
