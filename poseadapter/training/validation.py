"""Validation: the loss on fixed rows and noise, the loss gap with shuffled layouts, and sample images."""

import logging
from collections.abc import Sequence

import torch
from PIL import Image

from poseadapter.drawing import draw_layout
from poseadapter.errors import PoseAdapterError
from poseadapter.training.batches import LoadedExamples, build_micro_batches
from poseadapter.training.config import TrainConfig
from poseadapter.training.encoders import Encoders
from poseadapter.training.examples import make_view
from poseadapter.training.objective import FlowObjective, compute_loss_means
from poseadapter.training.rows import CheckedRows, Row

logger = logging.getLogger(__name__)


def select_validation_rows(data: CheckedRows, max_rows: int) -> list[Row]:
    """Return at most `max_rows` evenly spaced held-out rows, or training rows if there is no holdout."""
    rows = data.held_out or data.rows
    return rows[:: max(1, len(rows) // max_rows)][:max_rows]


class Validator:
    """Evaluate the model on `rows` during training, without using global RNG state or changing weights or dtypes."""

    def __init__(self, rows: Sequence[Row], encoders: Encoders, objective: FlowObjective, config: TrainConfig) -> None:
        self.encoders, self.objective, self.config = encoders, objective, config
        self.examples = [make_view(row)._replace(seed=index) for index, row in enumerate(rows)]

    def _load_examples(self) -> LoadedExamples:
        loaded = []
        for example in self.examples:
            try:
                loaded.append((example, self.encoders.fetch(example)))
            except PoseAdapterError as error:
                logger.warning(f"{error} Validation skips it.")
        return loaded

    @torch.no_grad()
    def compute_losses(self) -> dict[str, float]:
        """Return the mean losses and `layout_gap`, the increase in loss when a row gets another row's layout.

        The prompt, noise and loss weights are unchanged, so the gap is 0 until the model learns layout control.
        """
        encoders, loaded = self.encoders, self._load_examples()
        if not loaded:
            return {}
        with encoders.on_device(encoders.get_live_modules()):
            batches, examples = build_micro_batches(loaded, encoders, self.config)
            rotated_examples = iter(examples[len(examples) // 2 :] + examples[: len(examples) // 2])
            shuffled = [encoders.build_layout_batch([next(rotated_examples) for _ in batch.t]) for batch in batches]
        sums, gaps = [], []
        for batch, layouts in zip(batches, shuffled, strict=True):
            matched = self.objective(batch.to(encoders.device))
            sums.append(matched.compute_sums())
            if self.objective.adapter and len(examples) > 1:
                batch.layouts = layouts
                mismatched = self.objective(batch.to(encoders.device))
                weights = self.objective.compute_loss_weights(matched.inside)
                gaps.append((weights * (mismatched.errors - matched.errors)).mean(dim=1))
        means = compute_loss_means(torch.stack(sums).sum(dim=0))
        return means | ({"layout_gap": float(torch.cat(gaps).mean())} if gaps else {})

    def generate_images(self) -> list[Image.Image]:
        """Generate the first `validation.pictures` rows, and draw each layout over its image."""
        encoders, pipe, images = self.encoders, self.encoders.pipe, []
        examples = self.examples[: self.config.validation.pictures]
        if not examples:
            return []
        with encoders.on_device(encoders.get_live_modules()):  # offloaded again before generation starts
            caption_embeddings = encoders.get_caption_embeddings(examples)
            texts = encoders.get_prompt_embeddings(["", *(example.prompt for example in examples)]).to(encoders.device)
        negative, *prompts = (pipe.backbone.text.to_prompt_embeds(row) for row in texts.split_rows())
        arguments = {name: pipe.defaults[name] for name in ("num_inference_steps", "guidance_scale")}
        arguments |= {f"negative_{name}": value for name, value in negative.items()}
        arguments["caption_embeds"] = caption_embeddings
        with encoders.lock, encoders.on_device([pipe.vae]):
            for example, prompt in zip(examples, prompts, strict=True):
                layout = example.to_layout()
                with torch.autocast(encoders.device.type, torch.bfloat16, enabled=self.objective.bf16):
                    image = pipe(
                        layout=layout if self.objective.adapter else None,
                        width=layout.width,
                        height=layout.height,
                        generator=torch.Generator().manual_seed(example.seed),
                        **arguments | prompt,
                    ).images[0]
                images.append(draw_layout(layout, image))
        return images
