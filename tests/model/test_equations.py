"""The model against the paper's equations, written out in float64 with loops."""

import math
from itertools import product

import pytest
import torch
from diffusers.models.attention_processor import JointAttnProcessor2_0

from poseadapter import Layout
from poseadapter.backbones.denoiser import PassConditioning
from poseadapter.backbones.families import predict_velocity
from poseadapter.backbones.random_weights import init_random_weights
from poseadapter.backbones.text import TextEmbeddings
from poseadapter.bench.models import build_random_adapter
from poseadapter.model import LayoutBatch, compute_box_coverage
from poseadapter.model.encoder import compute_box_features
from poseadapter.model.scene import SceneTransformer

GRID = (4, 6)
OBJECTS = [
    {"caption": "a", "box": [0.05, 0.3, 0.45, 0.7], "azimuth": 40, "polar": 10, "rotation": -5},
    {"caption": "b", "box": [0.3, 0.55, 0.8, 0.95], "azimuth": 200},
    {"caption": "c", "box": [0.9, 0.02, 0.9001, 0.03]},
    {"caption": "d", "box": [0.0, 0.0, 0.1, 0.1], "azimuth": 0},
    {"caption": "e", "box": [0.6, 0.6, 0.7, 0.7], "azimuth": 90},
]


def make_batch(*object_lists):
    generator = torch.Generator().manual_seed(0)
    embeddings = {name: torch.randn(32, generator=generator) for name in "abcde"}
    return LayoutBatch.from_layouts([Layout.parse({"objects": objects}) for objects in object_lists], embeddings, 32)


def compute_reference_mask(boxes, g):
    """Equation 2, with the part tokens' bias."""
    rows, columns = GRID
    mask = torch.full((rows * columns, len(boxes) * g * g), -math.inf, dtype=torch.float64)
    for y, x, (n, (x0, y0, x1, y1)), i, j in product(range(rows), range(columns), enumerate(boxes), range(g), range(g)):
        if x0 < (x + 1) / columns and x1 > x / columns and y0 < (y + 1) / rows and y1 > y / rows:
            u = min(1.5, max(-0.5, ((x + 0.5) / columns - x0) / (x1 - x0)))
            v = min(1.5, max(-0.5, ((y + 0.5) / rows - y0) / (y1 - y0)))
            mask[y * columns + x, (n * g + i) * g + j] = -2 * ((u * (g - 1) - j) ** 2 + (v * (g - 1) - i) ** 2)
    return mask


def compute_reference_stream(query, tokens, projection, mask):
    """Equations 3 to 5. A token in no box gets 0."""
    heads, size = 2, 16
    output = torch.zeros_like(query)
    for head, token_index in product(range(heads), range(len(query))):
        span = slice(head * size, (head + 1) * size)
        keys, values = tokens @ projection.to_k.weight[span].T, tokens @ projection.to_v.weight[span].T
        keys = keys / (keys.square().mean(-1, keepdim=True) + 1e-6).sqrt() * projection.norm_k.weight
        weights = (keys @ query[token_index, span] / math.sqrt(size) + mask[token_index]).exp()
        if weights.sum() > 0:
            output[token_index, span] = weights / weights.sum() @ values
    return output


@pytest.mark.parametrize("part_grid", [1, 4])
@pytest.mark.parametrize(("local_stream", "global_stream"), [(True, True), (True, False), (False, True)])
@torch.no_grad()
def test_equations_2_to_6(tiny_pipe, part_grid, local_stream, global_stream):
    transformer, scale, index = tiny_pipe.transformer.double(), 0.7, 1
    adapter = build_random_adapter(
        transformer, part_grid=part_grid, local_stream=local_stream, global_stream=global_stream
    )
    attn, projection = transformer.transformer_blocks[index].attn, adapter.projections[index]
    torch.manual_seed(0)
    calls = []
    attn.register_forward_hook(lambda _, args, kwargs, output: calls.append((kwargs, output)), with_kwargs=True)
    prompt = TextEmbeddings(torch.randn(2, 5, 48).double(), torch.randn(2, 32).double())
    # The first layout is padded to the second's length, and is checked against itself unpadded.
    control = adapter(make_batch(OBJECTS[:3], OBJECTS), GRID, scale)
    predict_velocity(transformer, torch.randn(2, 16, 8, 12).double(), torch.ones(2), PassConditioning(prompt, control))
    (arguments, (actual_image, actual_text)) = calls[0]
    image, text = arguments["hidden_states"], arguments["encoder_hidden_states"]
    stock_image, stock_text = JointAttnProcessor2_0()(attn, image, text)

    objects = adapter.encoder(make_batch(OBJECTS[:3]))
    query = attn.norm_q(attn.to_q(image[0]).view(24, 2, 16)).flatten(1)
    added = torch.zeros_like(query)
    if local_stream:
        tokens = objects if part_grid == 1 else adapter.parts(objects)
        mask = compute_reference_mask([item["box"] for item in OBJECTS[:3]], part_grid)
        added += adapter.gates.weight[index] * compute_reference_stream(query, tokens[0], projection, mask)
    if global_stream:
        scene = adapter.scene(objects, torch.zeros(1, 1, 1, 3))
        added += compute_reference_stream(query, scene[0], projection, torch.zeros(24, 3))
    assert added.abs().max() > 0.1
    expected = stock_image[0] + scale * added @ attn.to_out[0].weight.T
    torch.testing.assert_close(actual_image[0], expected, atol=2e-6, rtol=0)  # masks are made in float32
    torch.testing.assert_close(actual_text, stock_text, atol=1e-12, rtol=0)


