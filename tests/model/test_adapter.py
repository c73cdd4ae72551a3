import json
import shutil

import pytest
import torch
from accelerate import init_empty_weights
from diffusers import SD3Transformer2DModel
from safetensors.torch import load_file, save_file

from poseadapter import Layout, PoseAdapterError, PoseAdapterModel, PoseAdapterPipeline
from poseadapter.backbones.denoiser import PassConditioning
from poseadapter.backbones.families import predict_velocity
from poseadapter.backbones.text import TextEmbeddings
from poseadapter.bench.models import build_random_pipeline
from poseadapter.model import LayoutBatch


@pytest.fixture(scope="module")
def full_size_models(shared):
    """SD3.5's two transformers and an adapter for each, with no weights."""
    models = {}
    for name in "medium", "large":
        config = SD3Transformer2DModel.load_config(shared / f"data/sd3.5-configs/sd3.5-{name}/transformer")
        with torch.device("meta"), init_empty_weights():
            transformer = SD3Transformer2DModel.from_config(config)
            transformer.register_to_config(_name_or_path=f"stabilityai/stable-diffusion-3.5-{name}")
            models[name] = transformer, PoseAdapterModel.from_transformer(transformer)
    return models


def test_parameter_count_matches_the_paper():
    with torch.device("meta"):
        assert PoseAdapterModel().num_parameters() == pytest.approx(228.0e6, rel=0.03)


def test_defaults_match_medium_and_shape_adapts_to_large(full_size_models):
    with torch.device("meta"):
        assert full_size_models["medium"][1].num_parameters() == PoseAdapterModel().num_parameters()
    assert [projection.to_k.out_features for projection in full_size_models["large"][1].projections] == [2432] * 38


def test_medium_adapter_is_rejected_by_large(full_size_models):
    with pytest.raises(PoseAdapterError, match=r"made for .*3\.5-medium .* does not fit .*3\.5-large"):
        full_size_models["medium"][1].check_compatible(full_size_models["large"][0])


def test_the_benchmarks_medium_has_the_real_shapes(full_size_models, monkeypatch):
    monkeypatch.setattr("poseadapter.backbones.random_weights.init_random_weights", lambda *_: None)
    with torch.device("meta"):
        state_dict = build_random_pipeline("full", t5=False).transformer.state_dict()
    assert {k: v.shape for k, v in state_dict.items()} == {
        k: v.shape for k, v in full_size_models["medium"][0].state_dict().items()
    }


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"part_grid": 4, "gate_init": 1},
        {"global_stream": False},
        {"local_stream": False},
        {"field_width": 16, "control_blocks": [1]},
    ],
)
def test_every_variant_has_gradients_at_initialization(tiny_pipe, config):
    transformer = tiny_pipe.transformer
    adapter = PoseAdapterModel.from_transformer(transformer, **config)
    layout = Layout.parse({"objects": [{"caption": "a", "box": [0, 0, 0.5, 0.5]}]})
    control = adapter(LayoutBatch.from_layouts([layout], {"a": torch.randn(32)}, 32), (4, 4))
    conditions = PassConditioning(TextEmbeddings(torch.randn(1, 5, 48), torch.randn(1, 32)), control)
    predict_velocity(transformer, torch.randn(1, 16, 8, 8), torch.tensor([0.9]), conditions).square().mean().backward()
    assert all(projection.to_v.weight.grad.any() for projection in adapter.projections)
    assert all(output.weight.grad.any() for output in adapter.field_outputs)
    grouped = [parameter for group in adapter.parameter_groups().values() for parameter in group]
    assert set(grouped) == set(adapter.parameters()) and all(parameter.grad is not None for parameter in grouped)


def test_saved_adapter_is_self_contained_and_contains_no_path(tiny_backbone, tmp_path):
    pipe = PoseAdapterPipeline.from_pretrained(tiny_backbone)
    adapter = PoseAdapterModel.from_transformer(pipe.transformer, part_grid=4)
    adapter.save_pretrained(tmp_path / "run")
    PoseAdapterModel.from_pretrained(tmp_path / "run").save_pretrained(tmp_path / "copy")
    shutil.rmtree(tmp_path / "run")
    text = (tmp_path / "copy/config.json").read_text()
    assert "/" not in text
    assert (json.loads(text)["backbone"], json.loads(text)["format_version"]) == ("tiny-sd3", 2)
    pipe.load_pose_adapter(tmp_path / "copy")
    torch.testing.assert_close(pipe.pose_adapter.state_dict(), adapter.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("damage", ["newer", "truncated", "missing"])
def test_corrupt_adapter_is_rejected_and_the_loaded_adapter_is_preserved(tiny_pipe, tmp_path, damage):
    before = tiny_pipe.pose_adapter
    before.save_pretrained(tmp_path)
    weights, config = next(tmp_path.glob("*.safetensors")), tmp_path / "config.json"
    if damage == "newer":
        config.write_text(json.dumps(json.loads(config.read_text()) | {"format_version": 99}))
    elif damage == "truncated":
        weights.write_bytes(weights.read_bytes()[:5000])
    else:
        save_file({k: v.clone() for k, v in load_file(weights).items() if k != "gates.weight"}, weights)
    with pytest.raises(PoseAdapterError):
        tiny_pipe.load_pose_adapter(tmp_path)
    assert tiny_pipe.pose_adapter is before


def test_pushing_is_private_by_default(tiny_pipe, monkeypatch):
    created, uploaded = [], []

    def create_repo(repo_id, private=None, **_):
        created.append(private)
        return type("Repo", (), {"repo_id": repo_id})

    monkeypatch.setattr("diffusers.utils.hub_utils.create_repo", create_repo)
    monkeypatch.setattr("diffusers.utils.hub_utils.load_or_create_model_card", lambda *_, **__: None)
    monkeypatch.setattr("diffusers.utils.hub_utils.populate_model_card", lambda _: type("Card", (), {"save": print}))
    monkeypatch.setattr(PoseAdapterModel, "_upload_folder", lambda _, directory, *a, **k: uploaded.append(directory))
    tiny_pipe.pose_adapter.push_to_hub("someone/adapter")
    tiny_pipe.pose_adapter.push_to_hub("someone/adapter", private=False)
    assert created == [True, False] and len(uploaded) == 2
