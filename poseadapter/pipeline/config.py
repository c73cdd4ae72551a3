"""The arguments of a layout call, validated and parsed into a frozen config before anything is encoded."""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL.Image import Image
from torch import Tensor

from poseadapter.backbones.latents import Grid
from poseadapter.backbones.protocol import Backbone
from poseadapter.backbones.recipe import GuidanceConfig, ScheduleConfig
from poseadapter.backbones.text import TextEmbeddings
from poseadapter.backbones.text_encoding import Prompts, TextOptions
from poseadapter.errors import PoseAdapterError
from poseadapter.io.images import normalize_image, open_image
from poseadapter.layout import Layout, LayoutLike
from poseadapter.pipeline.constraints import LatentConstraint
from poseadapter.pipeline.control_mode import ControlMode
from poseadapter.pipeline.instructions import prepend_instruction

type GuideImage = Image | str | Path
type CallArguments = dict[str, Any]  # the arguments of `PoseAdapterPipeline.__call__`, by name


class PaddingMultiples(NamedTuple):
    """The multiples to which objects and caption tokens are padded. The padding is masked."""

    objects: int = 1
    caption_tokens: int = 1


@dataclass(frozen=True, kw_only=True)
class SamplingConfig:
    """Everything that determines the images of one layout call, except the models."""

    layouts: tuple[Layout, ...]  # one per prompt
    image_layouts: tuple[Layout, ...]  # one per image, with the azimuths that its seed supplies
    size: tuple[int, int]  # width and height in pixels
    grid: Grid
    device: torch.device

    prompt: Prompts | TextEmbeddings
    negative_prompt: Prompts | TextEmbeddings
    background_prompt: Prompts | None  # for the tokens outside the boxes, if that differs from `prompt`
    text_options: TextOptions
    caption_embeds: Mapping[str, Tensor] | None

    control: ControlMode
    control_interval: tuple[float, float]  # the fractions of the steps between which the layout applies
    controlnet_end: float  # the fraction of the steps that the ControlNet conditions
    guide_images: tuple[Image, ...]  # the user's guide for each image, or none
    guide_covers_canvas: bool
    reference_images: tuple[Image, ...]
    constraints: tuple[LatentConstraint, ...]

    schedule: ScheduleConfig
    guidance: GuidanceConfig
    layout_guidance_scale: float | None
    attention_kwargs: Mapping[str, Any] | None
    generator: torch.Generator | list[torch.Generator] | None
    latents: Tensor | None
    output_type: str
    callback_tensor_names: tuple[str, ...]

    speedup: float | None
    compile_options: Mapping[str, Any] | None
    padding: PaddingMultiples

    @property
    def uses_controlnet(self) -> bool:
        """Whether the ControlNet conditions any image."""
        return any(map(self.control.uses_controlnet, self.layouts))

    def list_object_passes(self) -> list[tuple[int, int]]:
        """List the image index and object index of each object that gets its own ControlNet pass."""
        return [
            (image_index, object_index)
            for image_index, layout in enumerate(self.image_layouts)
            for object_index, item in enumerate(layout.objects)
            if self.control.object_passes and len(layout.objects) > 1 and item.box
        ]