@pytest.mark.parametrize(
    ("grid", "box", "rows", "columns"),
    [
        ((32, 48), [0.75, 0, 1, 0.25], range(8), range(36, 48)),
        ((48, 32), [0.75, 0, 1, 0.25], range(12), range(24, 32)),
        ((32, 32), [100 / 512, 100 / 512, 104 / 512, 104 / 512], [6], [6]),
        ((32, 32), [0.9999999, 0, 1, 1e-9], [0], [31]),
        ((10, 10), [0.3, 0.6, 0.7, 0.9], range(6, 9), range(3, 7)),
    ],
)
def test_box_covers_exactly_the_overlapping_tokens(grid, box, rows, columns):
    covered = compute_box_coverage(torch.tensor([[box]]), grid).view(grid).nonzero().tolist()
    assert covered == [list(cell) for cell in product(rows, columns)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("part_grid", [1, 4])
def test_fully_masked_rows_give_zeros_and_finite_gradients(make_pipe, dtype, part_grid):
    adapter = make_pipe(dtype, adapter={"part_grid": part_grid}).pose_adapter.requires_grad_()
    batch = make_batch([], OBJECTS[:1], OBJECTS)
    query = torch.randn(3, 2, 24, 16, dtype=dtype)
    control = adapter(batch, GRID)
    local_output, global_output = (stream.compute_attention(query) for stream in control.blocks[0][:2])
    inside = (compute_box_coverage(batch.boxes, GRID) & batch.present[:, None]).any(-1)
    assert torch.equal(local_output.abs().sum((1, 3)) > 0, inside)
    assert not global_output[0].any() and global_output[1:].abs().sum(-1).all()
    streams = [stream for block in control.blocks for stream in block[:2]]
    sum(stream.compute_attention(query).float().mean() for stream in streams).backward()
    assert all(parameter.grad.isfinite().all() for parameter in adapter.parameters())


def test_unset_box_and_angles_have_distinct_embeddings(tiny_pipe):
    cases = [{}, {"azimuth": 0}, {"box": [0, 0, 1, 1]}]
    tokens = tiny_pipe.pose_adapter.encoder(make_batch([{"caption": "a"} | case for case in cases]))[0]
    assert torch.pdist(tokens).min() > 0.5


def test_box_features_stay_float32_under_autocast():
    boxes = torch.tensor([0.3, 0.301])  # one value in bfloat16
    with torch.autocast("cpu", torch.bfloat16):
        features = compute_box_features(boxes[:, None], 32)
    assert features[:, 15].tolist() == pytest.approx([math.sin(64 * math.pi * x) for x in (0.3, 0.301)], abs=1e-4)


def test_checkpointing_gives_the_same_gradients(tiny_pipe):
    transformer, adapter = tiny_pipe.transformer, tiny_pipe.pose_adapter.requires_grad_()
    x_t, text = torch.randn(2, 16, 8, 12), TextEmbeddings(torch.randn(2, 5, 48), torch.randn(2, 32))

    def compute_gradients():
        control = adapter(make_batch(OBJECTS[:2], OBJECTS), GRID)
        loss = (
            predict_velocity(transformer, x_t, torch.tensor([0.9, 0.3]), PassConditioning(text, control))
            .square()
            .mean()
        )
        return torch.autograd.grad(loss, [*adapter.projections.parameters(), *adapter.gates.parameters()])

    expected_gradients = compute_gradients()
    transformer.enable_gradient_checkpointing()
    assert all(a.any() and torch.equal(a, b) for a, b in zip(expected_gradients, compute_gradients(), strict=True))


def test_angles_are_read_as_degrees(tiny_pipe):
    encoder, recorded_inputs = tiny_pipe.pose_adapter.encoder, []
    encoder.angle.register_forward_pre_hook(lambda _, inputs: recorded_inputs.append(inputs[0]))
    encoder(make_batch([{"caption": "a", "azimuth": 90, "polar": 30, "rotation": 180}]))
    assert recorded_inputs[0][0, 0].tolist() == pytest.approx([1, 0.5, 0, 0, math.sqrt(3) / 2, -1], abs=1e-6)


@torch.no_grad()
def test_scene_transformer_matches_torch_encoder_layer():
    scene = init_random_weights(SceneTransformer(128, 1), torch.float64)
    layer, stock = scene.layers[0], torch.nn.TransformerEncoderLayer(128, 2, 512, 0, "gelu", norm_first=True).double()
    stock.self_attn.in_proj_weight.copy_(layer.to_qkv[1].weight)
    stock.self_attn.out_proj, stock.norm1 = layer.to_out, layer.to_qkv[0]
    stock.norm2, stock.linear1, _, stock.linear2 = layer.feed_forward
    tokens = torch.randn(1, 4, 128).double()
    padded = scene(tokens, torch.tensor([0, 0, 0, -math.inf])[None, None, None])
    torch.testing.assert_close(padded[0, :3], scene.norm(stock(tokens[0, :3])))


def test_moving_one_object_changes_the_others_scene_token_and_not_its_local_one(tiny_pipe):
    moved = OBJECTS[1] | {"box": [0.5, 0.1, 0.9, 0.3]}
    block = tiny_pipe.pose_adapter(make_batch(OBJECTS[:2], [OBJECTS[0], moved]), GRID).blocks[0]
    torch.testing.assert_close(*block.local_stream.values[:, :, 0])
    assert torch.dist(*block.global_stream.values[:, :, 0]) > 0.01
