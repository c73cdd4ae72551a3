"""The SD3 transformer and its attention processor."""

from typing import Any

import torch
from diffusers import SD3Transformer2DModel
from diffusers.models.attention_processor import Attention, JointAttnProcessor2_0
from torch import Tensor

from poseadapter.attention.installation import InjectionPoint, get_original_processor
from poseadapter.attention.processor import BlockConditioning, LayoutAttnProcessor, add_adapter_attention, project_heads
from poseadapter.attention.sparse import MaskRule
from poseadapter.backbones.denoiser import AdapterShape, Denoiser, ForwardArguments, PassConditioning
from poseadapter.backbones.latents import Grid
from poseadapter.backbones.text import TextEmbeddings, get_unpadded_token_counts


class SD3LayoutAttnProcessor(LayoutAttnProcessor):
    """Joint attention with a layout. The stock processor accepts `attention_mask` and ignores it."""

    stock_classes = (JointAttnProcessor2_0,)

    def __call__(
        self,
        attn: Attention,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        layout: BlockConditioning | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        image, text, heads = hidden_states, encoder_hidden_states, attn.heads
        if layout is None or text is None:
            return self.original(attn, image, text, attention_mask)
        query = image_query = self.compute_query(attn, image)
        image_key = project_heads(image, attn.to_k, heads, attn.norm_k)
        key = torch.cat([image_key, project_heads(text, attn.add_k_proj, heads, attn.norm_added_k)], dim=1)
        value = torch.cat([project_heads(image, attn.to_v, heads), project_heads(text, attn.add_v_proj, heads)], dim=1)
        if not attn.context_pre_only:  # the last block discards its text output
            query = torch.cat([query, project_heads(text, attn.add_q_proj, heads, attn.norm_added_q)], dim=1)

        attended = self.compute_attention(query, key, value, layout.mask)  # regional attention
        attended_image, attended_text = (part.contiguous() for part in attended.tensor_split([image.shape[1]], dim=1))
        attended_image = add_adapter_attention(attended_image, image_query, layout)  # equations 4 to 6
        text = text if attn.context_pre_only else attn.to_add_out(attended_text)
        return self.project_output(attn, attended_image), text

    def is_unconditioned(self, attn: Attention) -> bool:
        return attn.added_kv_proj_dim is None  # SD3.5's image-only `attn2`


class SD3Denoiser(Denoiser):
    processor_class = SD3LayoutAttnProcessor

    def get_shape(self, transformer: SD3Transformer2DModel) -> AdapterShape:
        config = transformer.config
        return AdapterShape(
            config.num_layers, config.num_attention_heads, config.attention_head_dim, config.pooled_projection_dim
        )

    def list_injection_points(self, transformer: SD3Transformer2DModel) -> list[InjectionPoint]:
        # Separated boxes can split the image, unless an unmasked `attn2` connects them, as in SD3.5 Medium.
        rule = MaskRule.CAPTIONS_AND_BOXES if transformer.config.dual_attention_layers else MaskRule.CAPTIONS
        return [
            InjectionPoint(block, (block.attn,) if block.attn2 is None else (block.attn, block.attn2), mask_rule=rule)
            for block in transformer.transformer_blocks
        ]

    def get_patch_size(self, transformer: SD3Transformer2DModel) -> int:
        return transformer.config.patch_size

    def predict_velocity(
        self,
        transformer: SD3Transformer2DModel,
        x_t: Tensor,
        sigma: Tensor,
        conditioning: PassConditioning,
        **options: Any,
    ) -> Tensor:
        arguments = self.prepare_arguments(transformer, conditioning, options)
        return transformer(hidden_states=x_t, timestep=1000 * sigma, return_dict=False, **arguments)[0]

    def build_text_arguments(self, text: TextEmbeddings) -> ForwardArguments:
        return {"encoder_hidden_states": text.tokens, "pooled_projections": text.pooled}

    def parse_arguments(
        self, transformer: SD3Transformer2DModel, arguments: ForwardArguments
    ) -> tuple[TextEmbeddings, Grid, int]:
        height, width = (side // self.get_patch_size(transformer) for side in arguments["hidden_states"].shape[-2:])
        return TextEmbeddings(arguments["encoder_hidden_states"], arguments["pooled_projections"]), (height, width), 0

    def merge_padding_tokens(self, transformer: SD3Transformer2DModel, text: TextEmbeddings) -> TextEmbeddings:
        """Merge the zero tokens that replace an absent T5. They stay identical in every block, so this is exact."""
        processors = (get_original_processor(block.attn) for block in transformer.transformer_blocks)
        if any(type(processor) is not JointAttnProcessor2_0 for processor in processors):
            return text
        length, zero_count = text.tokens.shape[1], int((~text.tokens.any(dim=2).any(dim=0)).flip(0).cumprod(0).sum())
        if zero_count <= 1:
            return text
        counts = get_unpadded_token_counts(length - zero_count, length)
        return TextEmbeddings.stack([row.select_tokens(counts) for row in text.split_rows()])
