"""The training loop: optimizer steps, validation, checkpoints and export."""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate.utils import gather_object

from poseadapter.errors import PoseAdapterError
from poseadapter.io.output_directory import write_directory_atomically
from poseadapter.model.model_card import MODEL_CARD_NAME
from poseadapter.training.batches import BatchLoader
from poseadapter.training.checkpoints import OPTIMIZER_NAME, CheckpointManager
from poseadapter.training.config import TrainConfig
from poseadapter.training.examples import Example
from poseadapter.training.model_card import render_model_card
from poseadapter.training.models import TrainingModels
from poseadapter.training.monitor import Monitor
from poseadapter.training.signals import capture_stop_signals
from poseadapter.training.step import StepResult, TrainStep
from poseadapter.training.validation import Validator

logger = logging.getLogger(__name__)


class TrainingResult(NamedTuple):
    """The final state of a run."""

    output_directory: Path  # the finished adapter, or the last checkpoint if a signal stopped the run
    step: int
    signal: int  # the signal that stopped it, or 0
    is_main: bool


class _QueuedStep(NamedTuple):
    step: int
    examples: list[Example]
    wait_for_result: Callable[[], StepResult]


@dataclass
class TrainingLoop:
    """Run `steps`. Only the main rank logs, validates and saves, since all ranks have the same weights."""

    config: TrainConfig
    models: TrainingModels
    train_step: TrainStep
    loader: BatchLoader
    validator: Validator | None
    checkpoints: CheckpointManager
    steps: range
    state: dict[str, Any]  # recorded in each checkpoint
    inputs: dict[str, Any]  # recorded in the model card
    _skipped: deque[bool] = field(default_factory=lambda: deque(maxlen=100))

    def train(self) -> TrainingResult:
        """Train until the last step or a stop signal, then save."""
        config, accelerator = self.config, self.train_step.accelerator
        start_step, total_steps = self.steps.start, self.steps.stop
        is_main = accelerator.is_main_process
        if 0 < start_step < total_steps:
            state = torch.load(
                self.checkpoints.get_path(start_step) / OPTIMIZER_NAME, map_location="cpu", weights_only=True
            )
            self.train_step.optimizer.load_state_dict(state)
            del state
        with ExitStack() as stack:
            monitor = (
                stack.enter_context(closing(Monitor(config, accelerator, start_step, total_steps))) if is_main else None
            )
            if monitor and not start_step:
                self._validate(0, monitor)
            get_stop_signal = stack.enter_context(capture_stop_signals())
            queued: deque[_QueuedStep] = deque()
            for step, rank_batches in enumerate(
                stack.enter_context(closing(self.loader.iter_batches(self.steps))), start_step + 1
            ):
                queued.append(
                    _QueuedStep(
                        step, rank_batches.examples, self.train_step(rank_batches.batches, step - 1, get_stop_signal())
                    )
                )
                should_save = (
                    step == total_steps or step % config.checkpoint.every == 0 or self.checkpoints.is_milestone(step)
                )
                should_validate = self.validator and (step == total_steps or step % config.validation.every == 0)
                # The latest step stays queued so that the GPU is never idle, unless its result is needed now.
                signal, needs_result = 0, should_save or should_validate or step % config.log.every == 0
                while len(queued) > (0 if needs_result or signal else 1):
                    signal = max(signal, self._finish_step(queued.popleft(), monitor))
                if monitor and (should_save or signal):
                    self._save_checkpoint(step)
                if monitor and should_validate and not signal:
                    self._validate(step, monitor)
                if signal and step < total_steps:
                    logger.info(f"Stopped by a signal, and saved at step {step:,}. The same command resumes.")
                    return TrainingResult(self.checkpoints.get_path(step), step, signal, is_main)
            directory = config.output_dir / ("backbone" if config.model is None else "adapter")
            # Rerunning a finished run does not modify its adapter directory or an edited model card.
            if is_main and (self.steps or not self.checkpoints.matches_weights(total_steps, directory)):
                self._export_weights(directory, total_steps)
        return TrainingResult(directory, total_steps, 0, is_main)

    def _finish_step(self, queued: _QueuedStep, monitor: Monitor | None) -> int:
        """Wait for the `queued` step, check it and log it. Return the stop signal received by any rank, or 0."""
        step, result = queued.step, queued.wait_for_result()
        self._check_finite(step, queued.examples, result)
        if monitor:
            monitor.log_step(
                step, result, self.train_step.optimizer.get_learning_rates(step - 1), self.models.objective.adapter
            )
        return result.signal

    def _check_finite(self, step: int, examples: list[Example], result: StepResult) -> None:
        """Log the samples of a skipped `step`, and raise after `train.max_nonfinite` skips in the last 100 steps."""
        self._skipped.append(not result.applied)
        if result.applied:
            return
        local_samples = zip((example.row.path for example in examples), result.losses.isfinite().tolist(), strict=True)
        samples = gather_object(list(local_samples))
        non_finite_paths = [path for path, finite in samples if not finite]
        path_list = ", ".join(non_finite_paths or [path for path, _ in samples])
        message = f"Step {step:,} produced a non-finite {'loss' if non_finite_paths else 'gradient'} on {path_list}."
        if sum(self._skipped) >= self.config.train.max_nonfinite:
            raise PoseAdapterError(
                f"{message} {sum(self._skipped)} of the last {len(self._skipped)} steps were non-finite, which "
                "reaches train.max_nonfinite. None of them updated the weights. Check these rows, or restart from a "
                "checkpoint with init_from=DIR and lower learning rates or precision=fp32."
            )
        if self.train_step.accelerator.is_main_process:
            logger.warning(f"{message} The step is skipped.")

    def _validate(self, step: int, monitor: Monitor) -> None:
        if self.validator:
            with torch.compiler.set_stance("force_eager"):  # avoids recompiling for validation shapes
                losses, images = self.validator.compute_losses(), self.validator.generate_images()
            monitor.log_metrics(step, {f"validation/{name}": value for name, value in losses.items()})
            logger.info(
                f"step {step:,} validation  " + "  ".join(f"{name} {value:.4f}" for name, value in losses.items())
            )
            monitor.log_images(step, images)

    def _save_checkpoint(self, step: int) -> None:
        with self.checkpoints.write_checkpoint(step, self.state) as directory:
            self.models.save(directory)
            torch.save(self.train_step.optimizer.state_dict(), directory / OPTIMIZER_NAME)

    def _export_weights(self, directory: Path, steps: int) -> None:
        with write_directory_atomically(directory) as temporary_directory:
            self.models.save(temporary_directory)
            if self.config.model is not None:
                card = render_model_card(
                    self.inputs | {"code": self.state["code"]},
                    steps,
                    {path.name for path in temporary_directory.iterdir()},
                )
                (temporary_directory / MODEL_CARD_NAME).write_text(card, encoding="utf-8")
