"""Report training progress: the progress bar, log lines, `metrics.jsonl` and accelerate's trackers."""

import json
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from PIL import Image
from tqdm import tqdm

from poseadapter.io.files import write_atomic
from poseadapter.io.journal import append_records, read_records
from poseadapter.model import PoseAdapterModel
from poseadapter.training.config import TrainConfig
from poseadapter.training.objective import compute_loss_means
from poseadapter.training.step import StepResult

logger = logging.getLogger(__name__)

METRICS_NAME = "metrics.jsonl"


class Monitor:
    """Log the steps from `start_step` to `total_steps`. Only the main rank creates one."""

    def __init__(self, config: TrainConfig, accelerator: Accelerator, start_step: int, total_steps: int) -> None:
        self.config, self.accelerator, self.total_steps = config, accelerator, total_steps
        self.metrics_path = config.output_dir / METRICS_NAME
        # Drop the records after the checkpoint, since those steps will be repeated.
        records = [record for record in read_records(self.metrics_path) if record["step"] <= start_step]
        write_atomic(self.metrics_path, "".join(json.dumps(record) + "\n" for record in records))
        accelerator.init_trackers(
            "logs", init_kwargs={"tensorboard": {"purge_step": start_step + 1 if start_step else None}}
        )
        batch_size = config.train.batch_size
        self.progress_bar = tqdm(
            None, "Training", total_steps * batch_size, initial=start_step * batch_size, unit=" samples", disable=None
        )
        self._results: list[StepResult] = []
        self._last_log_time = time.perf_counter()

    def log_step(
        self, step: int, result: StepResult, learning_rates: Mapping[str, float], adapter: PoseAdapterModel | None
    ) -> None:
        """Record the `result` of `step`. Every `log.every` steps, log the means since the previous log."""
        self.progress_bar.update(self.config.train.batch_size)
        self._results.append(result)
        if step % self.config.log.every and step != self.total_steps:
            return
        now, results, self._results = time.perf_counter(), self._results, []
        seconds, self._last_log_time = (now - self._last_log_time) / len(results), now
        values = {"samples_per_second": self.config.train.batch_size / seconds}
        if applied := [result for result in results if result.applied]:
            values |= compute_loss_means(torch.stack([result.sums for result in applied]).sum(dim=0))
            values["gradient_norm"] = sum(result.gradient_norm for result in applied) / len(applied)
        values["skipped_steps"] = len(results) - len(applied)
        gates = adapter.gates.weight.tolist() if adapter and adapter.gates else []
        if gates:
            values["gate"] = sum(map(abs, gates)) / len(gates)
        details = {f"lr/{group}": rate for group, rate in learning_rates.items()}
        details |= {f"gates/{block:02d}": gate for block, gate in enumerate(gates)}
        self.log_metrics(step, {f"train/{name}": value for name, value in values.items()} | details)

        losses = "  ".join(f"{name} {values[name]:.4f}" for name in values if name.startswith(("loss", "gate")))
        speed = f"{values['samples_per_second']:.1f} samples/s"
        remaining = tqdm.format_interval(seconds * (self.total_steps - step))
        logger.info(f"step {step:,}/{self.total_steps:,}  {losses}  {speed}  {remaining} left")

    def log_metrics(self, step: int, values: Mapping[str, Any]) -> None:
        """Write `values` for `step` to `metrics.jsonl` and the trackers."""
        append_records(self.metrics_path, [{"step": step, **values}])
        self.accelerator.log(dict(values), step=step)

    def log_images(self, step: int, images: Sequence[Image.Image]) -> None:
        """Save the validation `images` of `step`, and send them to the trackers that support images."""
        directory = self.config.output_dir / "validation"
        directory.mkdir(exist_ok=True)
        for index, image in enumerate(images):
            image.save(directory / f"step-{step:07d}-{index}.png")
            tag = f"validation/picture_{index}"
            for tracker in self.accelerator.trackers:
                if tracker.name == "tensorboard":
                    tracker.log_images({tag: np.asarray(image)[None]}, step=step, dataformats="NHWC")
                elif tracker.name == "wandb":
                    tracker.log_images({tag: [image]}, step=step)

    def close(self) -> None:
        """Flush the trackers."""
        self.progress_bar.close()
        for tracker in self.accelerator.trackers:
            tracker.finish()
