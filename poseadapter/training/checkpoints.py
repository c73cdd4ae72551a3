"""Write checkpoints atomically, verify them, and prune old ones."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from poseadapter.errors import PoseAdapterError
from poseadapter.io.files import read_json
from poseadapter.io.fingerprints import hash_file
from poseadapter.io.output_directory import remove_directory, write_directory_atomically
from poseadapter.training.config import CheckpointConfig

logger = logging.getLogger(__name__)

VERSION = 1
STATE_NAME = "training_state.json"
OPTIMIZER_NAME = "optimizer.pt"


def _hash_files(directory: Path) -> dict[str, str]:
    return {path.relative_to(directory).as_posix(): hash_file(path) for path in directory.rglob("*") if path.is_file()}


class CheckpointManager:
    """Manage the `step-NNNNNNN` directories under `<output_dir>/checkpoints`."""

    def __init__(self, output_dir: Path, config: CheckpointConfig) -> None:
        self.directory, self.config = output_dir / "checkpoints", config

    def get_path(self, step: int) -> Path:
        """Return the directory of the checkpoint after `step` completed steps."""
        return self.directory / f"step-{step:07d}"

    def list_steps(self) -> list[int]:
        """Return the steps that have a checkpoint, in ascending order."""
        return [int(path.name.removeprefix("step-")) for path in sorted(self.directory.glob("step-" + "[0-9]" * 7))]

    def read_state(self, step: int) -> dict[str, Any]:
        """Return the state that `write_checkpoint` recorded for `step`."""
        return read_json(self.get_path(step) / STATE_NAME)

    def find_latest_step(self) -> int:
        """Return the step of the latest intact checkpoint, or 0. Later corrupt ones are renamed to `*.damaged`."""
        steps = self.list_steps()
        latest_step = next((step for step in reversed(steps) if self._is_intact(step)), 0)
        if steps and not latest_step:
            raise PoseAdapterError(
                f"Every checkpoint in {self.directory} is corrupt or incomplete. Restore one, or start from its "
                "weights in a new output directory with init_from=DIR."
            )
        for path in (self.get_path(step) for step in steps if step > latest_step):
            logger.warning(f"{path} is corrupt. It is renamed, and training resumes from step {latest_step:,}.")
            backup_paths = (path.with_suffix(f".damaged{f'-{index}' * (index > 1)}") for index in count(1))
            path.rename(next(name for name in backup_paths if not name.exists()))
        return latest_step

    def _is_intact(self, step: int) -> bool:
        try:
            state = self.read_state(step)
        except OSError, PoseAdapterError:
            return False
        if state["version"] > VERSION:
            raise PoseAdapterError(
                f"{self.get_path(step)} has format version {state['version']}, expected at most {VERSION}. "
                "It was written by a newer PoseAdapter. Upgrade to resume it."
            )
        return state["files"].items() <= _hash_files(self.get_path(step)).items()

    @contextmanager
    def write_checkpoint(self, step: int, state: dict[str, Any]) -> Iterator[Path]:
        """Yield a temporary directory, then commit it with `state` as the checkpoint of `step` and prune old ones."""
        for partial_directory in self.directory.glob(".*.partial"):
            shutil.rmtree(partial_directory)
        with write_directory_atomically(self.get_path(step)) as temporary_directory:
            yield temporary_directory
            record = {"version": VERSION, "step": step, **state, "files": _hash_files(temporary_directory)}
            (temporary_directory / STATE_NAME).write_text(json.dumps(record, indent=2, sort_keys=True) + "\n")
        for old_step in self.list_steps()[: -self.config.keep]:
            if not self.is_milestone(old_step):
                self._remove(old_step)

    def _remove(self, step: int) -> None:
        """Delete the checkpoint of `step`, except for files that the user added or modified."""
        directory, recorded_hashes = self.get_path(step), {}
        with suppress(OSError, PoseAdapterError):
            recorded_hashes = self.read_state(step)["files"]

        def is_unmodified(path: Path) -> bool:
            name = path.relative_to(directory).as_posix()
            return name == STATE_NAME or (name in recorded_hashes and recorded_hashes[name] == hash_file(path))

        remove_directory(directory, is_unmodified)

    def matches_weights(self, step: int, directory: Path) -> bool:
        """Return whether `directory` contains the same weight files as the checkpoint of `step`."""
        files = self.read_state(step)["files"]
        weights = [name for name in files if name.endswith(".safetensors")]
        return all((directory / name).is_file() and hash_file(directory / name) == files[name] for name in weights)

    def is_milestone(self, step: int) -> bool:
        """Return whether the checkpoint of `step` is exempt from pruning."""
        return self.config.milestone_every > 0 and step % self.config.milestone_every == 0
