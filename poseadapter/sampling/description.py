"""A description of everything that determines a model's images, so that a resumed job never mixes two models."""

from dataclasses import asdict
from typing import Any

from poseadapter.io.fingerprints import compute_model_fingerprint, compute_weights_fingerprint, hash_file
from poseadapter.sampling.models import ModelOptions
from poseadapter.sampling.settings import Settings
lazy from poseadapter.pipeline import PoseAdapterPipeline


def describe_model(pipe: PoseAdapterPipeline, options: ModelOptions, settings: Settings) -> dict[str, Any]:
    """Return a fingerprint of the weights of `pipe`, with `options` and the resolved `settings`.

    The weights are identified by content, because further training does not change a directory's name.
    """
    modules = [module for module in pipe.components.values() if hasattr(module, "state_dict")]
    # These are omitted when unset, so that a job which predates them still matches.
    optional = {name: getattr(settings, name) for name in ("controlnet_end", "regions", "max_sequence_length")}
    optional["guide"] = settings.guide and hash_file(settings.guide)
    optional["controlnet"] = compute_model_fingerprint(pipe.controlnet_name)
    optional["quantize"] = options.quantize
    return {
        "weights": compute_weights_fingerprint(*modules, lora=True),
        "dtype": str(pipe.transformer.dtype).removeprefix("torch."),
        "resolution": pipe.defaults["resolution"],
        "t5": pipe.components.get("text_encoder_3") is not None,
        "fast": options.speedup or False,
        **{name: value for name, value in asdict(settings).items() if name not in optional},
        **{name: value for name, value in optional.items() if value is not None},
    }
