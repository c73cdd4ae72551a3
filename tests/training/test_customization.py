"""Extension points (custom losses, partial initialization, code versions) and zero-gradient sample avoidance."""

import importlib
import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from poseadapter import PoseAdapterError, PoseAdapterModel
from poseadapter.backbones.random_weights import init_random_weights
from poseadapter.model.transfer import transfer_adapter_weights
from poseadapter.training.code_version import get_code_version

WEIGHTS_NAME = "diffusion_pytorch_model.safetensors"
LOSSES_SOURCE = """
from poseadapter.training.objective import flow_loss

def doubled_loss(prediction):
    return 2 * flow_loss(prediction)

def averaged_loss(prediction):
    return flow_loss(prediction).mean()
"""


@pytest.fixture
def custom_losses(tmp_path, monkeypatch):
    (tmp_path / "custom_losses.py").write_text(LOSSES_SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


def test_custom_loss_is_loaded_from_config(train, finished_run, read_metric, tmp_path, custom_losses):
    train(tmp_path / "run", "objective.loss=custom_losses.doubled_loss", "train.steps=1")
    for name, factor in ("train/loss", 2), ("train/loss_inside", 1):
        expected = factor * read_metric(finished_run, name)[1]
        assert read_metric(tmp_path / "run", name)[1] == pytest.approx(expected, rel=1e-4)
    with pytest.raises(PoseAdapterError, match=r"objective\.loss was"):
        train(tmp_path / "run")


def test_run_does_not_resume_after_its_loss_is_edited(train, read_weight_files, tmp_path, custom_losses, caplog):
    def train_with_source(source, steps):
        (tmp_path / "edited_losses.py").write_text(source)
        sys.modules.pop("edited_losses", None)
        shutil.rmtree(tmp_path / "__pycache__", ignore_errors=True)
        importlib.invalidate_caches()
        return train(tmp_path / "run", "objective.loss=edited_losses.doubled_loss", f"train.steps={steps}")

    weights = read_weight_files(train_with_source(LOSSES_SOURCE, 1).output_directory)
    for steps in 1, 2:
        with pytest.raises(PoseAdapterError, match=r"The code of objective\.loss has changed"):
            train_with_source(LOSSES_SOURCE.replace("2 *", "3 *"), steps)
    assert read_weight_files(tmp_path / "run/adapter") == weights
    assert train_with_source("# A comment.\n" + LOSSES_SOURCE.replace(".mean()", ".sum()"), 2).step == 2

    state_path = tmp_path / "run/checkpoints/step-0000002/training_state.json"
    released_state = {key: value for key, value in json.loads(state_path.read_text()).items() if key != "user_code"}
    state_path.write_text(json.dumps(released_state))
    assert train_with_source(LOSSES_SOURCE, 3).step == 3
    assert "cannot be detected" in caplog.text


@pytest.mark.parametrize(
    ("name", "message"),
    [(".averaged_loss", "one value for each sample"), (".absent", "cannot be imported"), ("", "not a function")],
)
def test_invalid_loss_raises(train, tmp_path, custom_losses, name, message):
    with pytest.raises(PoseAdapterError, match=message):
        train(tmp_path / "run", f"objective.loss=custom_losses{name}")


def test_init_partial_adds_field_to_existing_adapter(train, finished_run, tmp_path, caplog):
    changed = "model=field", "model.field_width=8", f"init_from={finished_run / 'adapter'}", "optim.lr.encoder=0"
    with pytest.raises(PoseAdapterError, match="init_partial=true"):
        train(tmp_path / "run", *changed)
    train(tmp_path / "run", *changed, "init_partial=true", "train.steps=2")
    assert "New: field.caption.*, " in caplog.text and "field_outputs.*. No longer used: none." in caplog.text
    resumed = train(tmp_path / "run", *changed, "init_partial=true").output_directory
    old, new = load_file(finished_run / "adapter" / WEIGHTS_NAME), load_file(resumed / WEIGHTS_NAME)
    assert all(torch.equal(new[name], value) for name, value in old.items() if name.startswith(("encoder", "scene")))
    assert new["field_outputs.0.weight"].any()


def test_partial_init_maps_weights_by_block_index(tmp_path):
    shape = {"blocks": 4, "heads": 1, "head_size": 4, "caption_width": 4, "width": 4, "scene_layers": 1}
    old = init_random_weights(PoseAdapterModel(**shape, control_blocks=[1, 2], gate_init=0.25), torch.float32)
    old.gates.weight.data = torch.tensor([3.0, 5.0])
    old.save_pretrained(tmp_path)
    adapter, new, unused = transfer_adapter_weights(tmp_path, control_blocks=[2, 3])
    assert torch.equal(adapter.projections[0].to_v.weight, old.projections[1].to_v.weight)
    assert adapter.gates.weight.tolist() == [5, 0.25] and not adapter.projections[1].to_v.weight.any()
    assert len(new) == len(unused) == 3 and all(name.startswith("projections.1.") for name in new)


def test_run_records_code_version(finished_run):
    state = json.loads((finished_run / "checkpoints/step-0000004/training_state.json").read_text())
    assert state["code"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert state["code"]["source"] in (finished_run / "adapter/README.md").read_text()


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_code_version_changes_after_source_edit(tmp_path):
    (package := tmp_path / "package").mkdir()
    (package / "a.py").write_text("x = 1")
    untracked_version, git = (
        get_code_version(package),
        ["git", "-C", tmp_path, "-c", "user.name=a", "-c", "user.email=a@example.org"],
    )
    for arguments in ["init"], ["add", "."], ["commit", "-m", "a"]:
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True)[:12]
    assert "commit" not in untracked_version and get_code_version(package) == untracked_version | {"commit": commit}
    (package / "a.py").write_text("x = 2")
    edited = get_code_version(package)
    assert edited["commit"] == f"{commit}-dirty" and edited["source"] != untracked_version["source"]


def test_every_sample_has_nonzero_gradient_with_frozen_backbone(train, scenes_copy, read_metric, tmp_path):
    rows = [json.loads(line) for line in (scenes_copy / "metadata.jsonl").read_text().splitlines()]
    rows[1:] = [row | {"objects": []} for row in rows[1:]]
    (scenes_copy / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    dropout_overrides = "dropout.everything=0.9", "dropout.layout=0.9"
    train(tmp_path / "run", f"data.root={scenes_copy}", "train.batch_size=1", *dropout_overrides)
    assert min(read_metric(tmp_path / "run", "train/gradient_norm").values()) > 0


@pytest.mark.parametrize("setting", ["backbone.train=true", "backbone.lora.rank=4"])
def test_trainable_backbone_enables_unconditional_dropout(make_config, setting):
    assert make_config(setting).applied_dropout.everything == 0.05
