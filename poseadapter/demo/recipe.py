"""The stages around the demo's training run: the dataset, the untrained backbone, the decoder and the export."""

from collections.abc import Iterable, Iterator
from itertools import count, islice, product
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import trange

from poseadapter.backbones.model_resolver import DEMO, compute_backbone_fingerprint
from poseadapter.data.dataset import write_rows
from poseadapter.data.synthetic import BACKGROUNDS, random_layout, render, write_dataset
from poseadapter.demo.codec_training import encode_with_augmentation, fit_linear_layers, train_refiner
from poseadapter.demo.miniature import DEFAULTS, RESOLUTION, build_miniature
from poseadapter.io.files import write_atomic
from poseadapter.io.images import encode_png
from poseadapter.layout import Layout
from poseadapter.model.codec import PatchCodec
from poseadapter.pipeline import PoseAdapterPipeline

SCENE_SEED, CODEC_SEED = 100, 101
DECODER_BATCH = 16
# Mostly squares, with the other shapes that layouts get from common canvases.
SIZES = [(RESOLUTION, RESOLUTION)] * 10 + [(160, 112), (112, 160), (144, 112), (112, 144), (176, 96), (96, 176)]


def write_scenes(output_directory: Path, scene_count: int) -> None:
    """Render `scene_count` training scenes to `output_directory`, excluding the held-out colour and category pairs."""
    write_dataset(output_directory, scene_count, SCENE_SEED, sizes=SIZES, held_out="exclude")


def write_empty_scenes(output_directory: Path) -> None:
    """Render each background with no objects. Without these rows, an empty layout would generate spurious objects."""
    rows = []
    for index, (background, size) in enumerate(product(BACKGROUNDS, SIZES)):
        rows.append(Layout.parse({"file_name": f"{index}.png", "background": background}))
        write_atomic(output_directory / f"{index}.png", encode_png(render(rows[-1], size)))
    write_rows(output_directory, rows)


def write_untrained_model(output_directory: Path) -> None:
    """Save a randomly initialized miniature to `output_directory`, with the codec's linear layers fitted."""
    torch.manual_seed(0)
    codec = PatchCodec()
    fit_linear_layers(codec, _render_batch(islice(_generate_codec_layouts(), 1000)))
    build_miniature(codec).save_pretrained(output_directory)


def write_decoder(untrained: Path, output_directory: Path, steps: int) -> None:
    """Train the decoder of the `untrained` model for `steps` steps on rendered images, and save the codec."""
    torch.manual_seed(0)
    codec, layouts = PatchCodec.from_pretrained(untrained / "vae"), _generate_codec_layouts()

    def sample_batch() -> tuple[Tensor, Tensor]:
        images = _render_batch(islice(layouts, DECODER_BATCH))
        return encode_with_augmentation(codec, images), images

    train_refiner(codec, sample_batch, steps, learning_rate=3e-3)
    codec.save_pretrained(output_directory)


def write_fine_tuned_decoder(untrained: Path, decoder: Path, trained: Path, output_directory: Path, steps: int) -> None:
    """Fine-tune `decoder` to map latents that the `trained` adapter generates to the renders of their layouts.

    This removes the small model's speckle and edge artifacts. The decoder does not receive the layout.
    """
    torch.manual_seed(0)
    pipe = PoseAdapterPipeline.from_pretrained(untrained, dtype=torch.bfloat16, call_defaults=DEFAULTS)
    pipe.load_pose_adapter(trained)
    pipe.set_progress_bar_config(disable=True)
    codec, layouts, generated = PatchCodec.from_pretrained(decoder), _generate_codec_layouts(), []
    for _ in trange(max(1, steps // 16), desc="Generating"):
        batch_layouts = list(islice(layouts, DECODER_BATCH))
        latents = pipe(layout=batch_layouts, num_inference_steps=6, output_type="latent").images
        generated.append((latents.float(), _render_batch(batch_layouts).half()))

    def sample_batch() -> tuple[Tensor, Tensor]:
        latents, images = generated[int(torch.randint(len(generated), ()))]
        use_encoded = torch.rand(len(latents), 1, 1, 1) < 0.2  # editing also decodes encoded images
        return torch.where(use_encoded, codec.encode(images.float()).latent_dist.mode(), latents), images.float()

    train_refiner(codec, sample_batch, steps, learning_rate=2e-3)
    codec.save_pretrained(output_directory)


def export_demo(untrained: Path, decoder: Path, trained: Path, output_directory: Path) -> None:
    """Save the `trained` adapter, its transformer and `decoder` to `output_directory` in bfloat16, for bundling."""
    codec = PatchCodec.from_pretrained(decoder, dtype=torch.bfloat16)
    pipe = PoseAdapterPipeline.from_pretrained(untrained, vae=codec, dtype=torch.bfloat16, call_defaults=DEFAULTS)
    pipe.load_pose_adapter(trained)
    adapter = pipe.pose_adapter
    pipe.unload_pose_adapter()
    pipe.transformer.load_state_dict(adapter.fine_tuned_weights.transformer)
    pipe.save_pretrained(output_directory)
    adapter.fine_tuned_weights = None
    adapter.register_to_config(backbone=DEMO, backbone_fingerprint=compute_backbone_fingerprint(output_directory))
    adapter.save_pretrained(output_directory / "adapter")


def _generate_codec_layouts() -> Iterator[Layout]:
    return (random_layout(CODEC_SEED, index, 2, held_out="exclude") for index in count())


def _render_batch(layouts: Iterable[Layout]) -> Tensor:
    """Render `layouts` to a (B, 3, H, W) tensor in [-1, 1]."""
    pixels = np.stack([np.asarray(render(layout, RESOLUTION)) for layout in layouts])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 127.5 - 1
