"""Regional attention's sparse masks, compared in float64 with a dense mask that is built pair by pair."""

import math
from itertools import product

import numpy as np
import pytest
import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn

from poseadapter import Layout
from poseadapter.attention import sparse
from poseadapter.attention.sparse import MaskRule
from poseadapter.backbones.flux2.denoiser import Flux2Denoiser
from poseadapter.backbones.text import TextEmbeddings
from poseadapter.model.regions import MASKED_GROUP, SHARED_GROUP
from poseadapter.pipeline.layout_conditioning import LayoutConditioning

DENOISER, GRID = Flux2Denoiser(), (2, 3)
OBJECTS = [{"box": [0, 0, 1 / 3, 1]}, {"box": [2 / 3, 0, 1, 0.5]}, {}]
LAYOUT = Layout.parse({"objects": [{"caption": "a dog"} | item for item in OBJECTS]})
REFERENCE_GROUPS = torch.tensor([SHARED_GROUP, SHARED_GROUP, 1, 1, 2, 3, MASKED_GROUP])

# The kind, the owner and the count of each token, in klein's order.
PADDING = ("padding", None, 0)
LAYOUT_ROW = [
    *[("shared", None, 1)] * 2,
    *[("text", "background", 1), ("text", "background", 9)],
    *[("text", "left", 1), ("text", "left", 496), ("text", "right", 1), ("text", "background", 3), PADDING],
    *[("image", owner, 1) for owner in ("left", "background", "right", "left", "background", "background")],
    *[("shared", None, 1)] * 2,
    *[("photo", owner, 1) for owner in ("left", "left", "right", "background")],
    PADDING,
]
PROMPT_ROW = [
    *[("shared", None, count) for count in (1, 1, 1, 9)],
    *[PADDING] * 5,
    *[("shared", None, 1)] * 12,
    PADDING,
]


def create_text(*counts):
    return TextEmbeddings(torch.zeros(1, len(counts), 1, dtype=torch.float64), repeats=np.array([counts]))


def create_mask(rule):
    """Return the mask of two rows without the layout, and two with it."""
    captions = [create_text(1, 496), create_text(1), create_text(3)]
    conditioning = LayoutConditioning([LAYOUT] * 2, GRID, None, [captions] * 2, 5, instruction_lengths=[2, 2])
    return conditioning.build_pass(DENOISER, [create_text(1, 1, 1, 9)] * 4, 2, [REFERENCE_GROUPS]).masks(rule, False)


def is_attended(query, key, rule):
    if key[0] == "padding":
        return False
    if key[0] == "shared" or rule is MaskRule.PADDING:
        return True
    kind, owner = {"shared": ("image", "background"), "padding": ("text", "background")}.get(query[0], query[:2])
    is_box_pair = "background" not in (owner, key[1])
    return owner == key[1] or (kind == key[0] == "image" and not (is_box_pair and rule is MaskRule.CAPTIONS_AND_BOXES))


def create_dense_mask(rule):
    rows = [
        [math.log(key[2]) if is_attended(query, key, rule) else -math.inf for query, key in product(row, row)]
        for row in (PROMPT_ROW, PROMPT_ROW, LAYOUT_ROW, LAYOUT_ROW)
    ]
    return torch.tensor(rows, dtype=torch.float64).view(4, 1, len(LAYOUT_ROW), -1)


@pytest.mark.parametrize("rule", MaskRule)
def test_dense_form_follows_the_rules(rule):
    expected = create_dense_mask(rule)
    torch.testing.assert_close(create_mask(rule).to_dense(torch.float64).expand_as(expected), expected)


