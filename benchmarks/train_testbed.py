"""Train the test bed: a miniature SD3 that generates toys from text alone, and substitutes for a stock model.

    python benchmarks/train_testbed.py OUT [--start benchmarks/testbed]

It starts from the demo's backbone, without its adapter, and sees prompts and images but never a box or an angle. The
whole dataset stays on the device. The learning rate follows the elapsed time, so a run takes --seconds on any machine.
The defaults suit one CPU core; on a GPU, try --seconds 200 --scenes 200000 --batch 512.
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from random import Random

import numpy as np
import torch
from diffusers import StableDiffusion3Pipeline

from poseadapter import Layout, PoseAdapterPipeline
from poseadapter.backbones.model_resolver import INDEX_NAME, remove_json_config_paths
from poseadapter.data.synthetic import BACKGROUNDS, random_layout, render
from poseadapter.devices import choose_device, choose_dtype
from poseadapter.training.muon import Muon

SEED, CHUNK_SIZE = 200, 250
DEFAULTS = {"num_inference_steps": 8, "guidance_scale": 5.0, "guide_strength": 0.65}
DEFAULTS |= {"max_sequence_length": 0, "resolution": 128}

# The test bed shares the demo's VAE and its random CLIP text encoders.
demo = PoseAdapterPipeline.from_pretrained("demo", dtype=torch.float32)


def sample_scene(index):
    """Return a layout of up to four toys, and its prompt. One prompt in five omits the background."""
    random = Random(index)
    if random.random() < 0.03:
        layout = Layout.parse({"background": random.choice(list(BACKGROUNDS))})
        return layout, layout.full_prompt
    layout = random_layout(SEED, index, 1, random.choice((2, 4, 4)))
    return layout, (layout.replace(background=None) if random.random() < 0.2 else layout).full_prompt


def tokenize_prompts(prompts):
    return np.array(demo.tokenizer(list(prompts), padding="max_length").input_ids)


@torch.no_grad()
def render_chunk(start):
    """Latents of each scene and of its mirror image, (CHUNK, 2, C, h, w), and its prompt's token ids."""
    torch.set_num_threads(1)
    layouts, prompts = zip(*map(sample_scene, range(start, start + CHUNK_SIZE)), strict=True)
    pixels = torch.from_numpy(np.stack([np.asarray(render(layout)) for layout in layouts])).permute(0, 3, 1, 2)
    latents = [demo.vae.encoder(view / 127.5 - 1) for view in (pixels, pixels.flip(3))]
    return torch.stack(latents, 1).half().numpy(), tokenize_prompts(prompts)


@torch.no_grad()
def embed_tokens(ids, device):
    """Token and pooled embeddings, as SD3's `encode_prompt` joins them."""
    ids = torch.from_numpy(ids).to(device)
    outputs = [
        encoder.to(device)(ids, output_hidden_states=True) for encoder in (demo.text_encoder, demo.text_encoder_2)
    ]
    tokens, pooled = ([out.hidden_states[-2] for out in outputs], [out.text_embeds for out in outputs])
    return torch.cat(tokens, -1).half(), torch.cat(pooled, -1).half()


def compute_flow_loss(transformer, x_0, text, pooled):
    t = torch.sigmoid(0.8 + 1.2 * torch.randn(len(x_0), device=x_0.device))
    noise = torch.randn_like(x_0)
    with torch.autocast(x_0.device.type, torch.bfloat16, enabled=choose_dtype(x_0.device) == torch.bfloat16):
        velocity = transformer(x_0.lerp(noise, t[:, None, None, None]), text, pooled, 1000 * t).sample
    return (velocity.float() - (noise - x_0)).square().mean()


def train(transformer, latents, text, pooled, empty, options):
    matrices = {
        w for name, w in transformer.transformer_blocks.named_parameters() if w.ndim == 2 and "norm" not in name
    }
    weights = list(transformer.parameters())
    optimizers = [
        Muon([w for w in weights if w in matrices], weight_decay=0.03),
        torch.optim.AdamW([w for w in weights if w not in matrices], betas=(0.9, 0.95), fused=True),
    ]
    start, step = time.monotonic(), 0
    while (progress := (time.monotonic() - start) / options.seconds) < 1:
        indices = torch.randint(2 * len(latents), (options.batch,), device=latents.device)
        dropout_draws = torch.rand(options.batch, 1, device=latents.device)
        # A tenth of the samples have no prompt, for guidance. Half have no pooled one, as SD3 drops each encoder.
        loss = compute_flow_loss(
            transformer,
            latents[indices // 2, indices % 2].float(),
            torch.where(dropout_draws[..., None] < 0.1, empty[0], text[indices // 2]).float(),
            torch.where(dropout_draws < 0.5, empty[1], pooled[indices // 2]).float(),
        )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        step += 1
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 2e-3 * min(1, step / 100, (1 - progress) / 0.6)
            optimizer.step()
            optimizer.zero_grad()
        if step % 500 == 0:
            print(f"step {step:,}  {progress:.0%}  loss {loss.item():.4f}", flush=True)
    print(f"{step:,} steps of {options.batch}", flush=True)


def save_pipeline(transformer, output_directory):
    parts = {name: part for name, part in demo.components.items() if name != "pose_adapter"}
    pipe = StableDiffusion3Pipeline(**parts | {"transformer": transformer}).to("cpu", torch.bfloat16)
    pipe.register_to_config(call_defaults=DEFAULTS, vocabulary=demo.config.vocabulary)
    pipe.save_pretrained(output_directory, max_shard_size="12MB")
    for path in [output_directory / INDEX_NAME, *output_directory.glob("*/*config.json")]:
        path.write_text(remove_json_config_paths(path.read_text("utf-8")))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seconds", type=float, default=4200)
    parser.add_argument("--scenes", type=int, default=30_000)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--start", default="demo", help="the pipeline whose transformer trains on")
    options = parser.parse_args()
    with ProcessPoolExecutor() as pool:
        chunks = pool.map(render_chunk, range(0, options.scenes, CHUNK_SIZE))
        device = choose_device()
        torch.manual_seed(0)
        transformer = PoseAdapterPipeline.from_pretrained(options.start, dtype=torch.float32).transformer
        transformer.to(device).requires_grad_()
        empty = embed_tokens(tokenize_prompts([""]), device)
        if device.type == "cuda":  # compile while the scenes render
            for block in transformer.transformer_blocks:
                block.compile(dynamic=False)
            blank = torch.zeros(options.batch, transformer.config.in_channels, 16, 16, device=device)
            compute_flow_loss(
                transformer, blank, *(x.repeat_interleave(options.batch, 0).float() for x in empty)
            ).backward()
            transformer.zero_grad()
            print("Compiled", flush=True)
        latents, ids = (np.concatenate(part) for part in zip(*chunks, strict=True))
    print(f"Rendered {len(ids):,} scenes", flush=True)
    texts = [embed_tokens(part, device) for part in np.array_split(ids, len(ids) // 8192 + 1)]
    text, pooled = map(torch.cat, zip(*texts, strict=True))
    train(transformer, torch.from_numpy(latents).to(device), text, pooled, empty, options)
    save_pipeline(transformer, options.out)


if __name__ == "__main__":
    main()
