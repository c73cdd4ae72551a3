"""Training, resuming and loading a user's subclass of `PoseAdapterModel` through `model._target_`."""

import importlib
import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

from poseadapter import PoseAdapterError, PoseAdapterModel, PoseAdapterPipeline

WEIGHTS_NAME = "diffusion_pytorch_model.safetensors"
TARGET_OVERRIDES = "model._target_=user_models.ShiftedAdapter", "+model.gain=0.5"
MODELS_SOURCE = """
from dataclasses import replace

import torch
from diffusers.configuration_utils import register_to_config

from poseadapter import PoseAdapterModel

class ShiftedAdapter(PoseAdapterModel):
    @register_to_config
    def __init__(self, gain: float = 1.0, **kwargs):
        super().__init__(**kwargs)
        self.shift = torch.nn.Parameter(torch.zeros(()))

    def forward(self, batch, grid, scale=1.0):
        return super().forward(replace(batch, captions=batch.captions + self.config.gain * self.shift), grid, scale)

class UnregisteredAdapter(PoseAdapterModel):
    def __init__(self, gain=1.0, **kwargs):
        super().__init__(**kwargs)

class FixedArgumentAdapter(PoseAdapterModel):
    def __init__(self, **kwargs):
        super().__init__(part_grid=2, **kwargs)
"""


@pytest.fixture
def write_models(tmp_path, monkeypatch):
    """A function that writes ./user_models.py and removes it from the module cache."""

    def write_source(source=MODELS_SOURCE):
        (tmp_path / "user_models.py").write_text(source)
        sys.modules.pop("user_models", None)
        shutil.rmtree(tmp_path / "__pycache__", ignore_errors=True)
        importlib.invalidate_caches()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    write_source()
    yield write_source
    sys.modules.pop("user_models", None)


def test_subclass_resumes_to_the_weights_of_an_uninterrupted_run(train, read_weight_files, write_models, tmp_path):
    expected = train(tmp_path / "uninterrupted", *TARGET_OVERRIDES).output_directory
    shutil.copytree(expected.parent, tmp_path / "run", ignore=shutil.ignore_patterns("adapter", "step-0000004"))
    write_models(MODELS_SOURCE.replace("+ self", "- self"))
    with pytest.raises(PoseAdapterError, match=r"The code of model\._target_ has changed"):
        train(tmp_path / "run", *TARGET_OVERRIDES)
    write_models()
    resumed = train(tmp_path / "run", *TARGET_OVERRIDES).output_directory
    assert read_weight_files(resumed) == read_weight_files(expected)
    assert load_file(resumed / WEIGHTS_NAME)["shift"].abs() > 1e-4  # it trained at the encoder's rate of 1e-3
    assert "--adapter-class user_models.ShiftedAdapter" in (resumed / "README.md").read_text()


def test_subclass_is_imported_only_on_request(train, tiny_backbone, write_models, tmp_path):
    directory = train(tmp_path / "run", *TARGET_OVERRIDES, "train.steps=2").output_directory
    pipe = PoseAdapterPipeline.from_pretrained(tiny_backbone)
    write_models()
    for load in PoseAdapterModel.from_pretrained, pipe.load_pose_adapter:
        with pytest.raises(PoseAdapterError, match=r"'user_models\.ShiftedAdapter'.*--adapter-class"):
            load(directory)
    with pytest.raises(PoseAdapterError, match=r"model\._target_="):
        train(tmp_path / "other", f"init_from={directory}")
    assert "user_models" not in sys.modules

    pipe.load_pose_adapter(directory, adapter_class="user_models.ShiftedAdapter")
    pipe.pose_adapter.save_pretrained(tmp_path / "copy")
    adapter = sys.modules["user_models"].ShiftedAdapter.from_pretrained(tmp_path / "copy")
    assert (adapter.config.gain, adapter.config.scene_layers) == (0.5, 1)
    torch.testing.assert_close(dict(adapter.state_dict()), load_file(directory / WEIGHTS_NAME), atol=0, rtol=0)
    with pytest.raises(PoseAdapterError, match="not UnregisteredAdapter"):
        pipe.load_pose_adapter(directory, adapter_class="user_models.UnregisteredAdapter")


def test_commands_and_saved_pipelines_need_the_class_too(train, cli, scenes, tiny_backbone, write_models, tmp_path):
    directory = train(tmp_path / "run", *TARGET_OVERRIDES, "train.steps=1").output_directory
    command = ["evaluate", scenes, "--model", tiny_backbone, "--adapter", directory, "--limit", 1, "--steps", 1]
    command += ["--out", tmp_path / "scores", "--adapter-class", "user_models.ShiftedAdapter"]
    assert "--adapter-class" in cli(*command[:-2]).stderr
    assert cli(*command).exit_code == 0
    pipe = PoseAdapterPipeline.from_pretrained(tiny_backbone)
    pipe.load_pose_adapter(directory, adapter_class="user_models.ShiftedAdapter")
    pipe.save_pretrained(tmp_path / "pipeline")

    write_models(MODELS_SOURCE.replace("+ self", "- self"))
    with pytest.raises(PoseAdapterError, match="--adapter-class"):
        PoseAdapterPipeline.from_pretrained(tmp_path / "pipeline")
    assert "user_models" not in sys.modules
    assert "adapter_code was" in cli(*command).stderr


def test_subclass_starts_from_a_standard_adapter(train, finished_run, write_models, tmp_path):
    overrides = *TARGET_OVERRIDES, f"init_from={finished_run}", "optim.lr.adapter=0", "train.steps=1"
    with pytest.raises(PoseAdapterError, match="init_partial=true"):
        train(tmp_path / "run", *overrides)
    directory = train(tmp_path / "run", *overrides, "init_partial=true").output_directory
    key = "projections.0.to_v.weight"
    assert torch.equal(
        load_file(directory / WEIGHTS_NAME)[key], load_file(finished_run / "adapter" / WEIGHTS_NAME)[key]
    )
    assert json.loads((directory / "config.json").read_text())["_target_"] == "user_models.ShiftedAdapter"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model._target_=user_models.Absent"], "cannot be imported"),
        (["model._target_=user_models.replace"], "not a subclass of PoseAdapterModel"),
        (["model._target_=user_models.UnregisteredAdapter"], "does not save its argument gain"),
        (["model._target_=user_models.FixedArgumentAdapter", "~model.part_grid"], "cannot be rebuilt.*part_grid"),
        ([TARGET_OVERRIDES[0], "+model.gian=2"], "model.gian is not a setting.* gain,"),
    ],
)
def test_invalid_subclass_is_rejected_before_training(train, write_models, tmp_path, overrides, message):
    with pytest.raises(PoseAdapterError, match=message):
        train(tmp_path / "run", *overrides)
    assert not (tmp_path / "run/checkpoints").exists()
