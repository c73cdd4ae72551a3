"""The pose field, against closed forms and the stock backbones."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from poseadapter import Layout, PoseAdapterError, PoseAdapterModel
from poseadapter.backbones.families import load_backbone, load_model_factory
from poseadapter.backbones.random_weights import init_random_weights
from poseadapter.model import LayoutBatch
from poseadapter.model.field import compute_ray_coordinates, find_nearest_objects

GRID = (4, 6)
FIELD = {"field_width": 16}
SHAPE = {"blocks": 3, "heads": 2, "head_size": 8, "caption_width": 8, "width": 16, "scene_layers": 1}
LOW = {"caption": "a", "box": [0, 0.25, 0.5, 1], "azimuth": 30}
HIGH = {"caption": "b", "box": [1 / 3, 0, 1, 0.75], "azimuth": 200, "polar": 20}


def make_batch(*object_lists, width=8):
    embeddings = dict(zip("ab", torch.randn(2, width, generator=torch.Generator().manual_seed(0)), strict=True))
    return LayoutBatch.from_layouts([Layout.parse({"objects": objects}) for objects in object_lists], embeddings, width)


@pytest.fixture
def adapter():
    return init_random_weights(PoseAdapterModel(**SHAPE, **FIELD), torch.float32)


def compute_residual(adapter, *object_lists):
    return adapter(make_batch(*object_lists), GRID).blocks[0].residual.unflatten(1, GRID)


@pytest.mark.parametrize(
    ("angles", "nearest_point"),  # of the top right token, u = v = 0.5 and z = 0.7, as front, left and up
    [
        ({"azimuth": 0}, [0.7, 0.5, 0.5]),  # it faces the viewer, so its left is on the image's right
        ({"azimuth": 90}, [-0.5, 0.7, 0.5]),  # it faces image-left, and shows its left side
        ({"azimuth": 180}, [-0.7, -0.5, 0.5]),
        ({"azimuth": 0, "polar": 90}, [-0.5, 0.5, 0.7]),  # from above, its front points down the image
        ({"azimuth": 0, "rotation": 90}, [0.7, 0.5, -0.5]),  # its top points to image-left
    ],
)
def test_ray_intersects_the_side_that_faces_the_viewer(angles, nearest_point):
    batch = make_batch([{"caption": "a", "box": [0, 0, 1, 1]} | angles])
    coordinates = compute_ray_coordinates(batch.boxes[:, None], batch.rotations[:, None], (2, 2))
    assert coordinates[0, 1, 0, :5].tolist() == pytest.approx([0.5, 0.5, *nearest_point], abs=1e-6)


def test_opaque_nearer_object_occludes_the_farther_object(adapter):
    adapter.field.opacity.bias.data.fill_(100)
    overlap = slice(1, 3), 2
    low, high = compute_residual(adapter, [LOW], [HIGH])
    by_box, by_depth = compute_residual(adapter, [LOW, HIGH], [LOW | {"depth": 2}, HIGH | {"depth": 1}])
    assert adapter.follows_depth and (low[overlap] - high[overlap]).abs().max() > 0.1
    torch.testing.assert_close(by_box[overlap], low[overlap])
    torch.testing.assert_close(by_depth[overlap], high[overlap])


def test_token_uses_the_three_nearest_boxes():
    indices, covered = find_nearest_objects(make_batch([LOW | {"depth": depth} for depth in (5, 1, 4, 2, 3)]), GRID)
    assert indices[0, 6].tolist() == [1, 3, 4] and covered[0, 6].all() and not covered[0, 0].any()


def test_the_field_is_zero_outside_the_boxes_and_ignores_order_and_padding(adapter):
    both, swapped, single, without_box, empty = compute_residual(
        adapter, [LOW, HIGH], [HIGH, LOW], [LOW], [{"caption": "a"}], []
    )
    torch.testing.assert_close(both, swapped)
    torch.testing.assert_close(single, compute_residual(adapter, [LOW])[0])
    inside = torch.zeros(GRID, dtype=torch.bool)
    inside[1:, :3] = True
    assert torch.equal(single.any(-1), inside) and not without_box.any() and not empty.any()


def test_unset_angles_are_not_zero_angles(adapter):
    batch = make_batch([LOW | {"azimuth": None}], [LOW | {"azimuth": 0}])
    unset, zero = adapter.field(batch, GRID)
    assert (unset - zero).abs().max() > 0.1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_tiny_box_stays_finite_in_half_precision(adapter, dtype):
    output = compute_residual(adapter.to(dtype), [{"caption": "a", "box": [0.9, 0.02, 0.90001, 0.03], "azimuth": 10}])
    assert output.dtype == dtype and output.isfinite().all() and output.any()


def test_no_shape_depends_on_the_layouts_values(adapter):
    batch = make_batch([LOW, HIGH], [LOW])
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:  # it rejects `item`, `nonzero` and boolean indexing
        fake = LayoutBatch(**{name: mode.from_tensor(tensor) for name, tensor in vars(batch).items()})
        assert adapter.field(fake, GRID).shape == (2, 24, 16)


@pytest.mark.parametrize("family", ["sd3", "flux2", "z-image"])
def test_field_is_inactive_at_initialization_and_active_with_nonzero_weights(make_pipe, family, tmp_path):
    pipe = make_pipe(family=family, adapter=FIELD)
    layout, nonzero_adapter = Layout.parse({"objects": [LOW, HIGH]}), pipe.pose_adapter

    def generate(adapter, **options):
        pipe.load_pose_adapter(adapter)
        generator = torch.Generator().manual_seed(0)
        return pipe(layout=layout, num_inference_steps=1, output_type="latent", generator=generator, **options).images

    for projection in nonzero_adapter.projections:  # so that only the field acts
        projection.to_v.weight.data.zero_()
    stock, conditioned = generate(nonzero_adapter, adapter_scale=0.0), generate(nonzero_adapter)
    untrained = PoseAdapterModel.from_config(nonzero_adapter.config, gate_init=1.0)
    torch.testing.assert_close(generate(untrained), stock, atol=0, rtol=0)
    assert (conditioned - stock).abs().max() > 1e-2
    nonzero_adapter.save_pretrained(tmp_path)
    torch.testing.assert_close(generate(tmp_path), conditioned)
    assert pipe.pose_adapter.config.format_version == 2


def test_only_control_blocks_are_conditioned():
    blocks = PoseAdapterModel(**SHAPE, **FIELD, control_blocks=[2, 0])(make_batch([LOW]), GRID).blocks
    assert [block.has_streams for block in blocks] == [block.residual is not None for block in blocks] == [1, 0, 1]


@pytest.mark.parametrize("setting", [{"control_blocks": [3]}, {"control_blocks": []}, {"field_width": 0}])
def test_invalid_setting_error_names_the_setting(setting):
    with pytest.raises(PoseAdapterError, match=next(iter(setting))):
        PoseAdapterModel(**SHAPE, **setting)


@pytest.mark.parametrize("family", ["sd3", "flux2", "z-image"])
def test_at_full_size_64_objects_cost_a_sixteenth_of_one_pass_and_a_gigabyte(family):
    backbone = load_backbone(family)
    with torch.device("meta"):
        transformer = load_model_factory(backbone.name).create_components(
            load_model_factory(backbone.name).sizes["full"]
        )["transformer"]
        adapter = PoseAdapterModel.from_transformer(transformer, field_width=512).bfloat16()
    shape = backbone.denoiser.get_shape(transformer)
    batch = make_batch([LOW] * 64, width=shape.caption_width).to("meta")
    with FlopCounterMode(display=False) as counter:
        control = adapter(batch, (64, 64))
    one_pass = 2 * 4096 * shape.blocks * 12 * (shape.heads * shape.head_size) ** 2  # the blocks' linear layers alone
    assert counter.get_total_flops() < one_pass / 16
    assert sum(block.residual.nbytes for block in control.blocks) < 1e9
