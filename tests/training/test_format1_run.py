"""Resume format 1 runs that stopped at step 2, and compare with the losses that the original release produced."""

import json
import tarfile
from pathlib import Path

import pytest

from poseadapter.cli.train import train


def extract_and_chdir(archive_name, directory, monkeypatch):
    with tarfile.open(Path(__file__).with_name(archive_name)) as archive:
        archive.extractall(directory, filter="data")
    monkeypatch.chdir(directory)


def test_format1_checkpoint_resumes_and_rebuilds_caches(tmp_path, monkeypatch, read_metric):
    extract_and_chdir("format1.tar.xz", tmp_path, monkeypatch)
    expected, shards = json.loads(Path("expected.json").read_text()), set(tmp_path.glob("run/cache/*/*.safetensors"))
    train([*expected["overrides"], "output_dir=run", "train.steps=5"])
    assert list(read_metric(tmp_path / "run", "train/loss").values()) == pytest.approx(expected["losses"], rel=1e-4)
    current_shards = set(tmp_path.glob("run/cache/*/*.safetensors"))
    assert len(shards) == 3 and shards <= current_shards and len(current_shards - shards) == 3


def test_format1_run_with_init_from_and_frozen_backbone_resumes(tmp_path, monkeypatch, read_metric):
    # Most of this adapter's encoder weights are 0, so that the archive compresses well.
    extract_and_chdir("format1_frozen.tar.xz", tmp_path, monkeypatch)
    settings = (
        "output_dir=run init_from=start backbone.name=demo data.root=scenes data.resolution=32 data.workers=0 "
        "train.batch_size=2 train.steps=4 device=cpu optim.warmup_steps=0 optim.lr.adapter=0.05 validation.every=0 "
        "log.every=1 log.trackers=[]"
    )
    adapter = train(settings.split()).output_directory
    assert list(read_metric(tmp_path / "run", "train/loss").values())[2:] == pytest.approx([6.35599, 5.79093], rel=1e-4)
    assert json.loads((adapter / "config.json").read_text())["format_version"] == 2
