"""Training of the miniature's codec."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, l1_loss, pixel_unshuffle
from tqdm import trange

from poseadapter.model.codec import PATCH, PatchCodec


@torch.no_grad()
def fit_linear_layers(codec: PatchCodec, images: Tensor) -> None:
    """Set the encoder of `codec` to the PCA of the patches of `images`, and the linear decoder to its inverse.

    Each component is divided by the square root of its standard deviation. Unscaled, the low-variance components that
    encode edges would barely affect the flow loss; whitened, they would affect it as much as an object's colour.
    """
    patches = pixel_unshuffle(images, PATCH).movedim(1, -1).flatten(0, 2).double()
    mean = patches.mean(0)
    variances, vectors = torch.linalg.eigh(torch.cov(patches.T))
    channels = codec.config.latent_channels
    std, basis = variances.flip(0)[:channels].sqrt(), vectors.flip(1)[:, :channels]
    divisor = (std * std.mean()).sqrt()  # leaves the latents with unit variance overall
    projection = (basis / divisor).T
    codec.encoder.weight.copy_(projection.reshape(codec.encoder.weight.shape))
    codec.encoder.get_parameter("bias").copy_(-projection @ mean)
    inverse = codec.inverse.get_submodule("0")
    inverse.get_parameter("weight").copy_((basis * divisor)[..., None, None])
    inverse.get_parameter("bias").copy_(mean)


def encode_with_augmentation(codec: PatchCodec, images: Tensor) -> Tensor:
    """Encode `images` with `codec`, adding a small random blur before encoding and random noise after it."""
    blur, noise = torch.rand(2, len(images), 1, 1, 1)
    blurred = torch.lerp(images, avg_pool2d(images, 5, 1, 2, count_include_pad=False), 0.7 * blur)
    latents = codec.encode(blurred).latent_dist.mode()
    return latents + 0.15 * noise * torch.randn_like(latents)


def train_refiner(
    codec: PatchCodec, sample_batch: Callable[[], tuple[Tensor, Tensor]], steps: int, learning_rate: float
) -> None:
    """Train the refinement network of `codec` for `steps` steps on the (latents, images) from `sample_batch`.

    The encoder is frozen, so the latent space does not change.
    """
    parameters = [parameter for name, parameter in codec.named_parameters() if name.startswith("refine")]
    codec.requires_grad_(False).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW([parameter.requires_grad_() for parameter in parameters], betas=(0.9, 0.98))
    for step in trange(steps, desc="Decoder"):
        optimizer.param_groups[0]["lr"] = learning_rate * min((step + 1) / 50, math.cos(step / steps * math.pi / 2))
        latents, target = sample_batch()
        with torch.autocast("cpu", torch.bfloat16):
            decoded = codec.decode(latents).sample
        optimizer.zero_grad()
        l1_loss(decoded.float(), target).backward()
        optimizer.step()
    codec.requires_grad_(False).to(memory_format=torch.contiguous_format)
