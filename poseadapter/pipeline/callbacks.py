"""`callback_on_step_end`, with the tensors in the stock pipeline's formats."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from poseadapter.backbones.text import TextEmbeddings
from poseadapter.pipeline.conditioning import Branch
from poseadapter.pipeline.denoising import Step
from poseadapter.pipeline.guidance import BranchPredictor

type BoundCallback = Callable[[int, Tensor, dict[str, Any]], dict[str, Any]]  # bound to its pipeline


def run_step_callback(
    callback: BoundCallback,
    get_guidance_scale: Callable[[], float],
    predictor: BranchPredictor,
    x_t: Tensor,
    step: Step,
) -> Tensor:
    """Run `callback` after `step`, and return its latents. New embeddings or guidance scales update `predictor`."""
    backbone, conditioning, config = predictor.backbone, predictor.conditioning, predictor.config
    prompt, negative = conditioning.texts[Branch.PROMPT], conditioning.texts.get(Branch.UNCONDITIONAL)
    inputs, guidance_scale = {"latents": backbone.latents.pack(x_t)}, get_guidance_scale()
    if set(config.callback_tensor_names) != {"latents"}:
        inputs |= backbone.text.to_prompt_embeds(prompt, negative)
    requested = {name: inputs[name] for name in config.callback_tensor_names}
    outputs = inputs | callback(step.number, step.timestep, requested)

    if any(value is not inputs.get(name) for name, value in outputs.items() if name.endswith("prompt_embeds")):
        outputs = backbone.text.to_prompt_embeds(prompt, negative) | outputs
        text = backbone.text.from_prompt_embeds(outputs["prompt_embeds"], outputs.get("pooled_prompt_embeds"))
        rows, batch_size = text.split_rows(), len(x_t)
        text = TextEmbeddings.stack(rows[-batch_size:])
        # With regions, the layout branch holds the background's text, which an unchanged prompt must not replace.
        texts = {} if _are_equal(text, prompt) else dict.fromkeys((Branch.PROMPT, Branch.LAYOUT), text)
        if len(rows) > batch_size:
            texts[Branch.UNCONDITIONAL] = TextEmbeddings.stack(rows[:batch_size])
        elif outputs.get("negative_prompt_embeds") is not None:
            texts[Branch.UNCONDITIONAL] = backbone.text.from_prompt_embeds(outputs["negative_prompt_embeds"])
        conditioning = replace(conditioning, texts={**conditioning.texts, **texts})
    if get_guidance_scale() != guidance_scale:
        config = replace(config, guidance=replace(config.guidance, scale=get_guidance_scale()))
    predictor.update(conditioning, config)
    return backbone.latents.unpack(outputs["latents"], config.grid)


def _are_equal(first: TextEmbeddings, second: TextEmbeddings) -> bool:
    pairs = (first.tokens, second.tokens), (first.pooled, second.pooled)
    return all(a is b if a is None or b is None else torch.equal(a, b) for a, b in pairs)
