import pytest
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoImageProcessor, Dinov2Model

from poseadapter.annotators import orientation
from poseadapter.annotators.interfaces import Detection
from poseadapter.annotators.orientation import OrientNetwork, crop_to_square, load_orientation
from poseadapter.errors import PoseAdapterError

IMAGE = Image.effect_mandelbrot((300, 200), (-2, -1, 1, 1), 20).convert("RGB")
FULL_IMAGE_DETECTION = Detection("car", (0, 0, 1, 1), 1.0)


@pytest.mark.parametrize(("outputs", "rotation_bin"), [(902, 190), (722, 100), (602, 40)])
def test_each_published_head_size_decodes_to_the_same_angles(
    tmp_path, make_orientation_state_dict, outputs, rotation_bin
):
    state = make_orientation_state_dict(outputs)
    state["down_sampler.net2.1.weight"].zero_()
    state["down_sampler.net2.1.bias"][[317, 360 + 110, 540 + rotation_bin, outputs - 2]] = torch.tensor(3.0).log()
    torch.save(state, tmp_path / "dino_weight.pt")
    ((estimate,),) = load_orientation(str(tmp_path), "cpu").estimate([IMAGE], [[FULL_IMAGE_DETECTION]])
    assert estimate.angles == (317, 20, 10)
    assert estimate.confidence == pytest.approx(0.75)


def test_results_preserve_order_and_are_batch_independent(tmp_path, make_orientation_state_dict):
    torch.save(make_orientation_state_dict(), tmp_path / "custom.pt")
    model = load_orientation(str(tmp_path / "custom.pt"), "cpu")
    corner = Detection("car", (0, 0, 0.2, 0.9), 1.0)
    (a, b), empty_estimates, (c,) = model.estimate([IMAGE] * 3, [[FULL_IMAGE_DETECTION, corner], [], [corner]])
    ((unbatched,),) = model.estimate([IMAGE], [[corner]])
    assert empty_estimates == []
    assert [b.confidence, c.confidence] == pytest.approx([unbatched.confidence] * 2, abs=1e-6)
    assert abs(a.confidence - unbatched.confidence) > 1e-5
    assert model.name == "custom.pt"


def test_large_model_has_published_key_count():
    with torch.device("meta"):
        keys = OrientNetwork(1024, 24, 902).state_dict()
    assert sum(key.startswith("dinov2.") for key in keys) == 439
    assert len(keys) == 439 + 14


@pytest.mark.parametrize("corruption", ["missing key", "other model", "truncated", "not torch"])
def test_invalid_checkpoint_is_rejected(tmp_path, make_orientation_state_dict, corruption):
    state, path = make_orientation_state_dict(), tmp_path / "weights.pt"
    if corruption == "missing key":
        del state["dinov2.encoder.layer.1.attention.attention.key.weight"]
    torch.save({"vggt.token": torch.zeros(1)} if corruption == "other model" else state, path)
    if corruption in ("truncated", "not torch"):
        path.write_bytes(path.read_bytes()[:9000] if corruption == "truncated" else b"<html>")
    with pytest.raises(PoseAdapterError, match=r"weights\.pt"):
        load_orientation(str(path), "cpu")


@pytest.mark.parametrize(("suffix", "variant"), [("", "ronormsigma1"), ("/cropsmallEx03", "cropsmallEx03")])
def test_hub_id_selects_variant(tmp_path, make_orientation_state_dict, monkeypatch, suffix, variant):
    torch.save(make_orientation_state_dict(), tmp_path / "w.pt")
    files = {("Viglong/Orient-Anything", "dino_weight.pt", variant): tmp_path / "w.pt"}
    monkeypatch.setattr(orientation, "hf_hub_download", lambda repo, name, subfolder: files[repo, name, subfolder])
    assert load_orientation(f"Viglong/Orient-Anything{suffix}", "cpu").name == f"Viglong/Orient-Anything/{variant}"


def test_preprocessing_preserves_both_ends_of_elongated_object(tmp_path, make_orientation_state_dict):
    image = Image.new("RGB", (400, 100), "red")
    image.paste("blue", (8, 0, 392, 100))
    torch.save(make_orientation_state_dict(), tmp_path / "w.pt")
    processor = load_orientation(str(tmp_path / "w.pt"), "cpu").processor
    red = processor(images=crop_to_square(image, FULL_IMAGE_DETECTION.box), return_tensors="pt").pixel_values[0, 0, 112]
    assert red[:10].max() > 2
    assert red[-10:].max() > 2


@pytest.mark.slow
def test_pretrained_dinov2_features_match_transformers(tmp_path, make_orientation_state_dict):
    name = "facebook/dinov2-small"
    backbone = {f"dinov2.{key}": value for key, value in load_file(hf_hub_download(name, "model.safetensors")).items()}
    state = make_orientation_state_dict(722, width=384, layer_count=12)
    assert backbone.keys() == {key for key in state if key.startswith("dinov2.")}
    torch.save(state | backbone, tmp_path / "w.pt")
    model, features = load_orientation(str(tmp_path / "w.pt"), "cpu"), []
    model.network.down_sampler["net1"].register_forward_pre_hook(lambda _, inputs: features.append(inputs[0]))
    model.estimate([IMAGE], [[FULL_IMAGE_DETECTION]])
    inputs = AutoImageProcessor.from_pretrained(name)(
        images=crop_to_square(IMAGE, FULL_IMAGE_DETECTION.box), return_tensors="pt"
    )
    with torch.no_grad():
        torch.testing.assert_close(features[0], Dinov2Model.from_pretrained(name)(**inputs).last_hidden_state[:, 0])
