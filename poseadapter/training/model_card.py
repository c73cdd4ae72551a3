"""Render the model card of a trained adapter."""

import json
from typing import Any

from huggingface_hub import ModelCardData

from poseadapter.backbones.model_resolver import LORA_FILE, TRANSFORMER
from poseadapter.io import hub


def render_model_card(inputs: dict[str, Any], steps: int, files: set[str]) -> str:
    """Return a Hub README for an adapter that was trained for `steps` steps and consists of `files`.

    `inputs` are the run's recorded settings, which contain no paths.
    """
    backbone = inputs["backbone.name"]
    header = ModelCardData(
        base_model=backbone if hub.is_hub_id(backbone) else None,
        library_name="diffusers",
        pipeline_tag="text-to-image",
        tags=["poseadapter", "layout-to-image"],
    )
    row_count = sum(source["rows"] for source in inputs["dataset"].values())
    settings = {key: value for key, value in inputs.items() if key != "model"}  # config.json has the architecture
    extras = {LORA_FILE: "a LoRA for the backbone", TRANSFORMER: "a trained transformer"}
    extras_note = "".join(
        f" It includes {description}, which loads with it." for name, description in extras.items() if name in files
    )
    target = (inputs.get("model") or {}).get("_target_")
    class_argument, class_option = (
        (f", adapter_class={json.dumps(target)}", f" --adapter-class {target}") if target else ("", "")
    )
    return f"""---
{header.to_yaml()}
---

# PoseAdapter for {backbone}

Controls each object's pose from a caption, a box and three angles. It was trained for {steps:,} steps of
{inputs["train"]["batch_size"]} samples on {row_count:,} images.{extras_note}

```python
import torch
from poseadapter import Layout, PoseAdapterPipeline

pipe = PoseAdapterPipeline.from_pretrained({json.dumps(backbone)}, dtype=torch.bfloat16)
pipe.load_pose_adapter("THIS_DIRECTORY_OR_HUB_ID"{class_argument})
image = pipe(layout=Layout.load("layout.json")).images[0]
```

Or run `poseadapter sample layout.json --adapter THIS_DIRECTORY_OR_HUB_ID{class_option}`.

The licences of the backbone and of the training images apply.

## Training settings

```json
{json.dumps(settings, indent=2)}
```
"""
