"""The adapter model, which encodes layouts into keys and values for each block of the backbone."""

from typing import Any, Self

import torch
from diffusers import ModelMixin  # noqa: F401 (a saved pipeline looks for it in this module, to know how to load)
from diffusers.configuration_utils import register_to_config
from einops import rearrange
from torch import Tensor, nn

from poseadapter.attention.streams import BlockControl, Control, Mask, Stream
from poseadapter.backbones.families import get_backbone
from poseadapter.backbones.latents import Grid
from poseadapter.errors import PoseAdapterError
from poseadapter.model.batch import LayoutBatch
from poseadapter.model.encoder import ObjectEncoder, PartTokens
from poseadapter.model.field import PoseField
from poseadapter.model.masks import build_global_mask, build_local_mask
from poseadapter.model.scene import SceneTransformer
from poseadapter.model.storage import StoredAdapter, get_backbone_metadata

PAPER_WIDTH = 1536


class KeyValueProjection(nn.Module):
    """One block's W_k, RMSNorm and W_v, which both streams share (equations 4 and 5)."""

    def __init__(self, width: int, heads: int, head_size: int) -> None:
        super().__init__()
        self.heads = heads
        self.to_k = nn.Linear(width, heads * head_size, bias=False)
        self.to_v = nn.Linear(width, heads * head_size, bias=False)
        self.norm_k = nn.RMSNorm(head_size, eps=1e-6)
        # The global stream has no gate, so only zero values make an untrained adapter exactly the backbone.
        nn.init.zeros_(self.to_v.weight)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Project (B, M, D) `tokens` to keys and values, each (B, H, M, d)."""
        keys, values = (
            rearrange(layer(tokens), "b m (h d) -> b h m d", h=self.heads) for layer in (self.to_k, self.to_v)
        )
        return self.norm_k(keys.to(self.norm_k.weight.dtype)).to(values.dtype), values


class Gates(nn.Module):
    """Equation 6's gamma, one for each block. It is a module so that offloading hooks move it to the device."""

    def __init__(self, blocks: int, initial_value: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((blocks,), float(initial_value)))

    def forward(self, scale: Tensor) -> Tensor:
        return self.weight * scale


