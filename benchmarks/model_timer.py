"""The CPU time that a pipeline spends in each of its models."""

import time
from collections import Counter

STAGES = "Denoiser", "Text encoders", "VAE"


def track_model_seconds(pipe):
    """Add hooks to the models of `pipe`, and return a counter that accumulates the seconds of each of `STAGES`."""
    # Some families call only the `base_model` of a text encoder.
    encoders = [model.base_model for name, model in pipe.components.items() if "text_encoder" in name and model]
    seconds = Counter()
    for stage, models in zip(STAGES, ([pipe.transformer, pipe.controlnet], encoders, pipe.vae.children()), strict=True):
        for model in filter(None, models):
            model.register_forward_pre_hook(lambda *_, stage=stage: seconds.subtract({stage: time.process_time()}))
            model.register_forward_hook(lambda *_, stage=stage: seconds.update({stage: time.process_time()}))
    return seconds
