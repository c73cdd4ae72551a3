"""Locate the splits in the output of `dataset split`, which the exporters accept as one input."""

from pathlib import Path

from poseadapter.data.dataset import METADATA_NAME

SPLIT_NAMES = ("train", "test")


def find_dataset_splits(source: Path) -> dict[str, Path]:
    """Map each split name to its dataset directory. A single dataset is the split `train`."""
    if (source / METADATA_NAME).exists() or not (source / "train" / METADATA_NAME).exists():
        return {"train": source}
    return {split: source / split for split in SPLIT_NAMES if (source / split).is_dir()}
