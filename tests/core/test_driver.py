import pytest
import torch

from poseadapter.devices import choose_device, choose_dtype
from poseadapter.errors import PoseAdapterError

TOO_OLD = "The NVIDIA driver on your system is too old (found version {}). Please update your GPU driver by"


@pytest.fixture
def failing_driver(monkeypatch):
    """A function that mocks two GPUs that NVML detects, and on which CUDA initialization fails with `message`."""

    def mock_failure(message):
        def init():
            raise RuntimeError(message)

        for name, function in {"is_available": lambda: False, "device_count": lambda: 2, "init": init}.items():
            monkeypatch.setattr(torch.cuda, name, function)
        monkeypatch.setattr(torch.version, "cuda", "13.0")

    return mock_failure


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (TOO_OLD.format(12040), r"supports CUDA 12\.4, .* for CUDA 13\.0.* 580 or newer, or .*whl/cu126`"),
        (TOO_OLD.format(11080), r"supports CUDA 11\.8, .* 580 or newer\. To run"),
        ("CUDA unknown error\nmore", r"cannot use: CUDA unknown error\. To run"),
    ],
)
@pytest.mark.parametrize("name", [None, "cuda:1"])
def test_unusable_gpu_raises_with_driver_details(failing_driver, error, message, name):
    failing_driver(error)
    with pytest.raises(PoseAdapterError, match=message):
        choose_device(name)
    assert choose_device("cpu").type == "cpu"


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize(("supported", "expected"), [(True, torch.bfloat16), (False, torch.float32)])
def test_default_dtype_is_bfloat16_only_with_native_support(monkeypatch, device, supported, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: supported or including_emulation)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: supported)
    assert choose_dtype(torch.device(device)) == expected
    assert choose_dtype(torch.device(device), "float16") == torch.float16
    uses_float16 = device == "cuda" and not supported
    assert choose_dtype(torch.device(device), allow_float16=True) == (torch.float16 if uses_float16 else expected)


def test_train_command_reports_an_unusable_gpu(failing_driver, cli, tmp_path):
    failing_driver(TOO_OLD.format(12040))
    result = cli("train", "experiment=debug", f"output_dir={tmp_path / 'run'}")
    assert result.exit_code == 1 and "device=cpu" in result.stderr and not (tmp_path / "run").exists()
