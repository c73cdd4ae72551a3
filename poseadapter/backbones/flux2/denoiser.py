"""The FLUX.2 transformer and its attention processor."""

from typing import Any

import torch
from diffusers import Flux2Transformer2DModel
from diffusers.models.embeddings import apply_rotary_emb
from diffusers.models.transformers.transformer_flux2 import (
    Flux2Attention,
    Flux2AttnProcessor,
    Flux2ParallelSelfAttention,
    Flux2ParallelSelfAttnProcessor,
)
from torch import Tensor
from torch.nn.functional import pad

from poseadapter.attention.installation import InjectionPoint
from poseadapter.attention.processor import BlockConditioning, LayoutAttnProcessor, add_adapter_attention, project_heads
from poseadapter.attention.sparse import MaskRule
from poseadapter.backbones.denoiser import AdapterShape, Denoiser, ForwardArguments, PassConditioning
from poseadapter.backbones.flux2.latents import Flux2LatentFormat, create_position_ids
from poseadapter.backbones.latents import Grid
from poseadapter.backbones.text import TextEmbeddings

type RotaryEmbedding = tuple[Tensor, Tensor]


class Flux2LayoutAttnProcessor(LayoutAttnProcessor):
    """Attention with a layout, in double-stream and single-stream blocks."""

    stock_classes = Flux2AttnProcessor, Flux2ParallelSelfAttnProcessor

    def __call__(
        self,
        attn: Flux2Attention | Flux2ParallelSelfAttention,
        hidden_states: Tensor,
        *args: Any,
        layout: BlockConditioning | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        if layout is None:
            return self.original(attn, hidden_states, *args)
        *text, attention_mask, rotary = args  # see `list_positional_names`
        layout = layout._replace(mask=attention_mask) if layout.mask is None else layout
        if isinstance(attn, Flux2ParallelSelfAttention):
            return self._run_single_stream(attn, hidden_states, rotary, layout)
        return self._run_double_stream(attn, hidden_states, text[0], rotary, layout)

    def _run_double_stream(
        self, attn: Flux2Attention, image: Tensor, text: Tensor, rotary: RotaryEmbedding, layout: BlockConditioning
    ) -> tuple[Tensor, Tensor]:
        heads, image_query = attn.heads, self.compute_query(attn, image)
        image_key = project_heads(image, attn.to_k, heads, attn.norm_k)
        query = torch.cat([project_heads(text, attn.add_q_proj, heads, attn.norm_added_q), image_query], dim=1)
        key = torch.cat([project_heads(text, attn.add_k_proj, heads, attn.norm_added_k), image_key], dim=1)
        value = torch.cat([project_heads(text, attn.add_v_proj, heads), project_heads(image, attn.to_v, heads)], dim=1)

        attended = self.compute_attention(*_rotate(query, key, rotary), value, layout.mask)  # regional attention
        attended_text, attended_image = attended[:, : text.shape[1]], attended[:, text.shape[1] :]
        attended_image = add_adapter_attention(attended_image, image_query, layout)  # equations 4 to 6
        return self.project_output(attn, attended_image), attn.to_add_out(attended_text)

    def _run_single_stream(
        self, attn: Flux2ParallelSelfAttention, tokens: Tensor, rotary: RotaryEmbedding, layout: BlockConditioning
    ) -> Tensor:
        projected = attn.to_qkv_mlp_proj(tokens)
        query, key, value = projected[..., : 3 * attn.inner_dim].unflatten(-1, (3, attn.heads, -1)).unbind(2)
        query, key = attn.norm_q(query), attn.norm_k(key)

        attended = self.compute_attention(*_rotate(query, key, rotary), value, layout.mask)  # regional attention
        attended = add_adapter_attention(attended, query, layout)  # equations 4 to 6
        return attn.to_out(torch.cat([attended, attn.mlp_act_fn(projected[..., 3 * attn.inner_dim :])], dim=-1))

    def list_positional_names(self, attn: Flux2Attention | Flux2ParallelSelfAttention) -> list[str]:
        text = [] if isinstance(attn, Flux2ParallelSelfAttention) else ["encoder_hidden_states"]
        return ["hidden_states", *text, "attention_mask", "image_rotary_emb"]

    def compute_query(self, attn: Flux2Attention | Flux2ParallelSelfAttention, hidden_states: Tensor) -> Tensor:
        if isinstance(attn, Flux2ParallelSelfAttention):
            query = attn.to_qkv_mlp_proj(hidden_states)[..., : attn.inner_dim]
            return attn.norm_q(query.unflatten(-1, (attn.heads, -1)))
        return super().compute_query(attn, hidden_states)

    def project_output(self, attn: Flux2Attention | Flux2ParallelSelfAttention, attended: Tensor) -> Tensor:
        if isinstance(attn, Flux2ParallelSelfAttention):
            return attn.to_out(pad(attended, (0, attn.mlp_hidden_dim)))
        return super().project_output(attn, attended)


def _rotate(query: Tensor, key: Tensor, rotary: RotaryEmbedding) -> tuple[Tensor, Tensor]:
    return apply_rotary_emb(query, rotary, sequence_dim=1), apply_rotary_emb(key, rotary, sequence_dim=1)


class Flux2Denoiser(Denoiser):
    processor_class = Flux2LayoutAttnProcessor
    text_first = True
    _latents = Flux2LatentFormat()

    def get_shape(self, transformer: Flux2Transformer2DModel) -> AdapterShape:
        config = transformer.config
        block_count = config.num_layers + config.num_single_layers
        return AdapterShape(
            block_count, config.num_attention_heads, config.attention_head_dim, config.joint_attention_dim
        )

    def list_injection_points(self, transformer: Flux2Transformer2DModel) -> list[InjectionPoint]:
        double = [InjectionPoint(block, (block.attn,)) for block in transformer.transformer_blocks]
        single = [InjectionPoint(block, (block.attn,), True) for block in transformer.single_transformer_blocks]
        return [point._replace(mask_rule=MaskRule.CAPTIONS_AND_BOXES) for point in double + single]

    def get_patch_size(self, transformer: Flux2Transformer2DModel) -> int:
        return 1  # `Flux2LatentFormat` has already moved each 2 x 2 patch into the channels

    def predict_velocity(
        self,
        transformer: Flux2Transformer2DModel,
        x_t: Tensor,
        sigma: Tensor,
        conditioning: PassConditioning,
        **options: Any,
    ) -> Tensor:
        grid = x_t.shape[2], x_t.shape[3]
        tokens, positions = self._latents.pack(x_t), create_position_ids(x_t)
        if (references := conditioning.references) is not None:
            tokens = torch.cat([tokens, references.tokens.to(tokens)], dim=1)
            positions = torch.cat([positions, references.positions])
        arguments = self.prepare_arguments(transformer, conditioning, options)
        output = transformer(hidden_states=tokens, timestep=sigma, img_ids=positions, return_dict=False, **arguments)[0]
        return self._latents.unpack(output[:, : grid[0] * grid[1]], grid)

    def build_text_arguments(self, text: TextEmbeddings) -> ForwardArguments:
        positions = torch.arange(text.tokens.shape[1], device=text.tokens.device)
        return {"encoder_hidden_states": text.tokens, "txt_ids": pad(positions[:, None], (3, 0))}

    def parse_arguments(
        self, transformer: Flux2Transformer2DModel, arguments: ForwardArguments
    ) -> tuple[TextEmbeddings, Grid, int]:
        token_count = arguments["hidden_states"].shape[1]
        positions = arguments["img_ids"].reshape(-1, 4)[:token_count].cpu()
        _, height, width, _ = (positions[positions[:, 0] == 0].amax(0).long() + 1).tolist()
        return TextEmbeddings(arguments["encoder_hidden_states"]), (height, width), token_count - height * width
