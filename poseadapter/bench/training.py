"""Benchmark cases for training, from reading the image files to the optimizer step. All use the same samples."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from accelerate import init_empty_weights

from poseadapter.backbones.random_weights import init_random_weights
from poseadapter.backbones.text import TextEmbeddings
from poseadapter.bench.diffusers_caches import copy_with_shared_weights
from poseadapter.bench.measure import BenchmarkCase
from poseadapter.bench.sampling import Workload
from poseadapter.data.synthetic import write_dataset
from poseadapter.model import LayoutBatch
from poseadapter.model.adapter import PAPER_WIDTH
from poseadapter.model.compiling import use_compiled_blocks
from poseadapter.pipeline import PoseAdapterPipeline
from poseadapter.training.config import TrainConfig
from poseadapter.training.customization import resolve_adapter_class
from poseadapter.training.encoders import list_text_encoders, split_into_chunks
from poseadapter.training.examples import Example
from poseadapter.training.memory import set_gradient_checkpointing
from poseadapter.training.objective import Batch, FlowObjective
from poseadapter.training.plan import OBJECT_COUNT_MULTIPLE, TrainingPlan
from poseadapter.training.rows import ImageMetadataCache, check_rows
from poseadapter.training.sampler import BatchSampler
from poseadapter.training.step import make_accelerator


class Presets(NamedTuple):
    """The configs of the training runs to time. They share an output directory and a batch size."""

    paper: TrainConfig
    quick: TrainConfig


def get_steps_per_run(device: torch.device) -> int:
    """Return the steps per timed run. Each run restarts its loader, so a GPU needs several steps to show overlap."""
    return 6 if device.type == "cuda" else 1


def build_training_cases(pipe: PoseAdapterPipeline, workload: Workload, presets: Presets) -> list[BenchmarkCase]:
    """Build the case for diffusers' example recipe on the paper's adapter, then the trainer's cases for `presets`."""
    config = presets.paper
    steps = range(get_steps_per_run(pipe.device))
    sizes = [(workload.resolution, workload.resolution)]
    root = write_dataset(config.output_dir / "data", config.train.batch_size * len(steps), sizes=sizes)
    data = config.data.model_copy(update={"root": root})
    rows = check_rows(
        config.model_copy(update={"data": data}), workload.resolution, ImageMetadataCache(config.cache_dir)
    ).rows
    order = BatchSampler(rows, data, config.train.batch_size, config.seed)
    live, cached = (
        config.model_copy(update={"cache": config.cache.model_copy(update={"prompts": prompts})})
        for prompts in (False, True)
    )
    quick = _scale_adapter_widths(presets.quick, pipe)
    configs = {"`paper` with live prompts": live, "`paper` with cached prompts": cached, "`quick`": quick}
    cases, samples = zip(*(_build_trainer_case(pipe, *entry, order, steps) for entry in configs.items()), strict=True)
    return [_build_example_recipe_case(pipe, config, [samples[0](step) for step in steps]), *cases]


def _scale_adapter_widths(config: TrainConfig, pipe: PoseAdapterPipeline) -> TrainConfig:
    """Scale the widths in `config` as the default adapter's width is scaled for the backbone of `pipe`."""
    shape = pipe.backbone.denoiser.get_shape(pipe.transformer)
    factor, model = min(1, shape.heads * shape.head_size / PAPER_WIDTH), config.model or {}
    widths = {key: 64 * math.ceil(model[key] * factor / 64) for key in ("width", "field_width") if model.get(key)}
    return config.model_copy(update={"model": model | widths})


def build_random_objective(pipe: PoseAdapterPipeline, config: TrainConfig) -> FlowObjective:
    """Build the objective for the frozen transformer of `pipe` and a random adapter of `config`'s architecture."""
    with init_empty_weights():
        adapter = resolve_adapter_class(config).from_transformer(pipe.transformer, **config.model_arguments)
    adapter = init_random_weights(adapter, torch.float32, device=pipe.device).requires_grad_()
    transformer = pipe.transformer.requires_grad_(False)
    return FlowObjective(transformer, adapter, config.objective.box_weight, transformer.dtype == torch.bfloat16)


def _make_optimizer_state_counter(objective: FlowObjective) -> Callable[[], int]:
    return lambda: 2 * sum(weight.nbytes for weight in objective.parameters() if weight.requires_grad)