def parse_sampling_config(
    backbone: Backbone,
    arguments: CallArguments,
    *,
    control: ControlMode,
    token_size: int,
    device: torch.device,
    is_distilled: bool,
    speedup: float | None,
    compile_options: Mapping[str, Any] | None,
) -> SamplingConfig:
    """Parse `arguments`, which `broadcast_prompts` has completed. The other parameters describe the pipeline."""
    start, end = arguments["control_guidance_start"], arguments["control_guidance_end"]
    if not 0 <= start < end <= 1:
        raise PoseAdapterError(
            f"Expected 0 <= control_guidance_start < control_guidance_end <= 1, got {start} and {end}."
        )
    for name in "guidance_scale", "layout_guidance_scale":
        if not math.isfinite(arguments[name] or 0):
            raise PoseAdapterError(f"Expected a finite {name}, got {arguments[name]}.")
    if not 0 < (controlnet_end := arguments["controlnet_end"]) <= 1:
        raise PoseAdapterError(
            f"Expected 0 < controlnet_end <= 1, got {controlnet_end}. To disable the ControlNet, use --controlnet none."
        )
    if control.controlnet and start >= controlnet_end:
        raise PoseAdapterError(
            f"Expected control_guidance_start < controlnet_end, got {start} and {controlnet_end:.3g}."
        )
    if (length := arguments["max_sequence_length"]) < (minimum := 0 if backbone.text.optional_components else 1):
        raise PoseAdapterError(f"Expected a max_sequence_length of at least {minimum}, got {length}.")
    if arguments["guide_area"] not in ("objects", "canvas"):
        raise PoseAdapterError(f'Expected guide_area to be "objects" or "canvas", got {arguments["guide_area"]!r}.')
    if any(value is not None for name, value in arguments.items() if name.startswith("ip_adapter")):
        raise PoseAdapterError("An IP-Adapter image requires the stock pipeline. Use apply_layout on that pipeline.")

    size, attention_kwargs = (arguments["width"], arguments["height"]), arguments[backbone.recipe.attention_argument]
    # A 3D layout is projected again at the output's aspect ratio.
    layouts = tuple(item.replace(width=size[0], height=size[1]) if item.is_3d else item for item in arguments["layout"])
    reference_images = () if arguments.get("image") is None else tuple(ensure_list(arguments["image"]))
    control = replace(control, aspect=size[0] / size[1], user_reference_count=len(reference_images))
    for layout in layouts:
        control.check_photos_supported(layout)

    def add_instructions(prompts: Prompts) -> Prompts:
        return replace(
            prompts, texts=tuple(map(partial(prepend_instruction, control), layouts, prompts.texts, strict=True))
        )

    has_custom_prompt = any(value is not None for name, value in arguments.items() if name.startswith("prompt"))
    prompt = _parse_prompts(backbone, arguments, "", tuple(map(control.get_prompt, layouts)))
    image_layouts = [layout for layout in layouts for _ in range(arguments["num_images_per_prompt"])]
    seeds = _list_seeds(arguments["generator"], len(image_layouts), device)
    background_prompt = None if has_custom_prompt else _get_background_prompt(layouts)
    output_layers = arguments.get("text_encoder_out_layers")
    return SamplingConfig(
        layouts=layouts,
        image_layouts=tuple(map(control.complete_layout, image_layouts, seeds, strict=True)),
        size=size,
        grid=(arguments["height"] // token_size, arguments["width"] // token_size),
        device=device,
        prompt=add_instructions(prompt) if isinstance(prompt, Prompts) else prompt,
        negative_prompt=_parse_prompts(backbone, arguments, "negative_", ("",)),
        background_prompt=background_prompt and add_instructions(background_prompt),
        text_options=TextOptions(
            arguments["max_sequence_length"],
            arguments.get("clip_skip"),
            (attention_kwargs or {}).get("scale"),
            None if output_layers is None else tuple(output_layers),
            arguments["can_extend_text"],
        ),
        caption_embeds=arguments["caption_embeds"],
        control=control,
        control_interval=(start, end),
        controlnet_end=controlnet_end,
        guide_images=_open_guide_images(arguments["guide_image"], len(seeds)) if control.has_guide_image else (),
        guide_covers_canvas=arguments["guide_area"] == "canvas",
        reference_images=reference_images,
        constraints=tuple(arguments["constraints"]),
        schedule=ScheduleConfig(arguments["num_inference_steps"], arguments["sigmas"], arguments.get("mu")),
        guidance=backbone.recipe.parse_guidance(arguments, is_distilled),
        layout_guidance_scale=arguments["layout_guidance_scale"],
        attention_kwargs=attention_kwargs,
        generator=arguments["generator"],
        latents=arguments["latents"],
        output_type=arguments["output_type"],
        callback_tensor_names=tuple(arguments["callback_on_step_end_tensor_inputs"]),
        speedup=speedup,
        compile_options=compile_options,
        padding=choose_padding(device, compile_options is not None),
    )


def choose_padding(device: torch.device, is_compiled: bool) -> PaddingMultiples:
    """Choose padding that lets layouts share shapes. Each new shape costs a compilation, or a cuDNN plan on CUDA."""
    if is_compiled:
        return PaddingMultiples(objects=8, caption_tokens=32)
    return PaddingMultiples(caption_tokens=16) if device.type == "cuda" else PaddingMultiples()


def ensure_list(value: Any) -> list[Any]:
    """Return a list or tuple `value` as a list, and wrap anything else in one."""
    return list(value) if isinstance(value, list | tuple) else [value]


def iter_prompts(arguments: CallArguments) -> Iterator[str]:
    """Yield every prompt and negative prompt in `arguments`."""
    return (text for name in _list_prompt_names(arguments) for text in ensure_list(arguments[name] or []))


def parse_layouts(layout: LayoutLike | Sequence[LayoutLike], prompt_count: int = 1) -> list[Layout]:
    """Parse `layout` into one `Layout` per prompt. A single layout is repeated `prompt_count` times."""
    sources = ensure_list(layout)
    names = ["layout"] if len(sources) == 1 else [f"layout[{index}]" for index in range(len(sources))]
    layouts = [Layout.coerce(source, name) for source, name in zip(sources, names, strict=True)]
    if not layouts or (len(layouts) != prompt_count and 1 not in (len(layouts), prompt_count)):
        raise PoseAdapterError(
            f"Expected one layout, or one per prompt, got {len(layouts)} layouts for {prompt_count} prompts."
        )
    return layouts * prompt_count if len(layouts) == 1 else layouts


def broadcast_prompts(arguments: CallArguments, layout_count: int) -> CallArguments:
    """Return `arguments` with `layout_count` entries in each prompt and prompt embedding."""
    arguments = dict(arguments)
    for name in _list_prompt_names(arguments):
        if arguments[name] is not None:
            texts = ensure_list(arguments[name])
            if len(texts) not in (1, layout_count):
                raise PoseAdapterError(
                    f"Expected one {name}, or one per layout, got {len(texts)} texts for {layout_count} layouts."
                )
            arguments[name] = texts * layout_count if len(texts) == 1 else texts
    for name, value in arguments.items():
        if name.endswith("prompt_embeds") and value is not None and len(value) == 1:
            is_list = isinstance(value, list)
            arguments[name] = value * layout_count if is_list else value.repeat_interleave(layout_count, 0)
    return arguments


def _list_seeds(
    generator: torch.Generator | list[torch.Generator] | None, image_count: int, device: torch.device
) -> list[int]:
    """Return a seed for each image, from which missing azimuths are derived. It leaves `generator` unchanged."""
    if not isinstance(generator, list):
        first_seed = zlib.crc32(torch.get_rng_state().numpy()) if generator is None else generator.initial_seed()
        if generator is None and device.type in ("cuda", "mps"):
            torch.rand(())  # the noise advances only the device's generator, so every call would get the same seed
        return [first_seed + index for index in range(image_count)]
    if len(generator) != image_count:
        raise PoseAdapterError(
            f"Expected one generator, or one per image, got {len(generator)} generators for {image_count} images."
        )
    return [item.initial_seed() for item in generator]


def _open_guide_images(guide_image: GuideImage | Sequence[GuideImage], image_count: int) -> tuple[Image, ...]:
    sources = ensure_list(guide_image)
    if not sources or image_count % len(sources):
        raise PoseAdapterError(
            f"Expected one guide image, or one per layout or image, got {len(sources)} for {image_count} images."
        )
    images = [normalize_image(source) if isinstance(source, Image) else open_image(source) for source in sources]
    return tuple(image for image in images for _ in range(image_count // len(images)))


def _list_prompt_names(arguments: CallArguments) -> list[str]:
    return [name for name in arguments if "prompt" in name and not name.endswith(("embeds", "per_prompt"))]


def _parse_prompts(
    backbone: Backbone, arguments: CallArguments, prefix: str, default: tuple[str, ...]
) -> Prompts | TextEmbeddings:
    """Parse the prompt arguments whose names start with `prefix`. `default` replaces a missing first prompt."""
    if (embeds := arguments.get(f"{prefix}prompt_embeds")) is not None:
        return backbone.text.from_prompt_embeds(embeds, arguments.get(f"{prefix}pooled_prompt_embeds"))
    first, second, third = (tuple(arguments.get(f"{prefix}prompt{suffix}") or ()) for suffix in ("", "_2", "_3"))
    count = max(map(len, (default, second, third)))
    return Prompts(first or default * (count // len(default)), second or None, third or None)


def _get_background_prompt(layouts: Sequence[Layout]) -> Prompts | None:
    """Return the text for the tokens outside the boxes. A prompt that lists the objects would duplicate them there."""
    texts = tuple(layout.prompt or layout.background or layout.full_prompt for layout in layouts)
    return None if texts == tuple(layout.full_prompt for layout in layouts) else Prompts(texts)
