"""Orient Anything V1: a DINOv2 encoder with a head that classifies each angle into one-degree bins."""

import pickle
from collections.abc import Sequence
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from torch import nn
from transformers import BitImageProcessor, Dinov2Config, Dinov2Model
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from poseadapter.annotators.crops import crop_image
from poseadapter.annotators.interfaces import DEFAULT_ORIENTATION, Detection, Orientation
from poseadapter.annotators.load_errors import translate_load_errors
from poseadapter.backbones.model_resolver import get_portable_name
from poseadapter.devices import choose_device
from poseadapter.errors import PoseAdapterError
from poseadapter.layout.geometry import Box, wrap_rotation

DEFAULT_VARIANT = "ronormsigma1"
WEIGHTS_NAME = "dino_weight.pt"
AZIMUTH_BINS, POLAR_BINS, CONFIDENCE_BINS = 360, 180, 2
OUTPUT_SIZES = (602, 722, 902)  # with 60, 180 or 360 rotation bins
OBJECT_SPAN = 0.85
BATCH_SIZE = 64

# The checkpoints were saved by transformers 4, before its attention layers were renamed.
_KEY_RENAMES = {
    "attention.attention.query": "attention.q_proj",
    "attention.attention.key": "attention.k_proj",
    "attention.attention.value": "attention.v_proj",
    "attention.output.dense": "attention.o_proj",
}


class OrientNetwork(nn.Module):
    """The Orient Anything network, with the module names of the published state dicts."""

    def __init__(self, width: int, layer_count: int, output_size: int) -> None:
        super().__init__()
        self.dinov2 = Dinov2Model(
            Dinov2Config(
                hidden_size=width, num_hidden_layers=layer_count, num_attention_heads=width // 64, image_size=518
            )
        )
        self.down_sampler = nn.ModuleDict(
            {
                "net1": nn.Sequential(nn.Linear(width, output_size), nn.BatchNorm1d(output_size), nn.ReLU()),
                "net2": nn.Sequential(nn.Linear(output_size, output_size), nn.BatchNorm1d(output_size)),
            }
        )

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        """Map (B, 3, 224, 224) normalised `pixels` to (B, output_size) logits."""
        return self.down_sampler["net2"](self.down_sampler["net1"](self.dinov2(pixels).pooler_output))

    @classmethod
    def from_state_dict(cls, state_dict: dict[str, torch.Tensor]) -> OrientNetwork:
        """Infer the network size from the shapes in `state_dict`, and load it strictly."""
        output_size, width = state_dict["down_sampler.net1.0.weight"].shape
        if output_size not in OUTPUT_SIZES:
            raise RuntimeError(f"expected a head size in {OUTPUT_SIZES}, got {output_size}")
        with torch.device("meta"):
            network = cls(width, sum(key.endswith(".norm1.weight") for key in state_dict), output_size)
        expected_keys = network.state_dict()

        def convert_key(key: str) -> str:
            for old, new in _KEY_RENAMES.items():
                if key.replace(old, new) in expected_keys:
                    return key.replace(old, new)
            return key

        network.load_state_dict(
            {convert_key(key): value for key, value in state_dict.items()}, strict=True, assign=True
        )
        return network.float().eval()


def decode_logits(logits: torch.Tensor) -> list[Orientation]:
    """Decode (B, output_size) `logits` to orientations. The output size determines the rotation bins and offset."""
    rotation_bins = logits.shape[1] - AZIMUTH_BINS - POLAR_BINS - CONFIDENCE_BINS
    *angles, confidence = logits.split([AZIMUTH_BINS, POLAR_BINS, rotation_bins, CONFIDENCE_BINS], dim=1)
    columns = [*(bins.argmax(dim=1).tolist() for bins in angles), confidence.softmax(dim=1)[:, 0].tolist()]
    return [
        Orientation(float(azimuth), polar - POLAR_BINS / 2, wrap_rotation(rotation - rotation_bins / 2), probability)
        for azimuth, polar, rotation, probability in zip(*columns, strict=True)
    ]


def crop_to_square(image: Image.Image, box: Box) -> Image.Image:
    """Crop `image` to `box` and pad it to a black square, so that the processor's centre crop contains the object."""
    crop = crop_image(image, box)
    side = round(max(crop.size) / OBJECT_SPAN)
    square = Image.new("RGB", (side, side))
    square.paste(crop, ((side - crop.width) // 2, (side - crop.height) // 2))
    return square


class OrientAnything:
    """Estimates the three angles of boxed objects."""

    def __init__(self, name: str, network: OrientNetwork, device: torch.device) -> None:
        self.name, self.network, self.device = name, network.to(device), device
        self.processor = BitImageProcessor(
            size={"shortest_edge": 256},
            crop_size={"height": 224, "width": 224},
            image_mean=IMAGENET_DEFAULT_MEAN,
            image_std=IMAGENET_DEFAULT_STD,
        )

    @torch.inference_mode()
    def estimate(
        self, images: Sequence[Image.Image], detections: Sequence[Sequence[Detection]]
    ) -> list[list[Orientation]]:
        """Return one orientation for each of `detections`, in the same order."""
        image_boxes = [
            (image, item.box)
            for image, image_detections in zip(images, detections, strict=True)
            for item in image_detections
        ]
        results: list[Orientation] = []
        for start in range(0, len(image_boxes), BATCH_SIZE):
            crops = [crop_to_square(*image_box) for image_box in image_boxes[start : start + BATCH_SIZE]]
            pixels = self.processor(images=crops, return_tensors="pt").pixel_values
            results += decode_logits(self.network(pixels.to(self.device)))
        remaining = iter(results)
        return [[next(remaining) for _ in image_detections] for image_detections in detections]


def load_orientation(name: str = DEFAULT_ORIENTATION, device: str | None = None) -> OrientAnything:
    """Load `name`: a checkpoint file, a directory that contains one, or `owner/repository[/variant]` on the Hub."""
    path = Path(name)
    with translate_load_errors("orientation model", name):
        if path.exists():
            files = [path, path / WEIGHTS_NAME, path / DEFAULT_VARIANT / WEIGHTS_NAME]
            file = next(filter(Path.is_file, files), files[1])
            name = get_portable_name(file.parent if file.name == WEIGHTS_NAME else file)
        elif path.is_absolute() or path.suffix in (".pt", ".pth") or len(path.parts) < 2:
            raise FileNotFoundError("no such file or directory")
        else:
            repository, variant = "/".join(path.parts[:2]), "/".join(path.parts[2:]) or DEFAULT_VARIANT
            file, name = Path(hf_hub_download(repository, WEIGHTS_NAME, subfolder=variant)), f"{repository}/{variant}"
        try:
            network = OrientNetwork.from_state_dict(torch.load(file, map_location="cpu", weights_only=True))
        except (KeyError, IndexError, TypeError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            reason = " ".join(str(error).split())[:200]
            raise PoseAdapterError(f"{file} is not a valid Orient Anything V1 checkpoint ({reason}).") from None
    return OrientAnything(name, network, choose_device(device))