def _build_trainer_case(
    pipe: PoseAdapterPipeline, name: str, config: TrainConfig, order: BatchSampler, steps: range
) -> tuple[BenchmarkCase, Callable[[int], Sequence[Example]]]:
    """Return a case that uses the trainer's caches, loader and step, and a function from a step to its samples."""
    # The trainer truncates and frees text encoders, so it receives copies that share their weights.
    encoders: dict[str, Any] = {key: copy_with_shared_weights(getattr(pipe, key)) for key in list_text_encoders(pipe)}
    omitted = dict.fromkeys(pipe.backbone.text.optional_components if config.backbone.t5 is False else ())
    trainer_pipe, objective = (
        PoseAdapterPipeline.from_pipe(pipe, **encoders | omitted),
        build_random_objective(pipe, config),
    )
    length = config.backbone.max_sequence_length or pipe.backbone.recipe.defaults["max_sequence_length"]
    assembly = TrainingPlan(config, trainer_pipe, objective, length, order, [], make_accelerator(config))
    loader, step = assembly.build(1000)
    is_compiled, recomputed = pipe.compile_options is not None, assembly.memory_plan.recomputed_blocks
    if is_compiled:
        assembly.encoders.object_count_multiple = OBJECT_COUNT_MULTIPLE

    def run(_: bool) -> None:
        set_gradient_checkpointing(pipe.transformer, recomputed)
        with use_compiled_blocks(pipe.transformer, {"dynamic": False} if is_compiled else None):
            results = [step(share.batches, 0) for share in loader.iter_batches(steps)]
        if not all(result().applied for result in results):
            raise FloatingPointError(f"A step with {name} was not finite, so its time would mean nothing.")

    title = f"PoseAdapter, {name}" + (f", {recomputed} blocks recomputed" if recomputed else "")
    return BenchmarkCase(
        title, run, [objective, *assembly.encoders.get_live_modules()], _make_optimizer_state_counter(objective)
    ), loader.sample_examples


def _build_example_recipe_case(
    pipe: PoseAdapterPipeline, config: TrainConfig, steps: Sequence[Sequence[Example]]
) -> BenchmarkCase:
    """Build the baseline: synchronous loading and encoding, checkpointing of every block, and default AdamW."""
    device, backbone, objective = pipe.device, pipe.backbone, build_random_objective(pipe, config)
    weights = [weight for weight in objective.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=config.optim.lr.adapter)

    @torch.no_grad()
    def encode(examples: Sequence[Example]) -> Batch:
        pixels = torch.stack([example.load_pixels() for example in examples]).to(device, pipe.vae.dtype) / 127.5 - 1
        latents = backbone.latents.encode_images(pipe.vae, pixels)
        captions = ["", *(item.caption for example in examples for item in example.items)]
        vectors = pipe.encode_captions(captions).cpu()
        layouts = [example.to_layout() for example in examples]
        objects = LayoutBatch.from_layouts(layouts, dict(zip(captions, vectors, strict=True)), vectors.shape[1])
        noise, sigma = torch.randn_like(latents, dtype=torch.float32), torch.rand(len(examples), device=device)
        return Batch(
            latents, noise, sigma, encode_stock_prompts(pipe, [example.prompt for example in examples]), objects
        )

    def run(_: bool) -> None:
        pipe.transformer.enable_gradient_checkpointing()
        for examples in steps:
            for micro_batch in split_into_chunks(examples, config.train.micro_batch):
                loss = objective(encode(micro_batch).to(device)).loss.sum() / len(examples)
                loss.backward()
                loss.item()  # for the progress bar
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()

    models = [objective, pipe.vae, *(getattr(pipe, key) for key in list_text_encoders(pipe))]
    return BenchmarkCase("diffusers' example recipe", run, models, _make_optimizer_state_counter(objective))


def encode_stock_prompts(pipe: PoseAdapterPipeline, prompts: list[str]) -> TextEmbeddings:
    """Encode `prompts` with the stock `encode_prompt` defaults. Any pooled embeddings are its third result."""
    parameters = inspect.signature(pipe.encode_prompt).parameters
    arguments: dict[str, Any] = {
        name: None for name, parameter in parameters.items() if parameter.default is parameter.empty
    }
    if "do_classifier_free_guidance" in parameters:
        arguments["do_classifier_free_guidance"] = False
    results = pipe.encode_prompt(**arguments | {"prompt": prompts})
    return pipe.backbone.text.from_prompt_embeds(results[0], *results[2:3])
