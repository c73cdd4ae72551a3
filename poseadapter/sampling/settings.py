"""Per-image generation settings."""

import sys
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields, replace
from typing import TYPE_CHECKING, Any

lazy import torch
lazy from PIL.Image import Image

from poseadapter.layout import Layout
lazy from poseadapter.pipeline import PoseAdapterPipeline
lazy from poseadapter.pipeline.control_mode import ControlMode

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

_ARGUMENT_NAMES = {"steps": "num_inference_steps", "guide": "guide_image"}  # where the pipeline's names differ


@dataclass(frozen=True)
class Settings:
    """The settings of one image. None selects the model's default, or seed 0."""

    seed: int | None = None
    steps: int | None = None
    guidance_scale: float | None = None
    negative_prompt: str | None = None
    adapter_scale: float | None = None
    guide_strength: float | None = None
    guide: str | None = None  # the path of a guide image
    controlnet_end: float | None = None
    regions: bool | None = None
    max_sequence_length: int | None = None

    def with_defaults(self, pipe: PoseAdapterPipeline) -> Settings:
        """Return these settings with the defaults of `pipe` filled in.

        `guide_strength` stays None where an explicit value would add the automatic proxies to the guide.
        """
        if self.steps is None or self.guidance_scale is None:
            pipe.check_defaults_known()
        defaults, control = pipe.defaults, pipe.resolve_control(has_guide_image=self.guide is not None)
        default_settings = Settings(
            seed=0,
            steps=defaults["num_inference_steps"],
            guidance_scale=defaults["guidance_scale"],
            adapter_scale=1.0,
            guide_strength=None if control.only_meshes and not control.has_guide_image else control.guide_strength,
            controlnet_end=defaults["controlnet_end"] if control.controlnet else None,
        )
        return merge_settings(default_settings, self)

    def to_pipeline_arguments(self, pipe: PoseAdapterPipeline) -> dict[str, Any]:
        """Return the keyword arguments for calling `pipe`, except `generator`."""
        settings = self.with_defaults(pipe)
        arguments = asdict(settings)
        del arguments["seed"]
        return {_ARGUMENT_NAMES.get(name, name): value for name, value in arguments.items()}

    def resolve_control(self, pipe: PoseAdapterPipeline, layout: Layout) -> ControlMode:
        """Return the kinds of control that `pipe` uses for `layout` with these settings."""
        scale = 1.0 if self.adapter_scale is None else self.adapter_scale
        return pipe.resolve_control(scale, self.guide_strength, self.regions, self.guide is not None, layout)

    def describe_control(self, pipe: PoseAdapterPipeline, layout: Layout) -> str:
        """Return a short description of the control mode that `pipe` uses for `layout`."""
        return self.resolve_control(pipe, layout).describe(layout)


def merge_settings[T: DataclassInstance](base: T, overrides: T) -> T:
    """Return `base` updated with each field of `overrides` that is not at its default."""
    changes = {
        field.name: getattr(overrides, field.name)
        for field in fields(overrides)
        if getattr(overrides, field.name) is not field.default
    }
    return replace(base, **changes)


def print_control_modes(pipe: PoseAdapterPipeline, jobs: Iterable[tuple[Layout, Settings]]) -> None:
    """Print to standard error the distinct control modes that `pipe` uses for `jobs`."""
    modes = dict.fromkeys(settings.describe_control(pipe, layout) for layout, settings in jobs)
    print(f"Control: {'; '.join(modes)}.", file=sys.stderr)


def draw(pipe: PoseAdapterPipeline, layout: Layout, settings: Settings, **pipeline_kwargs: Any) -> Image:
    """Generate one image of `layout` with `settings`. `pipeline_kwargs` override the arguments of `pipe`.

    The noise is sampled on the CPU, so a seed gives the same noise on every device.
    """
    arguments: dict[str, Any] = {"generator": torch.Generator().manual_seed(settings.seed or 0)}
    return pipe(layout=layout, **arguments | settings.to_pipeline_arguments(pipe) | pipeline_kwargs).images[0]