class PoseAdapterModel(StoredAdapter):
    """Encodes layouts into a `Control` for a transformer. The defaults are the paper's, on SD3.5 Medium.

    Args:
        blocks, heads, head_size, caption_width: The backbone's shape.
        width, scene_layers: The token width, and the depth of the scene transformer.
        max_frequency: The highest Fourier band of the box encoder, in cycles across the image.
        part_grid: The side of each object's grid of tokens in the local stream. 1 is the paper's architecture.
        gate_init: The initial value of the local stream's gates.
        local_stream, global_stream: Whether each stream is enabled. At least one must be.
        field_width, field_layers: The pose field's width and depth. With no width there is no field, as in the paper.
        control_blocks: The indices of the controlled blocks. The default is all blocks.
        backbone, resolution, use_t5, max_sequence_length: The training settings, which are the sampling defaults.
        family, backbone_fingerprint: That backbone's family, and the fingerprint of its transformer's weights.
        base_model: If that backbone was a single file, the model that supplied its text encoders and VAE.
    """

    _no_split_modules = ["SceneLayer", "KeyValueProjection", "PoseField"]

    @register_to_config
    def __init__(
        self,
        blocks: int = 24,
        heads: int = 24,
        head_size: int = 64,
        caption_width: int = 2048,
        width: int = PAPER_WIDTH,
        scene_layers: int = 4,
        max_frequency: float = 32.0,
        part_grid: int = 1,
        gate_init: float = 0.0,
        local_stream: bool = True,
        global_stream: bool = True,
        backbone: str | None = None,
        resolution: int | None = None,
        use_t5: bool = True,
        max_sequence_length: int | None = None,
        family: str | None = None,
        backbone_fingerprint: str | None = None,
        format_version: int | None = None,
        field_width: int | None = None,
        field_layers: int = 3,
        control_blocks: list[int] | None = None,
        base_model: str | None = None,
    ) -> None:
        super().__init__(format_version)
        if field_width is not None and field_width < 1:
            raise PoseAdapterError(f"Expected field_width >= 1, or null for no field, got {field_width}.")
        if not (local_stream or global_stream):
            raise PoseAdapterError("local_stream and global_stream are both false. Enable at least one.")
        self.controlled_blocks = sorted(set(range(blocks) if control_blocks is None else control_blocks))
        if not self.controlled_blocks or not set(self.controlled_blocks) <= set(range(blocks)):
            raise PoseAdapterError(f"Expected control_blocks to list indices 0 to {blocks - 1}, got {control_blocks}.")
        block_count = len(self.controlled_blocks)
        self.encoder = ObjectEncoder(caption_width, width, max_frequency)
        self.scene = SceneTransformer(width, scene_layers) if global_stream else None
        self.parts = PartTokens(width, part_grid) if local_stream and part_grid > 1 else None
        self.projections = nn.ModuleList(KeyValueProjection(width, heads, head_size) for _ in range(block_count))
        # Without the global stream, zero gates and zero values would block each other's gradients.
        initial_gate = gate_init if global_stream else gate_init or 1.0
        self.gates = Gates(block_count, initial_gate) if local_stream else None
        self.field = PoseField(caption_width, field_width, field_layers) if field_width else None
        outputs = (
            [nn.Linear(field_width, heads * head_size, bias=False) for _ in range(block_count)] if field_width else []
        )
        self.field_outputs = nn.ModuleList(outputs)
        for output in outputs:
            nn.init.zeros_(output.weight)

    @property
    def follows_depth(self) -> bool:
        """Whether the objects' depth order changes the control."""
        return self.field is not None

    @classmethod
    def from_transformer(cls, transformer: Any, **config: Any) -> Self:
        """Create an untrained adapter for `transformer`. `config` overrides the paper's architecture."""
        shape = get_backbone(transformer).denoiser.get_shape(transformer)._asdict()
        defaults = {"width": min(PAPER_WIDTH, shape["heads"] * shape["head_size"])} | get_backbone_metadata(transformer)
        return cls(**shape, **(defaults | config))

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        """Return the parameters grouped by learning rate: the paper's three groups, and the pose field."""
        groups: dict[str, list[nn.Module | None]] = {
            "encoder": [self.encoder, self.scene, self.parts],
            "adapter": [self.projections, self.field_outputs],
            "gates": [self.gates],
            "field": [self.field],
        }
        return {name: [p for m in group if m is not None for p in m.parameters()] for name, group in groups.items()}

    def forward(self, batch: LayoutBatch, grid: Grid, scale: float = 1.0) -> Control:
        """Encode `batch` for images with the token grid `grid`.

        `scale` is equation 6's lambda, and also scales the pose field.
        """
        objects = self.encoder(batch)
        batch = batch.to(objects.device)
        controls = self._compute_streams(batch, objects, grid, scale)
        if self.field is not None:
            field = scale * self.field(batch, grid)
            controls = [
                control._replace(residual=output(field))
                for control, output in zip(controls, self.field_outputs, strict=True)
            ]
        by_block = dict(zip(self.controlled_blocks, controls, strict=True))
        blocks = tuple(by_block.get(index, BlockControl()) for index in range(self.config.blocks))
        return Control(blocks, grid[0] * grid[1], len(objects))

    def _compute_streams(self, batch: LayoutBatch, objects: Tensor, grid: Grid, scale: float) -> list[BlockControl]:
        """Compute each controlled block's keys and values (equations 4 and 5) from the object tokens `objects`."""
        # For each stream: its tokens, its mask, and each block's value multiplier.
        streams: dict[str, tuple[Tensor, Mask, Tensor]] = {}
        scales = objects.new_full((len(self.projections),), scale)
        if self.gates is not None:
            tokens = objects if self.parts is None else self.parts(objects)
            streams["local_stream"] = tokens, build_local_mask(batch, grid, self.config.part_grid), self.gates(scales)
        if self.scene is not None:
            mask = build_global_mask(batch)
            streams["global_stream"] = self.scene(objects, mask.bias), mask, scales

        all_tokens = torch.cat([tokens for tokens, _, _ in streams.values()], dim=1)
        lengths = [tokens.shape[1] for tokens, _, _ in streams.values()]
        masks = [Mask(*(part.to(objects.dtype) for part in mask)) for _, mask, _ in streams.values()]
        blocks = []
        for projection, *factors in zip(self.projections, *(factor for *_, factor in streams.values()), strict=True):
            keys, values = (projected.split(lengths, dim=2) for projected in projection(all_tokens))
            scaled = [value * factor for value, factor in zip(values, factors, strict=True)]
            block_streams = dict(zip(streams, map(Stream, keys, scaled, masks, strict=True), strict=True))
            blocks.append(
                BlockControl(
                    local_stream=block_streams.get("local_stream"), global_stream=block_streams.get("global_stream")
                )
            )
        return blocks
