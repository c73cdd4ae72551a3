"""Hugging Face Hub identifiers and download errors."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

lazy from huggingface_hub.errors import HTTPError

from poseadapter.errors import PoseAdapterError

# Keyword arguments accepted by every Hub download function.
DOWNLOAD_OPTIONS = "cache_dir", "force_download", "local_files_only", "revision", "token"


def is_hub_id(name: str) -> bool:
    """Return whether `name` has the form owner/model."""
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) is not None


def select_download_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `options` that are `DOWNLOAD_OPTIONS`."""
    return {name: options[name] for name in DOWNLOAD_OPTIONS if name in options}


@contextmanager
def translate_download_errors(name: str) -> Iterator[None]:
    """Re-raise a failed download of the Hub model `name` as a `PoseAdapterError` with access instructions."""
    try:
        yield
    except (OSError, HTTPError) as error:
        raise PoseAdapterError(
            f'"{name}" is not a local directory, and could not be downloaded. Check the name and your connection. If '
            f"it is gated, as Stable Diffusion 3.5 is, accept its licence at https://huggingface.co/{name} and run "
            f"`hf auth login`. ({' '.join(str(error).split()):.200})"
        ) from None
