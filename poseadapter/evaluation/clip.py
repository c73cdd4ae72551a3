"""CLIP similarity on the paper's scale: the unscaled cosine."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from transformers import AutoProcessor, CLIPModel

from poseadapter.annotators.load_errors import translate_load_errors
from poseadapter.backbones.model_resolver import get_portable_name
from poseadapter.devices import choose_device


class ClipScorer:
    """Computes image-text similarity with the CLIP checkpoint `name`, a Hub id or a directory."""

    def __init__(self, name: str, device: str | None = None) -> None:
        with translate_load_errors("CLIP model", name):
            self.model, loading_info = CLIPModel.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
            if loading_info["missing_keys"]:
                raise ValueError("the checkpoint is missing CLIP weights")
            self.processor = AutoProcessor.from_pretrained(name)
        self.model.to(choose_device(device))
        self.name = get_portable_name(name)

    @torch.inference_mode()
    def compute_similarities(self, images: Sequence[Image.Image], texts: Sequence[str]) -> NDArray[np.float32]:
        """Return the cosine similarities of `images` and `texts`, with shape (images, texts)."""
        # Pad first: the processor's centre crop would truncate an elongated object.
        squares = [_pad_to_square(image) for image in images]
        max_length = self.model.config.text_config.max_position_embeddings
        inputs = self.processor(
            text=list(texts), images=squares, padding=True, truncation=True, max_length=max_length, return_tensors="pt"
        )
        outputs = self.model(**inputs.to(self.model.device))
        return (outputs.image_embeds @ outputs.text_embeds.T).cpu().numpy()


def _pad_to_square(image: Image.Image) -> Image.Image:
    side = max(image.size)
    return ImageOps.pad(image, (side, side), color="grey")
