"""Upload of an adapter's model card, which never replaces a card that was edited on the Hub."""

import logging
from pathlib import Path
from typing import Any

import huggingface_hub

from poseadapter.io.files import read_text
from poseadapter.io.fingerprints import hash_json

logger = logging.getLogger(__name__)

MODEL_CARD_NAME = "README.md"
_CHECKSUM_PREFIX = "<!-- poseadapter checksum: "


def stage_model_card(card: str, directory: Path, repo_id: str, subfolder: str | None, token: Any) -> None:
    """Write `card` to the upload `directory`, unless `repo_id` has a card that differs from its last upload."""
    path, remote_name = directory / MODEL_CARD_NAME, Path(subfolder or "", MODEL_CARD_NAME).as_posix()
    path.write_bytes(_append_checksum(card).encode())
    if huggingface_hub.file_exists(repo_id, remote_name, token=token):
        remote_card = read_text(Path(huggingface_hub.hf_hub_download(repo_id, remote_name, token=token)))
        if remote_card != _append_checksum(remote_card):
            path.unlink()
            logger.warning(f"{repo_id} keeps its own {remote_name}. To upload the adapter's model card, delete it.")


def _append_checksum(card: str) -> str:
    text = "\n".join(line for line in card.split("\n") if not line.startswith(_CHECKSUM_PREFIX)).rstrip()
    return f"{text}\n\n{_CHECKSUM_PREFIX}{hash_json(text)[:16]} -->\n"
