"""Each family's adapter size and GPU memory for training at 512 px in bfloat16, computed without a GPU.

    python benchmarks/training_memory.py [--activations]

Parameters are counted on empty full-size models, and the plans are those that the trainer would make on each card.
--activations measures each family's `saved_activations` instead, on all the blocks of the full-size
model with one attention head. That grows in proportion to the heads.
"""

import argparse

import torch
from accelerate import init_empty_weights

from poseadapter.backbones.families import FAMILIES, load_backbone, load_model_factory
from poseadapter.backbones.random_weights import init_random_weights
from poseadapter.backbones.text import TextEmbeddings
from poseadapter.bench.models import build_random_adapter
from poseadapter.cli.train import compose_config
from poseadapter.devices import GB, count_module_bytes
from poseadapter.errors import PoseAdapterError
from poseadapter.layout import Layout
from poseadapter.model import LayoutBatch, PoseAdapterModel
from poseadapter.pipeline import PoseAdapterPipeline
from poseadapter.training.encoders import Encoders
from poseadapter.training.memory import MemoryRequirements
from poseadapter.training.objective import Batch, FlowObjective

IMAGE_TOKENS = 32 * 32
CUDA_CONTEXT = 1 * GB
GPU_SIZES = 24, 32, 80  # GiB
RUNS = {  # the overrides of each row, and whether a dataset of the paper's size has its prompts encoded live
    "paper": ([], True),
    "quick": (["experiment=quick"], False),
}


def count_text_tokens(family: str, length: int | None) -> int:
    """Return the text length of `family`. Z-Image has no padding, so a prompt of at most 128 tokens is assumed."""
    length = length or load_backbone(family).recipe.defaults["max_sequence_length"]
    return {"sd3": 77 + length, "flux2": length, "z-image": min(length, 128)}[family]


def measure_saved_activations(family: str, is_trainable: bool) -> float:
    """Return the activations saved for one sample's backward pass, per block, in multiples of a block's input."""
    backbone = load_backbone(family)
    depth = {key: value for key, value in load_model_factory(family).sizes["full"].items() if isinstance(value, int)}
    with init_empty_weights():
        transformer = load_model_factory(family).create_components(
            load_model_factory(family).sizes["tiny"] | depth | {"heads": 1}
        )["transformer"]
    transformer = init_random_weights(transformer, torch.float32 if is_trainable else torch.bfloat16).requires_grad_(
        is_trainable
    )
    objective = FlowObjective(transformer, build_random_adapter(transformer).float().requires_grad_(), 3.0, bf16=True)
    shape, config, side = (
        backbone.denoiser.get_shape(transformer),
        transformer.config,
        32 * backbone.denoiser.get_patch_size(transformer),
    )
    text_length, pooled = count_text_tokens(family, None), torch.randn(1, shape.caption_width).bfloat16()
    text = TextEmbeddings(
        torch.randn(1, text_length, config.get("joint_attention_dim", shape.caption_width)).bfloat16(), pooled
    )
    layout = Layout.parse({"objects": [{"caption": "a", "box": [0, 0, 0.5, 0.5]}] * 3})
    layouts = LayoutBatch.from_layouts([layout], {"a": pooled[0]}, shape.caption_width)
    weights, saved_storages = {weight.untyped_storage().data_ptr() for weight in objective.parameters()}, {}

    def save_tensor(tensor: torch.Tensor) -> torch.Tensor:
        saved_storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(save_tensor, lambda tensor: tensor)
    with hooks:
        objective(Batch(*torch.randn(2, 1, config.in_channels, side, side), torch.rand(1), text, layouts))
    total = sum(storage.nbytes() for address, storage in saved_storages.items() if address not in weights)
    return total / (shape.blocks * (IMAGE_TOKENS + text_length) * shape.head_size * 2)


def build_table_row(family: str, run: str) -> list[str]:
    overrides, is_live = RUNS[run]
    config = compose_config(["output_dir=unused", "data.root=unused", *overrides])
    with init_empty_weights():
        components = load_model_factory(family).create_components(load_model_factory(family).sizes["full"])
        adapter = PoseAdapterModel.from_transformer(components["transformer"], **config.model)
    for name, component in components.items():
        if isinstance(component, torch.nn.Module):
            torch.nn.Module.to(component, "meta", torch.float32 if name == "vae" else torch.bfloat16).requires_grad_(
                False
            )
            getattr(component, "tie_weights", lambda: None)()
    encoders = Encoders(PoseAdapterPipeline(**components), 0, torch.bfloat16, torch.device("meta"))
    tokens = IMAGE_TOKENS + count_text_tokens(family, config.backbone.max_sequence_length)
    requirements = MemoryRequirements.from_objective(
        FlowObjective(components["transformer"], adapter, 3.0, bf16=True), tokens, "cuda"
    )
    text = count_module_bytes(encoders.get_modules("prompts"))
    offloaded_modules = {"cache.prompts=true": text} if is_live else {}

    def describe_plan(gibibytes: int) -> str:
        free = gibibytes * 2**30 - CUDA_CONTEXT
        try:
            requirements.check(config, free, offloaded_modules)
        except PoseAdapterError as error:
            return f"Rejected: {str(error).rsplit('. ', 1)[1]}"
        plan = requirements.plan(config, config.train.batch_size, free, text * is_live, on_gpu=True)
        notes = [
            f"{plan.micro_batch} a pass",
            *[f"{plan.recomputed_blocks} blocks recomputed"] * bool(plan.recomputed_blocks),
        ]
        return ", ".join(notes + ["encoders resident"] * (is_live and plan.encoders_resident))

    sizes = requirements.frozen_bytes, 4.5 * requirements.trainable_bytes, requirements.estimate_activations(1, 0), text
    row = [
        f"{FAMILIES[family].title}, `{run}`",
        f"{requirements.trainable_bytes / 4e6:.0f}M",
        *(f"{size / GB:.1f}" for size in sizes),
    ]
    return [*row, *map(describe_plan, GPU_SIZES)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--activations", action="store_true")
    if parser.parse_args().activations:
        for family in FAMILIES:
            frozen, training = (measure_saved_activations(family, trains) for trains in (False, True))
            print(f"{family}: {frozen:.1f} when frozen, {training:.1f} when it trains")
        return
    header = ["Run", "Adapter parameters", "Transformer, GB", "Adapter and its state, GB", "Activations a sample, GB"]
    header += ["Text encoders, GB", *(f"{card} GB GPU" for card in GPU_SIZES)]
    for row in header, ["---"] * len(header), *(build_table_row(family, run) for family in FAMILIES for run in RUNS):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
