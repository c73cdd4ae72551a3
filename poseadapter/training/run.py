"""Run training: validate the data, lock the output directory, load or resume, fill the caches, and train."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object

from poseadapter.backbones import limits
from poseadapter.data.synthetic import write_dataset
from poseadapter.devices import describe_device
from poseadapter.errors import PoseAdapterError, require_extra
from poseadapter.io.fingerprints import compute_weights_fingerprint
from poseadapter.io.output_directory import lock_output_directory
from poseadapter.migrations.training_runs import create_run_migration, upgrade_state
from poseadapter.training import estimates
from poseadapter.training.checkpoints import CheckpointManager
from poseadapter.training.code_version import get_code_version
from poseadapter.training.config import TrainConfig
from poseadapter.training.customization import check_model_settings, check_user_code_unchanged, fingerprint_user_code
from poseadapter.training.initial_checkpoint import InitialCheckpoint
from poseadapter.training.loop import TrainingLoop, TrainingResult
from poseadapter.training.models import TrainingModels
from poseadapter.training.plan import TrainingPlan
from poseadapter.training.rows import CheckedRows, ImageMetadataCache, check_rows
from poseadapter.training.sampler import BatchSampler
from poseadapter.training.step import get_device, make_accelerator
from poseadapter.training.transforms import compute_bucket_sizes
from poseadapter.training.validation import Validator, select_validation_rows

logger = logging.getLogger(__name__)

OUTPUT_KIND = "training run"


class _RunContext(NamedTuple):
    """The state of a run that is available before any model loads."""

    config: TrainConfig
    initial: InitialCheckpoint
    data: CheckedRows
    inputs: dict[str, Any]
    checkpoints: CheckpointManager
    start_step: int


def run_training(config: TrainConfig) -> TrainingResult:
    """Train, or resume from the latest intact checkpoint in `config.output_dir`. Call on every rank."""
    check_model_settings(config)
    if config.backbone.lora.rank:
        require_extra("lora", "peft")
    initial = InitialCheckpoint.from_config(config)
    config = initial.complete_config(config)
    checkpoints, start_step = CheckpointManager(config.output_dir, config.checkpoint), 0
    if not config.backbone.allow_distilled and not checkpoints.list_steps():
        initial.check_not_distilled()
    for size in compute_bucket_sizes(initial.resolution, config.data.aspects):
        limits.check_size(size, *limits.read_size_limits(initial.files.pipeline))
    accelerator = make_accelerator(config)
    if not accelerator.is_main_process:
        logging.getLogger(__package__).setLevel(logging.WARNING)
    logger.info(f"Training on {describe_device(accelerator.device)}, in {accelerator.num_processes} process(es).")
    with ExitStack() as stack:
        if not config.data.all_sources:
            config = stack.enter_context(_use_synthetic_dataset(config, initial.resolution))
        metadata_cache = ImageMetadataCache(config.cache_dir)
        data = check_rows(config, initial.resolution, metadata_cache)
        limits.check_vocabulary(data.iter_texts(), initial.vocabulary)
        if config.model is not None:
            data.check_has_layouts()
        inputs = config.get_recipe() | initial.get_fingerprints() | {"dataset": data.get_fingerprints()}
        if accelerator.is_main_process:
            stack.enter_context(_lock_run_directory(config.output_dir, inputs, initial, bool(checkpoints.list_steps())))
            metadata_cache.save()
            start_step = checkpoints.find_latest_step()
        del metadata_cache
        start_step = gather_object([start_step])[0]
        try:
            context = _RunContext(config, initial, data, inputs, checkpoints, start_step)
            result = _prepare_loop(context, accelerator).train()
        except torch.OutOfMemoryError as error:
            raise PoseAdapterError(
                "The GPU ran out of memory. Stop other programs that use it, or add train.micro_batch=1 "
                "train.gradient_checkpointing=1 validation.pictures=0. These do not affect the result, and the run "
                f"resumes. ({error!s:.200})"
            ) from None
    accelerator.wait_for_everyone()
    accelerator.state.destroy_process_group()
    return result


@contextmanager
def _use_synthetic_dataset(config: TrainConfig, resolution: int) -> Iterator[TrainConfig]:
    """Yield `config` with rendered scenes as its dataset. The scenes are identical on every rank and restart."""
    with TemporaryDirectory() as directory:
        root = write_dataset(directory, config.data.synthetic, config.seed, sizes=[(resolution, resolution)])
        yield config.model_copy(update={"data": config.data.model_copy(update={"root": root})})


@contextmanager
def _lock_run_directory(
    directory: Path, inputs: dict[str, Any], initial: InitialCheckpoint, has_checkpoints: bool
) -> Iterator[None]:
    """Lock `directory` and compare `inputs` with its record. They may change until the first checkpoint."""
    finished = (directory / "adapter").exists() or (directory / "backbone").exists()
    with lock_output_directory(
        directory,
        OUTPUT_KIND,
        inputs,
        may_change=() if has_checkpoints or finished else True,
        migrate_inputs=create_run_migration(initial.weights),
    ):
        if finished and not has_checkpoints:
            raise PoseAdapterError(
                f"{directory} contains a finished run without checkpoints, and restarting would overwrite its "
                "weights. Choose a new output directory, and add init_from=DIR to continue from them."
            )
        yield


def _prepare_loop(context: _RunContext, accelerator: Accelerator) -> TrainingLoop:
    config, initial, data, inputs, checkpoints, start_step = context
    sampler = BatchSampler(
        data.rows, config.data, config.train.batch_size, config.seed, skip_empty=not config.trains_backbone
    )
    total_steps = config.train.steps or config.train.epochs * sampler.steps_per_epoch
    if start_step > total_steps:
        raise PoseAdapterError(
            f"{config.output_dir} is already at step {start_step:,}, beyond the requested {total_steps:,} steps."
        )
    device, world_size = get_device(accelerator), accelerator.num_processes
    models = TrainingModels(config, initial, device, checkpoints.get_path(start_step) if start_step else None)
    frozen_modules = models.get_frozen_modules()
    state: dict[str, Any] = {
        "backbone": f"{compute_weights_fingerprint(*frozen_modules)} {models.dtype}",
        "ranks": world_size,
        "code": get_code_version(),
        "user_code": fingerprint_user_code(config),
    }
    if start_step:
        _check_resumable(
            context, upgrade_state(checkpoints.read_state(start_step), frozen_modules, state["backbone"]), state
        )
    del frozen_modules  # T5 may be freed once the prompts are cached

    validation_rows = select_validation_rows(data, config.validation.rows) if config.validation.every else []
    plan = TrainingPlan(
        config, models.pipe, models.objective, initial.text_length, sampler, validation_rows, accelerator
    )
    if accelerator.is_main_process and start_step < total_steps:
        _log_plan(context, models, plan, total_steps)
    loader, step = plan.build(total_steps)
    validator = Validator(validation_rows, plan.encoders, models.objective, plan.config) if validation_rows else None
    return TrainingLoop(
        config, models, step, loader, validator, checkpoints, range(start_step, total_steps), state, inputs
    )


def _check_resumable(context: _RunContext, recorded: dict[str, Any], current: dict[str, Any]) -> None:
    """Raise if the frozen weights or the user's code in the `current` state differ from the checkpoint's."""
    config = context.config
    if recorded["backbone"] != current["backbone"]:
        raise PoseAdapterError(
            f"{config.output_dir} was trained with other weights under "
            f"backbone.name={context.inputs['backbone.name']}, or in another precision. Restore them, or start from "
            "its checkpoint in a new directory with init_from=DIR."
        )
    check_user_code_unchanged(config, recorded["user_code"], current["user_code"])
    if recorded["code"]["source"] != current["code"]["source"]:
        logger.info(
            f"The code has changed since step {context.start_step:,}. Each checkpoint records its code version."
        )


def _log_plan(context: _RunContext, models: TrainingModels, plan: TrainingPlan, total_steps: int) -> None:
    config, data, requirements, memory_plan = context.config, context.data, plan.requirements, plan.memory_plan
    residency = "resident on the GPU" if memory_plan.encoders_resident else "offloaded to the CPU"
    logger.info(
        f"{f'Resuming at step {context.start_step:,}' if context.start_step else 'Starting'}: {total_steps:,} steps of "
        f"{config.train.batch_size} on {len(data.rows):,} rows ({len(data.held_out):,} held out), "
        f"{requirements.trainable_bytes / 4e6:,.1f}M trainable parameters, {models.dtype}, "
        f"micro-batch size {memory_plan.micro_batch}, "
        f"{memory_plan.recomputed_blocks} of {requirements.blocks} blocks recomputed."
        + (f" The encoders are {residency}." if plan.live_kinds and plan.device.type == "cuda" else "")
    )
    saved_bytes = requirements.trainable_bytes + requirements.frozen_bytes * models.saves_transformer
    output_bytes = estimates.estimate_output_bytes(
        saved_bytes, requirements.trainable_bytes, total_steps - context.start_step, config.checkpoint
    )
    cache_bytes = sum(plan.caches.missing_bytes.values())
    same_disk = cache_bytes and config.cache_dir.stat().st_dev == config.output_dir.stat().st_dev
    seconds = (total_steps - context.start_step) * plan.estimate_step_seconds()
    estimates.log_estimates(seconds, config.output_dir, output_bytes, cache_bytes if same_disk else 0)
