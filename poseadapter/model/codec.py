"""A small autoencoder for miniature backbones."""

from typing import Any

from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.models.autoencoders.vae import DecoderOutput, DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import Tensor, nn
from torch.nn.functional import pad

PATCH = 8


class PatchCodec(ModelMixin, ConfigMixin):
    """A linear encoder of 8 x 8 patches. The decoder inverts it, and then a small network restores the edges.

    It implements the `AutoencoderKL` interface. Pipelines infer the scale from the length of `block_out_channels`,
    whose values are unused.
    """

    @register_to_config
    def __init__(
        self,
        latent_channels: int = 24,
        width: int = 64,
        layers: int = 3,
        block_out_channels: tuple[int, ...] = (1, 1, 1, 1),
        scaling_factor: float = 1.0,
        shift_factor: float = 0.0,
    ) -> None:
        super().__init__()
        self.encoder = nn.Conv2d(3, latent_channels, PATCH, stride=PATCH)
        self.inverse = nn.Sequential(nn.Conv2d(latent_channels, 3 * PATCH**2, 1), nn.PixelShuffle(PATCH))
        self.refine_in = nn.Sequential(nn.PixelUnshuffle(4), nn.Conv2d(3 * 16, width, 3, padding=1))
        self.refine = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.SiLU(), nn.Conv2d(width, width, 1))
            for _ in range(layers)
        )
        self.refine_out = nn.Sequential(nn.Conv2d(width, 3 * 16, 1), nn.PixelShuffle(4))
        for parameter in self.refine_out.parameters():
            nn.init.zeros_(parameter)

    @apply_forward_hook
    def encode(self, x: Tensor, return_dict: bool = True) -> Any:
        """Encode the (B, 3, H, W) pixels `x`, in [-1, 1], into a latent distribution with zero variance."""
        mean = self.encoder(x)
        latents = DiagonalGaussianDistribution(pad(mean, (0, 0, 0, 0, 0, mean.shape[1])), deterministic=True)
        return AutoencoderKLOutput(latent_dist=latents) if return_dict else (latents,)

    @apply_forward_hook
    def decode(self, z: Tensor, return_dict: bool = True, generator: Any = None) -> Any:
        """Decode the latents `z` into (B, 3, H, W) pixels."""
        coarse = self.inverse(z)
        features = self.refine_in(coarse)
        for layer in self.refine:
            features = features + layer(features)
        pixels = coarse + self.refine_out(features)
        return DecoderOutput(sample=pixels) if return_dict else (pixels,)
