"""The pipeline class."""

import inspect
import logging
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache, partial
from typing import Any, Literal, Self

import torch
from diffusers import DiffusionPipeline
from diffusers.utils import BaseOutput
from torch import Tensor

from poseadapter.backbones.families import get_backbone, load_backbone
from poseadapter.backbones.text_encoding import select_text_encoders
from poseadapter.errors import PoseAdapterError
from poseadapter.layout import LayoutLike
from poseadapter.model.backbone_weights import check_fine_tuned_weights_applied
from poseadapter.model.compiling import use_compiled_blocks
from poseadapter.pipeline.arguments import ArgumentsMixin
from poseadapter.pipeline.autoencoding import ImageCodec, PipelineImages
from poseadapter.pipeline.callbacks import run_step_callback
from poseadapter.pipeline.conditioning import Branch, encode_conditioning
from poseadapter.pipeline.config import GuideImage, SamplingConfig, iter_prompts
from poseadapter.pipeline.constraints import LatentConstraint
from poseadapter.pipeline.controlnet import create_draft_config, encode_controlnet_conditioning, use_controlnet
from poseadapter.pipeline.denoising import Step, VelocityFunction, denoise, sample_noise, schedule_steps
from poseadapter.pipeline.embedding_cache import EmbeddingCache
from poseadapter.pipeline.fast import extrapolate_velocity, plan_passes
from poseadapter.pipeline.guidance import BranchPredictor, predict_guided_velocity
from poseadapter.pipeline.guides import encode_image_conditioning
from poseadapter.pipeline.pretrained import PretrainedMixin
from poseadapter.pipeline.text_encoder import CachedTextEncoder

logger = logging.getLogger(__name__)

_CONFIG_PARAMETERS = "call_defaults", "vocabulary", "is_distilled"


