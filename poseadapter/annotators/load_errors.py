"""Translation of model loading failures into user-facing errors."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from huggingface_hub.errors import HTTPError

from poseadapter.errors import PoseAdapterError, require_extra


@contextmanager
def translate_load_errors(role: str, name: str) -> Iterator[None]:
    """Re-raise download, model type, import and out-of-memory errors as `PoseAdapterError` for model `name`."""
    try:
        yield
    except PoseAdapterError:
        raise
    except torch.OutOfMemoryError:
        raise PoseAdapterError(
            f'The {role} "{name}" does not fit in the GPU\'s free memory. Name a smaller one, or another --device.'
        ) from None
    except (OSError, HTTPError, ValueError, ImportError) as error:
        if isinstance(error, ImportError):  # DETR needs timm, and SmolVLM num2words
            missing_modules = (
                module for module in ("num2words", "timm", "torchvision") if module in str(error).lower()
            )
            require_extra("dataset", *missing_modules)
        reason = " ".join(str(error).split())[:300]
        raise PoseAdapterError(
            f'The {role} "{name}" could not be loaded. Check the hub id and your connection, or give a local path. '
            f"({reason})"
        ) from None
