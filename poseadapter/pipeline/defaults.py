"""A pipeline's default settings, output sizes and speed options."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, ClassVar

from poseadapter.backbones.limits import check_size, check_vocabulary, get_max_side_tokens
from poseadapter.backbones.model_resolver import get_model_name
from poseadapter.backbones.protocol import Backbone
from poseadapter.backbones.speedups import DEFAULT_SPEEDUP, check_speedup
from poseadapter.errors import PoseAdapterError
from poseadapter.layout import Layout, LayoutLike
from poseadapter.model.compiling import check_compile_requirements, quantize_blocks
from poseadapter.pipeline.control_mode import ControlMode
from poseadapter.pipeline.controlnet_loader import PUBLISHED_DEFAULTS, ControlNetMixin

_DEFAULT_RESOLUTION = 1024
_GUIDE_IMAGE_STRENGTH = 0.4  # diffusers' img2img pipelines default to a strength of 0.6


class DefaultsMixin(ControlNetMixin):
    """The settings of `PoseAdapterPipeline` that persist between calls."""

    backbone: ClassVar[Backbone]
    speedup: float | None = None
    compile_options: dict[str, Any] | None = None

    @property
    def distilled(self) -> bool | None:
        """Whether the model is distilled to a few steps, or None if neither its config nor its name says."""
        if self.config.is_distilled is not None:
            return self.config.is_distilled
        return self.backbone.recipe.is_distilled(get_model_name(self.transformer) or "")

    @property
    def defaults(self) -> dict[str, Any]:
        """The default steps, guidance scale, text length, guide strength and resolution of a layout call."""
        if self.controlnet_name is not None:
            return self._get_backbone_defaults(PUBLISHED_DEFAULTS) | self._controlnet_defaults
        if self.pose_adapter is None:
            return self._get_backbone_defaults(self.backbone.recipe.get_regional_defaults(self.transformer.config))
        adapter = self.pose_adapter.config
        return self._get_backbone_defaults() | {
            name: adapter[name] for name in ("resolution", "max_sequence_length") if adapter.get(name) is not None
        }

    def _get_backbone_defaults(self, route_defaults: dict[str, Any] | None = None) -> dict[str, Any]:
        """Return the family's defaults, overridden by `route_defaults` and then by the model's own."""
        recipe, sample_size = self.backbone.recipe, self.transformer.config.get("sample_size")
        resolution = {"resolution": sample_size * self.vae_scale_factor if sample_size else _DEFAULT_RESOLUTION}
        distilled = recipe.distilled_defaults if self.distilled else {}
        return recipe.defaults | resolution | (route_defaults or {}) | distilled | (self.config.call_defaults or {})

    def enable_fast(self, speedup: float = DEFAULT_SPEEDUP) -> None:
        """Approximate layout calls, so that they take about 1 / `speedup` of the stock pipeline's time."""
        check_speedup(speedup, self.distilled)
        self.speedup = speedup

    def disable_fast(self) -> None:
        """Undo `enable_fast`."""
        self.speedup = None

    def enable_compile(self, fp8: bool = False, **options: Any) -> None:
        """Run layout calls on compiled blocks, with CUDA graphs on a GPU. `options` go to `torch.compile`.

        Call it after moving or offloading the pipeline. The first call at each size compiles. `fp8` also quantises
        the transformer in place, which changes the image slightly.
        """
        is_offloaded = hasattr(self.transformer, "_hf_hook")
        if fp8 or options.get("backend", "inductor") == "inductor":
            check_compile_requirements(self._execution_device, self.transformer.dtype, fp8, is_offloaded)
        if fp8:
            quantize_blocks(self.transformer)
        # A CUDA graph records the addresses of the weights, which offloading changes.
        uses_graphs = self.transformer.device.type == "cuda" and not is_offloaded
        self.compile_options = {"dynamic": False, "mode": "reduce-overhead" if uses_graphs else None} | options

    def describe_control(
        self, layout: LayoutLike, adapter_scale: float = 1.0, guide_strength: float | None = None
    ) -> str:
        """Describe the control that `layout` receives, such as "regional attention and a guide image"."""
        layout = Layout.coerce(layout)
        return self.resolve_control(adapter_scale, guide_strength, layout=layout).describe(layout)

    def control_notes(
        self, layout: LayoutLike, adapter_scale: float = 1.0, guide_strength: float | None = None
    ) -> list[str]:
        """List what that control cannot do for `layout`. A call logs each note once."""
        layout = Layout.coerce(layout)
        return list(self.resolve_control(adapter_scale, guide_strength, layout=layout).iter_notes(layout))

    def resolve_control(
        self,
        adapter_scale: float = 1.0,
        guide_strength: float | None = None,
        regions: bool | None = None,
        has_guide_image: bool = False,
        layout: Layout | None = None,
    ) -> ControlMode:
        """Return the kinds of control that a call with these arguments uses, at the aspect ratio of `layout`."""
        uses_references, is_toy_model = self.backbone.latents.supports_references, bool(self.config.vocabulary)
        is_img2img = has_guide_image and not uses_references and not is_toy_model
        mode = ControlMode.resolve(
            self.pose_adapter,
            adapter_scale,
            regions,
            guide_strength,
            _GUIDE_IMAGE_STRENGTH if is_img2img else self.defaults["guide_strength"],
            is_toy_model,
            has_controlnet=self.controlnet_name is not None,
            has_guide_image=has_guide_image,
            uses_references=uses_references,
        )
        if layout is None:
            return mode
        width, height = layout.compute_size(self.defaults["resolution"], self.backbone.get_token_size(self))
        return replace(mode, aspect=width / height)

    def check_defaults_known(self) -> None:
        """Raise if the default steps and guidance scale are unknown, since the model may or may not be distilled."""
        if self.distilled is None and "num_inference_steps" not in (self.config.call_defaults or {}):
            raise PoseAdapterError(
                "This model does not say whether it is distilled, which determines the steps and the guidance scale. "
                "Set both, or pass --distilled or --no-distilled (is_distilled= in Python)."
            )

    def check_vocabulary(self, texts: Iterable[str]) -> None:
        """Raise if the model lists a vocabulary and `texts` contain other words."""
        check_vocabulary(texts, self.config.vocabulary)

    def get_output_size(self, layout: Layout, width: int | None = None, height: int | None = None) -> tuple[int, int]:
        """Return the width and height at which `layout` is generated. Raise if the backbone does not support them."""
        token_size, resolution = self.backbone.get_token_size(self), self.defaults["resolution"]
        layout = layout.replace(width=width or layout.width, height=height or layout.height)
        size = layout.compute_size(resolution, token_size)
        check_size(size, token_size, get_max_side_tokens(self.transformer.config), resolution)
        return size
