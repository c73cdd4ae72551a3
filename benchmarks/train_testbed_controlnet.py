"""Train the test bed's ControlNet: a miniature of SceneDesigner's, conditioned on CNOCS maps of the toys' cuboids.

    python benchmarks/train_testbed_controlnet.py OUTPUT_DIRECTORY [--checkpoint FILE]

The test bed is frozen. Like the published model, the ControlNet sees one prompt and one map of a whole scene, with no
caption per object. The learning rate is a function of the elapsed time, so training takes --seconds on any machine.
With --checkpoint, an interrupted run resumes. The defaults suit one CPU core, and compiling needs a C++ compiler.
"""

import argparse
import json
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import torch
from diffusers import SD3ControlNetModel

from poseadapter import PoseAdapterPipeline
from poseadapter.data.synthetic import random_layout, render
from poseadapter.devices import choose_device, choose_dtype
from poseadapter.io.files import replace_atomically
from poseadapter.rendering.cnocs import render_cnocs
from poseadapter.training.muon import Muon

DATA_SEED, CHUNK_SIZE, RESOLUTION = 300, 100, 128
# Diffusers spreads the residuals over the test bed's five blocks, and the last takes none: a third would be unused.
LAYER_COUNT = 2
LEARNING_RATE, WARMUP_STEPS, DECAY_FRACTION = 2e-3, 50, 0.6
PROMPT_DROPOUT = 0.1
FULL_SCENE_INTERVAL = 4  # the other scenes keep only their first toy
CALL_DEFAULTS = {"controlnet_end": 5 / 8}  # the steps that it is mostly trained on
CHECKPOINT_INTERVAL_SECONDS, LOG_INTERVAL_STEPS = 180, 200


@cache
def load_testbed():
    return PoseAdapterPipeline.from_pretrained(Path(__file__).parent / "testbed", dtype=torch.float32)


def sample_layout(index):
    """Sample a scene, usually of one toy: with several, the map does not determine the colours, which adds noise."""
    layout = random_layout(DATA_SEED, index, 1, 3)
    return layout.select_objects([0]) if index % FULL_SCENE_INTERVAL else layout


@torch.no_grad()
def render_chunk(start):
    """Return the prompts and the latents of a chunk: (scene, [original, mirrored], [image, map], C, h, w)."""
    torch.set_num_threads(1)
    layouts = [sample_layout(index) for index in range(start, start + CHUNK_SIZE)]
    images = np.stack([np.asarray(render(layout, RESOLUTION), np.float32) / 127.5 - 1 for layout in layouts])
    maps = np.stack([render_cnocs(layout, (RESOLUTION, RESOLUTION), toys=True) for layout in layouts])
    original = torch.from_numpy(np.stack([images, maps], axis=1)).movedim(-1, 2)
    mirrored = original.flip(-1)
    mirrored[:, 1, 1] *= -1  # a reflection swaps each object's left and right
    pixels = torch.stack([original, mirrored], dim=1)
    latents = load_testbed().vae.encode(pixels.flatten(0, 2)).latent_dist.mode().unflatten(0, pixels.shape[:3])
    return [layout.full_prompt for layout in layouts], latents.half().numpy()


@torch.no_grad()
def encode_prompts(pipe, prompts):
    text, _, pooled, _ = pipe.encode_prompt(
        prompts, None, None, do_classifier_free_guidance=False, max_sequence_length=0
    )
    return text.half(), pooled.half()


def create_controlnet(transformer):
    """Create a ControlNet that is initialized from the embeddings and first blocks of `transformer`."""
    config = {key: value for key, value in transformer.config.items() if not key.startswith("_")}
    controlnet = SD3ControlNetModel(**config | {"num_layers": LAYER_COUNT}, force_zeros_for_pooled_projection=False)
    controlnet.load_state_dict(transformer.state_dict(), strict=False)
    return controlnet.to(transformer.device)


def create_optimizers(controlnet):
    """Create Muon for the attention and feed-forward matrices, and AdamW for the other parameters."""
    matrices, other_parameters = [], []
    for name, parameter in controlnet.named_parameters():
        is_matrix = name.startswith("transformer_blocks") and parameter.ndim == 2 and "norm" not in name
        (matrices if is_matrix else other_parameters).append(parameter)
    return Muon(matrices, weight_decay=0.03), torch.optim.AdamW(other_parameters, betas=(0.9, 0.95), fused=True)


