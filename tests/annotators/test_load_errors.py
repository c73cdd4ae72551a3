import sys

import pytest
import torch

from poseadapter.annotators.load_errors import translate_load_errors
from poseadapter.errors import PoseAdapterError


@pytest.mark.parametrize("module", ["timm", "num2words"])
def test_missing_library_error_includes_install_command(monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with (
        pytest.raises(PoseAdapterError, match=rf"{module} not found.*pip install"),
        translate_load_errors("detector", "any"),
    ):
        __import__(module)


def test_out_of_memory_error_names_model():
    with (
        pytest.raises(PoseAdapterError, match='captioner "large" does not fit'),
        translate_load_errors("captioner", "large"),
    ):
        raise torch.OutOfMemoryError
