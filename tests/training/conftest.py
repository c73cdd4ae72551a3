import json
import shutil
from functools import cache

import pytest


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """Ten rendered scenes. Tests that modify them use `scenes_copy`."""
    from poseadapter.data.synthetic import write_dataset

    return write_dataset(tmp_path_factory.mktemp("data") / "scenes", 10, seed=1, sizes=[(64, 64)])


@pytest.fixture
def scenes_copy(scenes, tmp_path):
    return shutil.copytree(scenes, tmp_path / "scenes")


@pytest.fixture(scope="session")
def make_overrides(scenes, tiny_backbone):
    """Return the overrides of a run that takes a fraction of a second. An epoch has three steps."""

    def make(output_dir, *overrides):
        base = {
            "output_dir": output_dir,
            "backbone.name": tiny_backbone,
            "backbone.max_sequence_length": 8,
            "device": "cpu",
            "+model.scene_layers": 1,
            "data.root": scenes,
            "data.resolution": 32,
            "data.workers": 0,
            "train.steps": 4,
            "train.batch_size": 4,
            "optim.lr.encoder": 1e-3,
            "optim.lr.adapter": 2e-3,
            "optim.lr.gates": 1e-2,
            "optim.warmup_steps": 2,
            "checkpoint.every": 2,
            "validation.every": 0,
            "log.every": 1,
            "log.trackers": [],
        }
        if "model=none" in overrides:
            del base["+model.scene_layers"]
        return [*(f"{key}={value}" for key, value in base.items()), *overrides]

    return make


@pytest.fixture(scope="session")
def train(make_overrides):
    from poseadapter.cli import train as command

    return lambda output_dir, *overrides: command.train(make_overrides(output_dir, *overrides))


@pytest.fixture(scope="session")
def finished_run(train, tmp_path_factory):
    """The output directory of a completed run with the default overrides. Tests that modify it use `run_copy`."""
    return train(tmp_path_factory.mktemp("runs") / "finished").output_directory.parent


@pytest.fixture
def run_copy(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


@pytest.fixture(scope="session")
def make_config():
    from poseadapter.cli.train import compose_config

    return lambda *overrides: compose_config(["output_dir=unused", "data.root=unused", *overrides])


@pytest.fixture(scope="session")
def read_rows(make_config, tmp_path_factory):
    """Validate a dataset, and return the config and the checked rows."""
    from poseadapter.training.rows import ImageMetadataCache, check_rows

    def read(root, *overrides, resolution=64):
        config = make_config(f"data.root={root}", *overrides)
        return config, check_rows(config, resolution, ImageMetadataCache(tmp_path_factory.getbasetemp()))

    return read


@pytest.fixture(scope="session")
def read_weight_files():
    """Return the bytes of every weight file in a directory."""

    def read(directory):
        files = {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.safetensors")}
        assert files
        return files

    return read


@pytest.fixture(scope="session")
def read_metric():
    """Return one metric from a run's `metrics.jsonl`, by step."""

    def read(output_dir, name):
        records = map(json.loads, (output_dir / "metrics.jsonl").read_text().splitlines())
        return {record["step"]: record[name] for record in records if name in record}

    return read


@pytest.fixture(scope="session")
def save_family_model(make_pipe, tmp_path_factory):
    """Return the directory of a family's tiny base model, saved by its stock pipeline."""

    @cache
    def save(family):
        pipe, directory = make_pipe(family=family), tmp_path_factory.mktemp("models") / family
        components = {name: component for name, component in pipe.components.items() if name != "pose_adapter"}
        pipe.backbone.pipeline_class(**components).save_pretrained(directory)
        return directory

    return save
