"""Encoding prompts and layouts into the conditioning of the transformer. It is computed once per image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from torch import Tensor

from poseadapter.backbones.latents import Grid
from poseadapter.backbones.protocol import Backbone
from poseadapter.backbones.text import TextEmbeddings, count_prefix_tokens
from poseadapter.backbones.text_encoding import Prompts, TextOptions
from poseadapter.devices import disable_cudnn_attention
from poseadapter.layout import Layout
from poseadapter.model import LayoutBatch
from poseadapter.pipeline.config import PaddingMultiples, SamplingConfig
from poseadapter.pipeline.control_mode import ControlMode
from poseadapter.pipeline.instructions import build_guide_instruction, list_region_captions
from poseadapter.pipeline.layout_conditioning import LayoutConditioning
from poseadapter.pipeline.text_encoder import CachedTextEncoder

_NO_PADDING = PaddingMultiples()


class Branch(Enum):
    """A branch of classifier-free guidance."""

    UNCONDITIONAL = auto()  # the negative prompt
    PROMPT = auto()  # the prompt without the layout
    LAYOUT = auto()  # the prompt and the layout


@dataclass(frozen=True)
class Conditioning:
    """The encoded prompts and layouts of one call."""

    texts: Mapping[Branch, TextEmbeddings]  # one row per image
    layout: LayoutConditioning
    object_texts: TextEmbeddings | None = None  # one row for each of `SamplingConfig.list_object_passes`


def encode_conditioning(backbone: Backbone, encoder: CachedTextEncoder, config: SamplingConfig) -> Conditioning:
    """Encode the prompts and layouts of `config`, using any precomputed embeddings in it."""
    with disable_cudnn_attention():
        layout = encode_layouts(
            backbone,
            encoder,
            config.control,
            config.image_layouts,
            config.grid,
            config.text_options,
            config.padding,
            config.caption_embeds,
        )
        # The prompts come last, so that model offloading leaves no other model on the GPU.
        texts, object_texts = _encode_branch_texts(encoder, config)
    instructions = [build_guide_instruction(config.control, item) for item in config.image_layouts]
    if any(instructions) and isinstance(config.prompt, Prompts):
        layout = replace(layout, instruction_lengths=count_prefix_tokens(encoder.encoders.tokenizer, instructions))
    return Conditioning(texts, layout, object_texts)


def encode_layouts(
    backbone: Backbone,
    encoder: CachedTextEncoder,
    mode: ControlMode,
    layouts: Sequence[Layout],
    grid: Grid,
    text_options: TextOptions,
    padding: PaddingMultiples = _NO_PADDING,
    caption_embeds: Mapping[str, Tensor] | None = None,
) -> LayoutConditioning:
    """Encode `layouts` into adapter keys and values and regional caption embeddings, one batch row per layout.

    `caption_embeds` maps every caption to its precomputed vector for the adapter.
    """
    objects = [item for layout in layouts for item in layout.objects]
    control, region_captions = None, None
    if mode.adapter is not None and objects:
        caption_embeds = caption_embeds or encoder.encode_captions([item.caption for item in objects])
        batch = LayoutBatch.from_layouts(layouts, caption_embeds, mode.adapter.config.caption_width, padding.objects)
        control = mode.adapter(batch.to(encoder.encoders._execution_device), grid, mode.adapter_scale)
    if mode.regions and objects:
        captions = [caption for layout in layouts for caption in list_region_captions(mode, layout)]
        encoded = iter(encoder.encode_regions(captions, text_options))
        region_captions = [[next(encoded) for _ in layout.objects] for layout in layouts]
    caption_multiple = 1 if backbone.denoiser.row_padding else padding.caption_tokens  # such a family pads its own rows
    return LayoutConditioning(layouts, grid, control, region_captions, caption_multiple)


def _encode_branch_texts(
    encoder: CachedTextEncoder, config: SamplingConfig
) -> tuple[dict[Branch, TextEmbeddings], TextEmbeddings | None]:
    """Encode the text of each guidance branch, with one row per image, and that of each per-object pass."""
    sources = dict.fromkeys((Branch.PROMPT, Branch.LAYOUT), config.prompt)
    if config.control.regions and config.background_prompt is not None:
        sources[Branch.LAYOUT] = config.background_prompt
        # Only a pass without the layout, or a callback, reads the full prompt.
        has_prompt_branch = config.control_interval != (0, 1) or config.layout_guidance_scale is not None
        if not has_prompt_branch and set(config.callback_tensor_names) == {"latents"}:
            sources[Branch.PROMPT] = config.background_prompt
    options = config.text_options
    if config.guidance.get_weight(1.0) != 1:
        negative = config.negative_prompt
        if options.clip_skip is not None and isinstance(negative, Prompts):  # it applies to the prompt alone
            negative = TextEmbeddings.stack(encoder.encode_prompts([negative], replace(options, clip_skip=None))[0])
        sources[Branch.UNCONDITIONAL] = negative

    layouts = config.image_layouts
    object_layouts = (
        Layout.parse(
            {"objects": [{"caption": layouts[image].objects[index].caption}], "background": layouts[image].background}
        )
        for image, index in config.list_object_passes()
    )
    prompts = {branch: source for branch, source in sources.items() if isinstance(source, Prompts)}
    object_prompts = Prompts(tuple(layout.full_prompt for layout in object_layouts))
    *encoded, object_rows = encoder.encode_prompts([*prompts.values(), object_prompts], options)
    rows = dict(zip(prompts, encoded, strict=True))
    rows |= {
        branch: text.to(config.device).split_rows() for branch, text in sources.items() if not isinstance(text, Prompts)
    }
    texts = {
        branch: TextEmbeddings.stack([row for row in branch_rows for _ in range(len(layouts) // len(branch_rows))])
        for branch, branch_rows in rows.items()
    }
    return texts, TextEmbeddings.stack(object_rows) if object_rows else None
