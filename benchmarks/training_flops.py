"""The FLOPs of one training sample by stage, for each family at full size and 512 px, counted on the meta device.

    python benchmarks/training_flops.py

The example's recipe runs the VAE, the stock text encoding, and the forward pass twice, since it checkpoints every
block. The trainer reads cached latents and recomputes no block. Dropout leaves it nine prompts in ten to encode.
"""

from contextlib import nullcontext

import torch
from torch.utils.flop_counter import FlopCounterMode

from poseadapter.backbones.families import FAMILIES, load_training_support
from poseadapter.backbones.patching import patch_attributes
from poseadapter.bench.flops import count_flops
from poseadapter.bench.models import build_random_pipeline
from poseadapter.bench.sampling import Workload
from poseadapter.bench.suite import format_markdown_table
from poseadapter.bench.training import build_random_objective, encode_stock_prompts
from poseadapter.cli.train import compose_config
from poseadapter.model import LayoutBatch
from poseadapter.training.objective import Batch

PROMPT = "a" * 50  # the random models' tokenizers read one letter a token


def _disable_autocast(*_: object, **__: object) -> nullcontext:
    """Replace autocast, which does not support the meta device."""
    return nullcontext()


def build_table_row(family: str) -> list[str]:
    pipe, layout = build_random_pipeline("full", torch.float32, family=family, device="meta"), Workload().layout
    paper, quick = (
        compose_config([f"experiment={name}", "output_dir=-", "data.root=-"]) for name in ("paper", "quick")
    )
    backbone, outputs = pipe.backbone, {}

    def count_teraflops(name: str, function: object) -> float:
        return count_flops([lambda: outputs.update({name: function()})], [])[0] / 1e12

    def count_passes(config: object, text: str) -> tuple[float, float]:
        width, objective = (
            backbone.denoiser.get_shape(pipe.transformer).caption_width,
            build_random_objective(pipe, config),
        )
        layouts = LayoutBatch.from_layouts(
            [layout], {item.caption: torch.zeros(width) for item in layout.objects}, width
        )
        batch = Batch(outputs["latents"], outputs["latents"], torch.ones(1), outputs[text], layouts).to("meta")
        with (
            patch_attributes((module, "autocast", _disable_autocast) for module in (torch, torch.amp)),
            FlopCounterMode(display=False) as counter,
        ):
            loss, forward = objective(batch).loss.sum(), counter.get_total_flops()
            loss.backward()
        return forward / 1e12, (counter.get_total_flops() - forward) / 1e12

    vae = count_teraflops(
        "latents", lambda: backbone.latents.encode_images(pipe.vae, torch.empty(1, 3, 512, 512, device="meta"))
    )
    stock = count_teraflops("stock", lambda: encode_stock_prompts(pipe, [PROMPT]))
    load_training_support(backbone.name).trim_encoders(pipe)
    live = count_teraflops(
        "live", lambda: backbone.text.encode_texts(pipe, [PROMPT], backbone.recipe.defaults["max_sequence_length"])
    )
    count_teraflops("short", lambda: backbone.text.encode_texts(pipe, [PROMPT], quick.backbone.max_sequence_length))
    (forward, backward), short = count_passes(paper, "live"), sum(count_passes(quick, "short"))
    example, trainer = vae + stock + 2 * forward + backward, forward + backward
    ratios = example / (trainer + (1 - paper.dropout.prompt) * live), example / trainer, example / short
    figures = [f"{flops:.1f}" for flops in (vae, stock, live, forward, backward, short)]
    return [FAMILIES[family].title, *figures, *(f"{ratio:.2f}x" for ratio in ratios)]


def main() -> None:
    header = ["TFLOP a sample", "VAE", "Text, stock", "Text, trainer", "Forward", "Backward", "`quick`, both passes"]
    header += ["`paper`, live prompts", "`paper`, cached", "`quick`"]
    print(format_markdown_table(header, [build_table_row(family) for family in FAMILIES]))


if __name__ == "__main__":
    main()