def sample_batch(dataset, empty_embeddings, batch_size):
    """Return image latents, map latents, and token and pooled embeddings, with random mirroring and prompt dropout."""
    latents, *embeddings = dataset
    indices = torch.randint(len(latents), (batch_size,), device=latents.device)
    is_dropped = torch.rand(batch_size, device=latents.device) < PROMPT_DROPOUT
    text = torch.where(is_dropped[:, None, None], empty_embeddings[0], embeddings[0][indices])
    pooled = torch.where(is_dropped[:, None], empty_embeddings[1], embeddings[1][indices])
    return [tensor.float() for tensor in (*latents[indices, torch.randint_like(indices, 2)].unbind(1), text, pooled)]


@torch.compile(dynamic=False)
def compute_loss(transformer, controlnet, channel_weights, x_0, map_latents, text, pooled):
    """Compute the flow-matching loss, mostly at high noise levels, where the position and the orientation are set."""
    sigma = torch.sigmoid(2.2 + 1.3 * torch.randn(len(x_0), device=x_0.device))
    noise = torch.randn_like(x_0)
    x_t = x_0.lerp(noise, sigma[:, None, None, None])
    with torch.autocast(x_0.device.type, torch.bfloat16, enabled=choose_dtype(x_0.device) == torch.bfloat16):
        residuals = controlnet(x_t, map_latents, 1.0, text, pooled, 1000 * sigma).controlnet_block_samples
        velocity = transformer(x_t, text, pooled, 1000 * sigma, residuals).sample
    return (channel_weights * (velocity.float() - (noise - x_0)).square()).mean()


def train_controlnet(pipe, dataset, options):
    transformer = pipe.transformer.requires_grad_(False)
    controlnet = create_controlnet(transformer)
    optimizers = create_optimizers(controlnet)
    stateful_objects = controlnet, *optimizers
    step, elapsed_seconds = 0, 0.0
    if options.checkpoint and options.checkpoint.exists():
        step, elapsed_seconds, states = torch.load(options.checkpoint, map_location=transformer.device)
        for stateful_object, state in zip(stateful_objects, states, strict=True):
            stateful_object.load_state_dict(state)
    torch.manual_seed(step)
    empty_embeddings = encode_prompts(pipe, [""])
    # The codec scales each channel so that its variance is proportional to its weight in the squared pixel error.
    channel_weights = dataset[0][:CHUNK_SIZE, 0, 0].float().var(dim=(0, 2, 3), keepdim=True)
    channel_weights /= channel_weights.mean()
    start_time, checkpoint_seconds, loss_sum = time.monotonic() - elapsed_seconds, elapsed_seconds, 0.0
    while (elapsed_seconds := time.monotonic() - start_time) < options.seconds:
        if options.checkpoint and elapsed_seconds - checkpoint_seconds > CHECKPOINT_INTERVAL_SECONDS:
            checkpoint_seconds = elapsed_seconds
            with replace_atomically(options.checkpoint) as path:
                torch.save((step, elapsed_seconds, [item.state_dict() for item in stateful_objects]), path)
        step += 1
        batch = sample_batch(dataset, empty_embeddings, options.batch_size)
        loss = compute_loss(transformer, controlnet, channel_weights, *batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(controlnet.parameters(), 1.0)
        decay = (1 - elapsed_seconds / options.seconds) / DECAY_FRACTION
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(1, step / WARMUP_STEPS, decay)
            optimizer.step()
        controlnet.zero_grad()
        loss_sum += loss.detach()
        if step % LOG_INTERVAL_STEPS == 0:
            print(f"step {step:,}  {elapsed_seconds:.0f} s  loss {loss_sum / LOG_INTERVAL_STEPS:.4f}", flush=True)
            loss_sum = 0.0
    print(f"Trained on {step * options.batch_size:,} samples in {step:,} steps", flush=True)
    return controlnet


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--checkpoint", type=Path, help="the file that stores the training state")
    parser.add_argument("--seconds", type=float, default=6000, help="the training time, summed over resumed runs")
    parser.add_argument("--scenes", type=int, default=20_000)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--workers", type=int, help="the number of rendering processes (default: one per core)")
    options = parser.parse_args()
    pipe = load_testbed()
    with ProcessPoolExecutor(options.workers) as pool:  # the workers start before CUDA is initialized
        chunks = pool.map(render_chunk, range(0, options.scenes, CHUNK_SIZE))
        device = choose_device()
        pipe.to(device)
        batches = [
            (torch.from_numpy(latents).to(device), *encode_prompts(pipe, prompts)) for prompts, latents in chunks
        ]
    dataset = [torch.cat(tensors) for tensors in zip(*batches, strict=True)]
    print(f"Rendered {len(dataset[0]):,} scenes", flush=True)
    controlnet = train_controlnet(pipe, dataset, options)
    controlnet.to("cpu", torch.bfloat16).save_pretrained(options.output_directory)
    (options.output_directory / "call_defaults.json").write_text(json.dumps(CALL_DEFAULTS) + "\n")


if __name__ == "__main__":
    main()
