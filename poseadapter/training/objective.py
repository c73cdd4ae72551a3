"""The training objective (section 3.4): rectified flow with a box-weighted loss, biased towards high noise levels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from einops import reduce
from torch import Tensor, nn

from poseadapter.backbones.denoiser import PassConditioning
from poseadapter.backbones.families import get_backbone, predict_velocity
from poseadapter.backbones.latents import Grid
from poseadapter.backbones.text import TextEmbeddings
from poseadapter.errors import PoseAdapterError
from poseadapter.io.user_code import import_user_object
from poseadapter.model import LayoutBatch, PoseAdapterModel, compute_box_coverage
from poseadapter.model.regions import GroupedText, compute_attention_masks
from poseadapter.training.config import ObjectiveConfig
from poseadapter.training.device_transfer import map_tensors


@dataclass
class Batch:
    """The inputs of one forward pass, for B samples of one size."""

    latents: Tensor  # (B, channels, h, w) x_0
    noise: Tensor  # (B, channels, h, w) epsilon
    t: Tensor  # (B,) the noise level sigma; 1 is pure noise
    text: TextEmbeddings
    layouts: LayoutBatch

    def to(self, device: torch.device | str) -> Self:
        """Return a copy on `device`. A copy from pinned memory to a GPU is asynchronous."""
        non_blocking = torch.device(device).type == "cuda"
        return map_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking), self)


class Prediction(NamedTuple):
    """The argument of a loss function. Its tensors are float32."""

    batch: Batch
    x_t: Tensor  # (B, channels, h, w) the noisy latents
    velocity: Tensor  # (B, channels, h, w) the model's output
    target: Tensor  # (B, channels, h, w) noise minus data
    weights: Tensor  # (B, L) equation 8
    patch: int  # the side length of a token, in latent pixels

    def per_token(self, values: Tensor) -> Tensor:
        """Average (B, channels, h, w) `values` over each token, returning (B, L)."""
        return reduce(values, "b c (y p) (x q) -> b (y x)", "mean", p=self.patch, q=self.patch)


LossFunction = Callable[[Prediction], Tensor]  # returns the per-sample loss, (B,)


def flow_loss(prediction: Prediction) -> Tensor:
    """Return the box-weighted flow matching loss of each sample in `prediction` (equation 7)."""
    return (prediction.weights * prediction.per_token((prediction.velocity - prediction.target) ** 2)).mean(dim=1)


def resolve_loss_function(name: str | None) -> LossFunction:
    """Import the function `name` from an installed module or the working directory. None selects `flow_loss`."""
    if name is None:
        return flow_loss
    remedy = "Write MODULE.FUNCTION, such as losses.huber for the function huber in ./losses.py."
    function = import_user_object(name, "objective.loss", remedy)
    if not callable(function):
        raise PoseAdapterError(f"objective.loss={name} is not a function. {remedy}")
    return function


class Losses(NamedTuple):
    """The per-sample loss and its per-token terms."""

    loss: Tensor  # (B,) equation 7, or the custom loss
    errors: Tensor  # (B, L) each token's squared error, averaged over its values
    inside: Tensor  # (B, L) bool: equation 8's mask

    def compute_sums(self) -> Tensor:
        """Return totals and counts that can be summed over batches and ranks, for `compute_loss_means`."""
        loss, errors, inside = self.loss.detach(), self.errors, self.inside
        terms = (loss, torch.ones_like(loss), errors * inside, inside, errors * ~inside, ~inside)
        return torch.stack([term.sum(dtype=torch.float32) for term in terms])


def compute_loss_means(sums: Tensor) -> dict[str, float]:
    """Return the mean loss, and the mean token error inside and outside the boxes, from `sums`."""
    pairs = zip(("loss", "loss_inside", "loss_outside"), sums.view(3, 2).tolist(), strict=True)
    return {name: total / count for name, (total, count) in pairs if count}


def sample_noise(seed: int, shape: torch.Size, config: ObjectiveConfig) -> tuple[Tensor, Tensor]:
    """Sample noise of `shape` and sigma = sigmoid(N(m, s^2)) from `seed`. No scheduler shift is applied to sigma."""
    generator = torch.Generator().manual_seed(seed)
    sigma = torch.sigmoid(config.logit_mean + config.logit_std * torch.randn((), generator=generator))
    return torch.randn(shape, generator=generator), sigma


def compute_box_mask(layouts: LayoutBatch, grid: Grid) -> Tensor:
    """Return M of equation 8 as a (B, L) bool tensor: the union of the boxes of `layouts` on `grid`.

    Boxes removed by dropout are excluded, since weighting by an input that the model lacks would bias it.
    """
    return (compute_box_coverage(layouts.boxes, grid) & (layouts.present & layouts.has_box)[:, None]).any(dim=-1)


class FlowObjective(nn.Module):
    """Equations 7 and 8. The adapter and the backbone run in one `forward`, so that DDP can wrap both."""

    def __init__(
        self,
        transformer: Any,
        adapter: PoseAdapterModel | None,
        box_weight: float,
        bf16: bool,
        loss: LossFunction = flow_loss,
    ) -> None:
        super().__init__()
        self.transformer, self.adapter = transformer, adapter
        self.box_weight, self.bf16, self.loss = box_weight, bf16, loss
        # A backbone that is all bfloat16 runs as it does in sampling. Autocast would keep float32 copies at each norm.
        is_bf16_backbone = all(weight.dtype == torch.bfloat16 for weight in transformer.parameters())
        self._dtype = torch.bfloat16 if is_bf16_backbone else torch.float32

    def get_parameter_groups(self) -> dict[str, dict[str, nn.Parameter]]:
        """Return the trainable parameters by learning rate group, then by name.

        Parameters that a subclass of the adapter adds, and lists in no group, train at the encoder's rate.
        """
        adapter_groups = self.adapter.parameter_groups() if self.adapter else {}
        group_by_id = {id(weight): group for group, weights in adapter_groups.items() for weight in weights}
        groups: dict[str, dict[str, nn.Parameter]] = {}
        for name, weight in self.named_parameters():
            if weight.requires_grad:
                default_group = "encoder" if name.startswith("adapter.") else "lora" if ".lora_" in name else "backbone"
                groups.setdefault(group_by_id.get(id(weight), default_group), {})[name] = weight
        return groups

    def compute_loss_weights(self, inside: Tensor) -> Tensor:
        """Return the token weights of equation 8 for the box mask `inside`."""
        return 1.0 + (self.box_weight - 1.0) * inside

    def forward(self, batch: Batch) -> Losses:
        """Return the loss of each sample in `batch`."""
        backbone = get_backbone(self.transformer)
        patch = backbone.denoiser.get_patch_size(self.transformer)
        grid = batch.latents.shape[-2] // patch, batch.latents.shape[-1] // patch
        x_0, sigma = batch.latents.float(), batch.t[:, None, None, None]
        x_t, target = (1 - sigma) * x_0 + sigma * batch.noise, batch.noise - x_0
        with torch.autocast(x_0.device.type, torch.bfloat16, enabled=self.bf16):
            control = self.adapter(batch.layouts, grid) if self.adapter else None
        rows = list(map(GroupedText, batch.text.split_rows()))  # for merged padding tokens, or rows of unequal length
        masks = compute_attention_masks(backbone.denoiser, rows, batch.text, grid[0] * grid[1], torch.float32)
        conditioning = PassConditioning(batch.text, control, masks=masks)
        with torch.autocast(x_0.device.type, torch.bfloat16, enabled=self.bf16 and self._dtype == torch.float32):
            velocity = predict_velocity(self.transformer, x_t.to(self._dtype), batch.t, conditioning)
        inside = compute_box_mask(batch.layouts, grid)
        prediction = Prediction(batch, x_t, velocity.float(), target, self.compute_loss_weights(inside), patch)
        loss = self.loss(prediction)
        if getattr(loss, "shape", None) != batch.t.shape:  # a mean would make the step depend on the micro-batch
            actual = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise PoseAdapterError(
                "objective.loss must return one value for each sample: "
                f"expected a tensor of shape {tuple(batch.t.shape)}, got {actual}."
            )
        return Losses(loss, prediction.per_token((prediction.velocity.detach() - target) ** 2), inside)
