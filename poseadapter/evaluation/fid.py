"""Fréchet Inception Distance, from torch-fidelity."""

import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ImageOps
from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3, FeatureExtractorInceptionV3
from torch_fidelity.metric_fid import KEY_METRIC_FID, fid_features_to_statistics, fid_statistics_to_metric
from tqdm import tqdm

from poseadapter.annotators.load_errors import translate_load_errors
from poseadapter.devices import choose_device
from poseadapter.io.fingerprints import hash_file
from poseadapter.io.images import open_image


class FidScorer:
    """Computes FID with the standard Inception weights, downloaded unless `weights` is the path of a local copy."""

    def __init__(self, weights: str | None = None, device: str | None = None) -> None:
        with translate_load_errors("Inception model", weights or URL_INCEPTION_V3):
            try:
                if weights:  # The library unpickles a local file without restriction.
                    torch.load(weights, map_location="cpu", weights_only=True)
                self.model = FeatureExtractorInceptionV3("inception-v3-compat", ["2048"], weights)
            except (RuntimeError, TypeError, KeyError, EOFError, pickle.UnpicklingError) as error:
                raise ValueError(error) from None
        self.device = choose_device(device)
        self.model.to(self.device)
        self.name = f"{Path(weights).name} ({hash_file(weights)[:8]})" if weights else Path(URL_INCEPTION_V3).name

    def compute_distance(self, images: Sequence[Path], references: Sequence[Path]) -> float:
        """Return the FID between the square centre crops of `images` and `references`."""
        return fid_statistics_to_metric(self._compute_statistics(images), self._compute_statistics(references), False)[
            KEY_METRIC_FID
        ]

    @torch.inference_mode()
    def _compute_statistics(self, paths: Sequence[Path]) -> dict[str, Any]:
        features = torch.empty(len(paths), 2048)
        for row, path in enumerate(tqdm(paths, "FID", unit="image", disable=None)):
            image = open_image(path)
            # Crop to a square, so that Inception's resize does not distort photographs more than generated images.
            pixels = np.array(ImageOps.fit(image, (min(image.size),) * 2))
            features[row] = self.model(torch.from_numpy(pixels).permute(2, 0, 1)[None].to(self.device))[0][0]
        return fid_features_to_statistics(features)
