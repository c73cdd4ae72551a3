"""Generating images from layouts, with any model family.

- `core`: the pipeline class, whose `__call__` runs the stages below
- `defaults`: a pipeline's default settings, output sizes and speed options
- `pretrained`, `loaders`: loading and saving pipelines, adapters and LoRAs
- `arguments`, `config`: the arguments of a call, parsed into a frozen `SamplingConfig`
- `control_mode`: which kinds of control a layout receives
- `conditioning`, `layout_conditioning`: encoding prompts and layouts, once per image
- `text_encoder`, `embedding_cache`: encoding each distinct text once
- `autoencoding`: pixels to latents and back
- `controlnet`, `controlnet_loader`: the ControlNet route, with a pass per object
- `guides`, `constraints`: the guide image, and constraints on the latents
- `references`, `instructions`: the reference images of an editing model, and the prompt that names them
- `guidance`: classifier-free guidance
- `fast`: fast mode, which extrapolates the velocity at some steps
- `denoising`, `callbacks`: the denoising loop, and `callback_on_step_end`
- `apply_layout`: layouts for stock pipelines and users' own loops
"""

from poseadapter.pipeline.apply_layout import apply_layout
from poseadapter.pipeline.core import PoseAdapterPipeline

__all__ = ["PoseAdapterPipeline", "apply_layout"]
