import copy

import pytest
import torch
from safetensors.torch import save_file

from poseadapter.errors import PoseAdapterError
from poseadapter.io.fingerprints import compute_weights_fingerprint
from poseadapter.migrations import format1


@pytest.fixture
def model():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(90, 70), torch.nn.Linear(70, 70), torch.nn.BatchNorm1d(70))
    model[1].weight.data *= torch.logspace(-9, 1, 70)  # far below float16's range too
    return model.requires_grad_(False)


@pytest.mark.parametrize("stored_dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_file_and_module_fingerprints_match_in_every_dtype(model, tmp_path, stored_dtype):
    state = list(model.to(stored_dtype).state_dict().items())
    save_file(dict(state[:3]), tmp_path / "shard-1.safetensors", {"format": "pt"})
    save_file({f"prefix.{key}": value for key, value in state[3:]}, tmp_path / "shard-2.safetensors")
    (tmp_path / "README.md").write_text("A card")
    loaded_dtypes = [torch.float32, torch.bfloat16] + [torch.float16] * (stored_dtype != torch.float32)
    assert {compute_weights_fingerprint(copy.deepcopy(model).to(dtype)) for dtype in loaded_dtypes} == {
        compute_weights_fingerprint(tmp_path)
    }


def test_fingerprint_changes_with_weights(model):
    fingerprints = {compute_weights_fingerprint(model)}
    for perturb in (lambda w: w.flip(0), lambda w: w * 1.01, lambda w: w + 1e-5 * torch.randn_like(w).sign()):
        model[0].weight.copy_(perturb(model[0].weight))
        fingerprints.add(compute_weights_fingerprint(model))
    assert len(fingerprints) == 4


def test_lora_weights_are_included_only_on_request(model):
    base_fingerprint = compute_weights_fingerprint(model)
    model[0].lora_A = torch.nn.Linear(90, 2)
    assert compute_weights_fingerprint(model) == base_fingerprint != compute_weights_fingerprint(model, lora=True)


def test_truncated_file_error_names_the_file(model, tmp_path):
    save_file(model.state_dict(), file := tmp_path / "model.safetensors")
    file.write_bytes(file.read_bytes()[:-5000])
    with pytest.raises(PoseAdapterError, match=r"model\.safetensors is damaged"):
        compute_weights_fingerprint(tmp_path)


def test_format1_digests_match_stored_values(tmp_path):
    """The expected values come from the release that wrote format 1."""
    module = torch.nn.Linear(40, 30, bias=False)
    module.weight.data = torch.arange(1200.0).view(30, 40)
    (tmp_path / "w.safetensors").write_text("weights")
    (tmp_path / "config.json").write_text('{"_class_name": "PoseAdapterModel"}')
    assert format1.hash_frozen_modules(module, None) == "c266a692fb7bbabc"
    assert format1.hash_pipeline({"vae": module}, {"width": 1}).startswith("59a265f7d70f48df")
    assert format1.hash_adapter(tmp_path).startswith("94131955ffb60018")
    assert format1.hash_annotator(str(tmp_path)).startswith("50e62231ab841050")
    assert format1.hash_initial_weights(tmp_path) == "94131955ffb60018"