class PoseAdapterPipeline(PretrainedMixin, ArgumentsMixin):
    """A text-to-image pipeline that generates each object in its box, at its orientation.

    Each instance is also the stock pipeline of its model family, and takes the same components. It also takes a
    `pose_adapter`, and three settings that `model_index.json` may hold: `call_defaults`, a closed `vocabulary` and
    `is_distilled`.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if hasattr(cls, "backbone"):
            return super().__new__(cls)
        transformer = kwargs["transformer"] if "transformer" in kwargs else args[0]
        return super().__new__(cls.get_family_class(get_backbone(transformer).name))

    @classmethod
    def get_family_class(cls, family: str) -> type[Self]:
        """Return the subclass that also inherits from the stock pipeline of `family`."""
        base: Any = cls
        return base if hasattr(base, "backbone") else _create_family_class(base, family)

    @classmethod
    def from_pipe(cls, pipeline: DiffusionPipeline, **kwargs: Any) -> Self:
        """Share the components of `pipeline`, and its ControlNet. They keep their dtype unless `dtype` is passed."""
        pipe = super().from_pipe(pipeline, **kwargs)
        if isinstance(pipeline, PoseAdapterPipeline):
            pipe.share_controlnet(pipeline)
        return pipe

    def _initialize(self, components: dict[str, Any]) -> None:
        stock_init = self.backbone.pipeline_class.__init__
        stock_parameters = inspect.signature(stock_init).parameters
        stock_init(self, **{name: value for name, value in components.items() if name in stock_parameters})
        self.register_modules(pose_adapter=components["pose_adapter"])
        self.register_to_config(**{name: components[name] for name in _CONFIG_PARAMETERS})
        self._current_timestep: Tensor | None = None
        self.embedding_cache = EmbeddingCache()
        self._logged_notes: set[str] = set()

    @torch.no_grad()
    def __call__(
        self,
        *args: Any,
        layout: LayoutLike | Sequence[LayoutLike] | None = None,
        adapter_scale: float = 1.0,
        layout_guidance_scale: float | None = None,
        control_guidance_start: float = 0.0,
        control_guidance_end: float = 1.0,
        regions: bool | None = None,
        controlnet_end: float | None = None,
        guide_image: GuideImage | Sequence[GuideImage] | None = None,
        guide_strength: float | None = None,
        guide_area: Literal["objects", "canvas"] = "objects",
        caption_embeds: Mapping[str, Tensor] | None = None,
        constraints: Sequence[LatentConstraint] = (),
        **kwargs: Any,
    ) -> BaseOutput:
        """Generate images. Every argument of the stock pipeline keeps its name and meaning.

        Args:
            layout: A `Layout`, a dict, a path, or a list of those. It supplies the default prompt and size. Without
                it, this is the stock pipeline.
            adapter_scale: The adapter's strength, lambda in equation 6. 0 disables every kind of control.
            layout_guidance_scale: A separate guidance scale for the layout. It costs a third, prompt-only branch.
            control_guidance_start, control_guidance_end: The fractions of the steps between which the adapter and
                regional attention apply.
            regions: Whether each object gets its own caption: by regional attention, or with a ControlNet by a pass
                per object. By default it does if there is no adapter.
            controlnet_end: The fraction of the steps that the ControlNet conditions.
            guide_image: An image or a path, or a list of those, that replaces the rendered guide and the ControlNet.
            guide_strength: The fraction of the steps in which the guide image applies. 0 disables it.
            guide_area: Whether the guide applies to its objects alone, or to the entire canvas as in img2img.
            caption_embeds: The result of `encode_captions` for each caption, which is then not encoded again.
            constraints: Target latents for parts of the image. Editing uses them.
        """
        arguments = self._bind_stock_arguments(args, kwargs, layout is not None)
        if layout is None:
            if guide_image is not None:
                raise PoseAdapterError('guide_image requires a layout, which may be just {"prompt": ...}.')
            self.check_vocabulary(iter_prompts(arguments))
            return super().__call__(**arguments)

        options = {
            "layout": layout,
            "adapter_scale": adapter_scale,
            "layout_guidance_scale": layout_guidance_scale,
            "control_guidance_start": control_guidance_start,
            "control_guidance_end": control_guidance_end,
            "regions": regions,
            "controlnet_end": controlnet_end,
            "guide_image": guide_image,
            "guide_strength": guide_strength,
            "guide_area": guide_area,
            "caption_embeds": caption_embeds,
            "constraints": constraints,
        }
        config = self._parse_config(arguments | options)
        check_fine_tuned_weights_applied(self.transformer, self._fine_tuned_weights)
        self._log_notes(config)
        self._interrupt = False  # the stock pipeline's properties expose these two to callbacks
        setattr(self, f"_{self.backbone.recipe.attention_argument}", config.attention_kwargs)

        callback = arguments["callback_on_step_end"]
        if draft := create_draft_config(config, self.defaults["resolution"]):
            control = config.control.with_guide_image(self.resolve_control(has_guide_image=True).guide_strength)
            config = replace(config, control=control, guide_images=tuple(self._generate(draft, callback)))
        images = self._generate(config, callback)
        self.maybe_free_model_hooks()
        return self.backbone.output_class(images=images) if arguments["return_dict"] else (images,)

    def _generate(self, config: SamplingConfig, callback: Callable[..., dict[str, Any]] | None) -> PipelineImages:
        """Encode the conditioning of `config`, denoise and decode."""
        backbone, transformer, codec = self.backbone, self.transformer, ImageCodec.from_pipeline(self)
        self._guidance_scale = config.guidance.scale  # a callback may have changed it during the draft
        controlnet = self.get_controlnet() if config.uses_controlnet else None
        conditioning = encode_conditioning(backbone, self._create_text_encoder(), config)
        steps = schedule_steps(backbone.recipe, self.scheduler, config)
        images = encode_image_conditioning(codec, config, steps)
        predictor = BranchPredictor(backbone, transformer, conditioning, images, config)
        dtype = backbone.recipe.latent_dtype or conditioning.texts[Branch.PROMPT].tokens.dtype
        noise = sample_noise(backbone.denoiser, transformer, config, dtype)

        with ExitStack() as stack:
            if controlnet is not None:
                predictor.controlnet = encode_controlnet_conditioning(controlnet, codec, config, len(steps))
                self.maybe_free_model_hooks()  # an offloaded text encoder must leave before the ControlNet arrives
                stack.enter_context(use_controlnet(controlnet, transformer, config))
            stack.enter_context(backbone.denoiser.restore_stock_attention(transformer))
            stack.enter_context(use_compiled_blocks(transformer, config.compile_options))

            predict: VelocityFunction = lambda x_t, step: predict_guided_velocity(predictor, x_t, step).guided  # noqa: E731
            if config.speedup is not None:
                predict = extrapolate_velocity(predictor, plan_passes(predictor, steps, config.speedup), self.scheduler)
            on_step_end = None
            if callback is not None:
                on_step_end = partial(
                    run_step_callback, partial(callback, self), lambda: self.guidance_scale, predictor
                )
            with closing(self._track_steps(steps)) as tracked_steps:  # so that an error follows the progress bar
                latents = denoise(predict, noise, self.scheduler, tracked_steps, images.constraints, on_step_end)
        return codec.decode_latents(latents, config.output_type)

    @torch.no_grad()
    def cache_text_embeddings(self, layout: LayoutLike | Sequence[LayoutLike], **kwargs: Any) -> None:
        """Encode the texts of a call with these arguments together, so that later calls run no text encoder."""
        # The adapter's output is discarded, and on the full grid it would take memory for every layout at once.
        config = replace(self.parse_call(layout, **kwargs), grid=(1, 1))
        encode_conditioning(self.backbone, self._create_text_encoder(), config)
        self.maybe_free_model_hooks()

    def parse_call(self, layout: LayoutLike | Sequence[LayoutLike], **kwargs: Any) -> SamplingConfig:
        """Validate and parse the arguments of a layout call, without running a model."""
        options = dict(inspect.unwrap(PoseAdapterPipeline.__call__).__kwdefaults__) | {"layout": layout}
        options |= {name: kwargs.pop(name) for name in options.keys() & kwargs.keys()}
        return self._parse_config(self._bind_stock_arguments((), kwargs, has_layout=True) | options)

    @torch.no_grad()
    def encode_captions(self, captions: Sequence[str]) -> Tensor:
        """Encode `captions` to section 3.1's (N, C) caption features, with the backbone's own text encoder."""
        self.check_vocabulary(captions)
        return self.backbone.text.encode_captions(self, captions)

    def _create_text_encoder(self) -> CachedTextEncoder:
        """Return the text encoders, without T5 if the adapter was trained without it."""
        omits_t5 = self.pose_adapter is not None and not self.pose_adapter.config.use_t5
        encoders = select_text_encoders(self, self.backbone.text.optional_components if omits_t5 else ())
        return CachedTextEncoder(self.backbone.text, encoders, self.embedding_cache)

    def _log_notes(self, config: SamplingConfig) -> None:
        for note in (note for layout in config.layouts for note in config.control.iter_notes(layout)):
            if note not in self._logged_notes:
                self._logged_notes.add(note)
                logger.warning(note)

    def _track_steps(self, steps: Sequence[Step]) -> Generator[Step]:
        """Yield `steps` until the pipeline is interrupted, updating its progress bar and `current_timestep`."""
        self._num_timesteps = len(steps)
        with self.progress_bar(total=len(steps)) as progress_bar:
            for step in steps:
                if self.interrupt:
                    break
                self._current_timestep = step.timestep
                yield step
                progress_bar.update()
        self._current_timestep = None


@cache
def _create_family_class(base: type[PoseAdapterPipeline], family: str) -> Any:
    """Subclass `base` for `family`. Diffusers reads a pipeline's components from the signature of its `__init__`."""
    backbone = load_backbone(family)
    stock_class, kind = backbone.pipeline_class, inspect.Parameter.POSITIONAL_OR_KEYWORD
    optional_components = [*backbone.text.optional_components, "pose_adapter"]
    stock_parameters = inspect.signature(stock_class.__init__).parameters
    defaults = {name: parameter.default for name, parameter in stock_parameters.items()}
    defaults |= dict.fromkeys((*optional_components, *_CONFIG_PARAMETERS))
    signature = inspect.Signature([inspect.Parameter(name, kind, default=value) for name, value in defaults.items()])

    def initialize(self: PoseAdapterPipeline, *args: Any, **kwargs: Any) -> None:
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        self._initialize({name: value for name, value in bound.arguments.items() if name != "self"})

    vars(initialize)["__signature__"] = signature
    members = {
        "__init__": initialize,
        "__module__": base.__module__,
        "backbone": backbone,
        # The adapter comes first, so that a call that does not run it leaves no other model on the device.
        "model_cpu_offload_seq": f"pose_adapter->{stock_class.model_cpu_offload_seq}",
        "_optional_components": [*stock_class._optional_components, *optional_components],
    }
    return type(base.__name__, (base, stock_class), members)
