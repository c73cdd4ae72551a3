"""The Z-Image transformer and its attention processor."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from diffusers import ZImageTransformer2DModel
from diffusers.models.attention_processor import Attention
from diffusers.models.transformers.transformer_z_image import ZSingleStreamAttnProcessor
from torch import Tensor
from torch.nn.functional import pad

from poseadapter.attention.installation import InjectionPoint
from poseadapter.attention.processor import BlockConditioning, LayoutAttnProcessor, add_adapter_attention, project_heads
from poseadapter.attention.sparse import MaskRule
from poseadapter.backbones.denoiser import AdapterShape, Denoiser, ForwardArguments, PassConditioning
from poseadapter.backbones.latents import Grid
from poseadapter.backbones.patching import AttributePatch
from poseadapter.backbones.text import TextEmbeddings
from poseadapter.errors import PoseAdapterError


class ZImageLayoutAttnProcessor(LayoutAttnProcessor):
    """Single-stream attention with a layout, which arrives as `attention_mask`: the blocks forward nothing else."""

    stock_classes = (ZSingleStreamAttnProcessor,)

    def __call__(
        self,
        attn: Attention,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: BlockConditioning | Tensor | None = None,
        freqs_cis: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        if not isinstance(layout := attention_mask, BlockConditioning) or freqs_cis is None:
            return self.original(attn, hidden_states, encoder_hidden_states, attention_mask, freqs_cis)
        query = self.compute_query(attn, hidden_states)
        key = project_heads(hidden_states, attn.to_k, attn.heads, attn.norm_k)
        value = project_heads(hidden_states, attn.to_v, attn.heads)
        # Without regions, the mask is the transformer's own (B, S) padding mask.
        mask = layout.mask[:, None, None] if isinstance(layout.mask, Tensor) else layout.mask

        attended = self.compute_attention(_rotate(query, freqs_cis), _rotate(key, freqs_cis), value, mask)
        attended = add_adapter_attention(attended, query, layout)  # equations 4 to 6
        return self.project_output(attn, attended)


def _rotate(heads: Tensor, freqs_cis: Tensor) -> Tensor:
    """Apply the complex (B, S, d / 2) rotary embedding `freqs_cis` to the (B, S, H, d) `heads`."""
    pairs = torch.view_as_complex(heads.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * freqs_cis[:, :, None]).flatten(3).type_as(heads)


class ZImageDenoiser(Denoiser):
    processor_class = ZImageLayoutAttnProcessor
    text_argument = "cap_feats"
    row_padding: ClassVar[int] = 32

    def get_shape(self, transformer: ZImageTransformer2DModel) -> AdapterShape:
        config = transformer.config
        return AdapterShape(config.n_layers, config.n_heads, config.dim // config.n_heads, config.cap_feat_dim)

    def list_injection_points(self, transformer: ZImageTransformer2DModel) -> list[InjectionPoint]:
        joint = [  # the odd blocks ignore the regions, which keeps the image coherent
            InjectionPoint(block, (block.attention,), mask_rule=MaskRule.PADDING if index % 2 else MaskRule.CAPTIONS)
            for index, block in enumerate(transformer.layers)
        ]
        refiners = transformer.context_refiner
        return joint + [InjectionPoint(block, (block.attention,), is_text_only=True) for block in refiners]

    def get_patch_size(self, transformer: ZImageTransformer2DModel) -> int:
        return 2

    def predict_velocity(
        self,
        transformer: ZImageTransformer2DModel,
        x_t: Tensor,
        sigma: Tensor,
        conditioning: PassConditioning,
        **options: Any,
    ) -> Tensor:
        """Z-Image's time is reversed, so its input is 1 - `sigma` and its output is negated."""
        arguments = self.prepare_arguments(transformer, conditioning, options)
        output = transformer(list(x_t[:, :, None]), 1 - sigma, return_dict=False, **arguments)[0]
        return -torch.stack(output)[:, :, 0].float()

    def add_layout(
        self, transformer: ZImageTransformer2DModel, conditioning: PassConditioning, arguments: ForwardArguments
    ) -> ForwardArguments:
        """Also check that the text fits the rotary table. It starts at position 1, and the image follows it."""
        max_length = (transformer.config.axes_lens[0] - 2) // self.row_padding * self.row_padding
        if (length := max(conditioning.text.row_lengths)) > max_length:
            raise PoseAdapterError(
                f"The prompt and the captions have {length} tokens in total, but Z-Image accepts {max_length}. Shorten "
                "the captions, or truncate each text with --max-sequence-length (max_sequence_length= in Python)."
            )
        return super().add_layout(transformer, conditioning, arguments)

    def build_text_arguments(self, text: TextEmbeddings) -> ForwardArguments:
        return {"cap_feats": [row.tokens[0] for row in text.split_rows()]}

    def parse_arguments(
        self, transformer: ZImageTransformer2DModel, arguments: ForwardArguments
    ) -> tuple[TextEmbeddings, Grid, int]:
        height, width = (side // self.get_patch_size(transformer) for side in arguments["x"][0].shape[-2:])
        return TextEmbeddings.stack([TextEmbeddings(row[None]) for row in arguments["cap_feats"]]), (height, width), 0

    def replace_text(self, arguments: ForwardArguments, text: TextEmbeddings) -> ForwardArguments:
        """Also pad a ControlNet's residuals, which span the text tokens as well as the image tokens."""
        lengths = max(text.row_lengths), max(map(len, arguments["cap_feats"]))
        new_length, old_length = (length + -length % self.row_padding for length in lengths)
        residuals = arguments.get("controlnet_block_samples") or {}
        padded = {index: pad(residual, (0, 0, 0, new_length - old_length)) for index, residual in residuals.items()}
        return super().replace_text(arguments, text) | {"controlnet_block_samples": padded or None}

    def create_pass_patches(
        self, transformer: ZImageTransformer2DModel, branch_count: int, grid: Grid
    ) -> list[AttributePatch]:
        """The context refiner is independent of the timestep, and the noise refiner is independent of the text."""
        patches: list[AttributePatch] = [
            (block, "forward", partial(_run_once, block.forward, [])) for block in transformer.context_refiner
        ]
        # The text length shifts all image positions equally, which rotary embeddings ignore, but not their padding.
        if branch_count > 1 and grid[0] * grid[1] % self.row_padding == 0:
            for block in transformer.noise_refiner:
                patches.append((block, "forward", partial(_run_one_branch, block.forward, branch_count)))
        return patches


def _run_once(forward: Callable[..., Tensor], cache: list[Tensor], *arguments: Any) -> Tensor:
    if not cache:
        cache.append(forward(*arguments))
    return cache[0]


def _run_one_branch(forward: Callable[..., Tensor], branch_count: int, *arguments: Tensor | None) -> Tensor:
    last_branch = (None if argument is None else argument.chunk(branch_count)[-1] for argument in arguments)
    return forward(*last_branch).repeat(branch_count, 1, 1)