@pytest.mark.parametrize("rule", MaskRule)
@pytest.mark.parametrize("path", ["key-bias", "repeated-keys", "compiled"])
@pytest.mark.parametrize("query_count", [len(LAYOUT_ROW), 12])
def test_attention_and_gradients_match_the_dense_mask(monkeypatch, rule, path, query_count):
    monkeypatch.setattr(sparse, "uses_key_bias", lambda _: path == "key-bias")
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: path == "compiled")
    inputs = torch.randn(3, 4, len(LAYOUT_ROW), 2, 8, dtype=torch.float64, generator=torch.manual_seed(0))
    query, key, value = inputs.requires_grad_()
    query, mask_shapes = query[:, :query_count], []

    def attend(*tensors, attn_mask=None, **options):
        mask_shapes.extend([] if attn_mask is None else [attn_mask.shape[:-1]])
        return dispatch_attention_fn(*tensors, attn_mask, **options)

    actual = create_mask(rule).compute_attention(attend, query, key, value)
    logits = torch.einsum("bqhd,bkhd->bhqk", query, key) / math.sqrt(8) + create_dense_mask(rule)[:, :, :query_count]
    expected = torch.einsum("bhqk,bkhd->bqhd", logits.softmax(-1), value)
    torch.testing.assert_close(actual, expected, atol=1e-12, rtol=0)
    with torch.no_grad():  # the calls then share buffers
        torch.testing.assert_close(create_mask(rule).compute_attention(attend, query, key, value), expected)
    gradients = (torch.autograd.grad(output.square().sum(), inputs, retain_graph=True) for output in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-11, rtol=0)
    assert set(mask_shapes) == ({(1, 1, 1)} if path == "key-bias" else set())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_mask_features_leak_nothing_in_half_precision(monkeypatch, dtype):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    query, key = 4 * torch.randn(2, 4, len(LAYOUT_ROW), 1, 128, generator=torch.manual_seed(0)).to(dtype)
    value = torch.eye(len(LAYOUT_ROW), 128, dtype=dtype)[None, :, None].expand_as(key)  # so the output is the weights
    weights = create_mask(MaskRule.CAPTIONS).compute_attention(dispatch_attention_fn, query, key, value)
    weights = weights[:, :, 0, : len(LAYOUT_ROW)]
    assert not weights[create_dense_mask(MaskRule.CAPTIONS)[:, 0].isinf()].any()
    torch.testing.assert_close(weights.float().sum(-1), torch.ones(weights.shape[:2]), atol=0.02, rtol=0)


def test_rows_without_regions_need_no_mask_unless_references_are_padded():
    conditioning = LayoutConditioning([LAYOUT], GRID, None, [[create_text(1)] * 3], instruction_lengths=[2])
    texts = [TextEmbeddings(torch.zeros(1, 4, 1))]
    assert conditioning.build_pass(DENOISER, texts, None, [REFERENCE_GROUPS[:-1]]).masks is None
    mask = conditioning.build_pass(DENOISER, texts, None, [REFERENCE_GROUPS]).masks(MaskRule.CAPTIONS, False)
    assert mask.to_dense(torch.float32).flatten().tolist() == [0] * 16 + [-math.inf]


@pytest.mark.parametrize("uses_key_bias", [True, False])
def test_merged_padding_compiles_to_one_call_at_the_original_head_size(monkeypatch, uses_key_bias):
    monkeypatch.setattr(sparse, "uses_key_bias", lambda _: uses_key_bias)
    masks = LayoutConditioning([], GRID).build_pass(DENOISER, [create_text(1, 9)] * 2, None).masks
    query, key, value = torch.randn(3, 2, 8, 2, 8, dtype=torch.float64, generator=torch.manual_seed(0))
    head_sizes, indices = [], [0, *[1] * 9, *range(2, 8)]

    def attend(query, *args, **options):
        head_sizes.append(query.shape[-1])
        return dispatch_attention_fn(query, *args, **options)

    compiled = torch.compile(sparse.SparseMask.compute_attention, backend="eager", fullgraph=True)
    actual = compiled(masks(MaskRule.CAPTIONS, False), attend, query, key, value)
    torch.testing.assert_close(actual, dispatch_attention_fn(query, key[:, indices], value[:, indices]))
    assert head_sizes == [8]
