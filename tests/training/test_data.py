import json
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

from poseadapter.data.dataset import read_dataset, write_rows
from poseadapter.errors import PoseAdapterError
from poseadapter.training.examples import iter_views, make_view, sample_example
from poseadapter.training.sampler import BatchSampler, slice_for_rank
from poseadapter.training.transforms import has_side_words, swap_side_words

NO_DROPOUT = [f"dropout.{name}=0" for name in ("everything", "prompt", "captions", "layout", "box", "angles")]
MARKER_OBJECT = {"caption": "a marker", "box": [0.7, 0.1, 0.95, 0.4], "azimuth": 60, "polar": 10, "rotation": 20}


def write_test_dataset(root, rows):
    """Write a dataset to `root` from `rows`, a list of (image, row) pairs."""
    root.mkdir(exist_ok=True)
    lines = []
    for index, (image, row) in enumerate(rows):
        row = {"file_name": f"{index}.png", "prompt": f"scene {index}"} | row
        if image:
            image.save(root / row["file_name"])
        lines.append(json.dumps(row) + "\n")
    (root / "metadata.jsonl").write_text("".join(lines))
    return root


def make_solid_image(index, size=(16, 16)):
    return Image.new("RGB", size, (index % 256, index // 256, 0))


def make_marker_image(width, height):
    image = Image.new("RGB", (width, height))
    image.paste("white", [round(x * side) for x, side in zip(MARKER_OBJECT["box"], (width, height) * 2, strict=True)])
    return image


def find_marker_box(pixels):
    _, height, width = pixels.shape
    box = Image.fromarray((pixels[0] > 110).numpy()).getbbox()
    return [x / side for x, side in zip(box, (width, height) * 2, strict=True)]


@pytest.mark.parametrize("size", [(400, 200), (200, 300), (240, 240)])
@pytest.mark.parametrize("aspects", ["[1]", "[0.6,1.5]"])
def test_box_and_angles_match_marker_after_crop_resize_and_flip(tmp_path, read_rows, size, aspects):
    root = write_test_dataset(tmp_path, [(make_marker_image(*size), {"objects": [MARKER_OBJECT]})])
    config, data = read_rows(
        root, f"data.aspects={aspects}", "data.random_crop=0.4", "cache.latents=false", *NO_DROPOUT
    )
    rng = np.random.default_rng(0)
    examples = [sample_example(data.rows[0], config.data, config.dropout, rng) for _ in range(12)]
    assert {example.flip for example in examples} == {False, True}
    assert len({example.window for example in examples}) > 6
    for example in [*examples, *iter_views(data.rows)]:
        (item,), pixels = example.to_layout().objects, example.load_pixels()
        assert item.box == pytest.approx(find_marker_box(pixels), abs=1 / 48)
        assert item.angles == ((300, 10, -20) if example.flip else (60, 10, 20))
        box_width, box_height = (
            (item.box[2] - item.box[0]) * pixels.shape[2],
            (item.box[3] - item.box[1]) * pixels.shape[1],
        )
        assert box_width / box_height == pytest.approx(0.25 * size[0] / (0.3 * size[1]))  # not cropped or distorted


def test_cropped_out_object_is_removed_and_counted(tmp_path, read_rows, caplog):
    boxes = {"a dog": [0, 0, 0.1, 1], "a cat": [0.7, 0, 0.8, 1], "a hen": [0.9, 0, 1, 1]}
    row = {"prompt": None, "objects": [{"caption": caption, "box": box} for caption, box in boxes.items()]}
    _, data = read_rows(write_test_dataset(tmp_path, [(make_solid_image(0, (90, 30)), row)]))
    assert [item.caption for item in data.rows[0].items] == ["a cat", "a hen"]
    assert data.rows[0].prompt == "a cat, a hen"
    assert "removes 1 objects" in caplog.text


def test_flip_skips_or_swaps_side_words(tmp_path, read_rows):
    row = {"prompt": "Left of a bright tree", "objects": [{"caption": "a car facing front-right"}]}
    root = write_test_dataset(tmp_path, [(make_solid_image(0), row)])
    assert [example.flip for example in iter_views(read_rows(root)[1].rows)] == [False]
    _, flipped = iter_views(read_rows(root, "data.sided_captions=swap")[1].rows)
    assert (flipped.prompt, flipped.items[0].caption) == ("Right of a bright tree", "a car facing front-left")
    assert swap_side_words("LEFT, leftmost, rightwards") == "RIGHT, rightmost, leftwards"
    assert not has_side_words("an upright, bright leftover")


@pytest.mark.parametrize("kind", ["turned", "grey", "cmyk", "16-bit", "transparent"])
def test_exif_orientation_and_color_modes_are_normalized(tmp_path, read_rows, kind):
    image, name = make_marker_image(200, 100), "0.jpg" if kind in ("turned", "cmyk") else "0.png"
    if kind == "turned":
        exif = Image.Exif()
        exif[0x0112] = 6
        image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / name, exif=exif)
    elif kind == "16-bit":
        Image.fromarray(np.asarray(image)[..., 0].astype(np.uint16) * 200 + 3000).save(tmp_path / name)
    elif kind == "transparent":  # the marker is transparent in a black image
        Image.merge("LA", [Image.new("L", image.size), image.convert("L").point(lambda x: 255 - x)]).save(
            tmp_path / name
        )
    else:
        image.convert("L" if kind == "grey" else "CMYK").save(tmp_path / name)
    _, data = read_rows(write_test_dataset(tmp_path, [(None, {"file_name": name, "objects": [MARKER_OBJECT]})]))
    example = make_view(data.rows[0])
    assert example.items[0].box == pytest.approx(find_marker_box(example.load_pixels()), abs=1 / 48)


def test_one_error_lists_all_invalid_rows(tmp_path, read_rows):
    rows = [
        (make_solid_image(0), {}),
        (None, {}),
        (make_solid_image(2), {"objects": [{"caption": "a", "box": [1, 0, 0, 1]}]}),
        (None, {}),
    ]
    write_test_dataset(tmp_path, [*rows, (Image.effect_noise((64, 64), 50), {"file_name": "cut.jpg"})])
    (tmp_path / "3.png").write_text("<html>Not found</html>")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:-500])
    with pytest.raises(PoseAdapterError, match="4 bad rows") as error:
        read_rows(tmp_path)
    assert all(name in str(error.value) for name in ("1.png", "line 3", "3.png", "cut.jpg"))


def test_dropout_rates_match_config(scenes, read_rows):
    rates = {"everything": 0.1, "prompt": 0.2, "captions": 0.3, "layout": 0.15, "box": 0.25, "angles": 0.4}
    config, data = read_rows(scenes, *(f"dropout.{name}={rate}" for name, rate in rates.items()))
    rng = np.random.default_rng(0)
    examples = [sample_example(row, config.data, config.dropout, rng) for row in data.rows * 600]
    items = [item for example in examples for item in example.items]
    flags_by_rate = {
        1 - 0.9 * 0.8: [not example.prompt for example in examples],
        1 - 0.9 * 0.85: [not example.items for example in examples],
        0.1 + 0.9 * 0.2 * 0.15: [not example.prompt and not example.items for example in examples],
        0.3: [not item.caption for item in items],
        0.25: [item.box is None for item in items],
        0.4: [item.angles is None for item in items],
        0.25 * 0.4: [item.box is None and item.angles is None for item in items],
    }
    assert [np.mean(flags) for flags in flags_by_rate.values()] == pytest.approx(list(flags_by_rate), abs=0.02)


def test_uneven_batch_is_partitioned_across_ranks():
    slices = [slice_for_rank(range(24), rank, 7) for rank in range(7)]
    assert list(map(len, slices)) == [4, 4, 4, 3, 3, 3, 3]
    assert [sample for rank_slice in slices for sample in rank_slice] == list(range(24))


def sample_batches(config, data, batch_size, epochs):
    sampler = BatchSampler(data.rows, config.data, batch_size, seed=0)
    return [sampler.get_batch(step) for step in range(epochs * sampler.steps_per_epoch)]


def test_each_epoch_reshuffles_all_rows(scenes, read_rows):
    config, data = read_rows(scenes)
    rows = [row for batch in sample_batches(config, data, 4, epochs=2) for row in batch]
    assert len(rows) == 24 and set(rows[:12]) == set(rows[12:]) == set(data.rows) and rows[:12] != rows[12:]


def test_batches_have_one_size_and_small_bucket_is_not_oversampled(tmp_path, read_rows):
    root = write_test_dataset(tmp_path, [(make_solid_image(n, (32, 16) if n < 2 else (16, 16)), {}) for n in range(20)])
    batches = sample_batches(*read_rows(root, "data.aspects=[1,2]"), 4, epochs=300)
    assert all(len(batch) == 4 and len({row.size for row in batch}) == 1 for batch in batches)
    assert np.mean([batch[0].size == (96, 48) for batch in batches]) == pytest.approx(0.1, abs=0.02)


def test_sources_are_sampled_by_weight(tmp_path, scenes, read_rows):
    other = write_test_dataset(tmp_path, [(make_solid_image(n), {}) for n in range(2)])
    config, data = read_rows(scenes, f"+data.sources.extra.root={other}", "+data.sources.extra.weight=3")
    counts = Counter(row.source for batch in sample_batches(config, data, 4, epochs=100) for row in batch)
    assert counts["data.sources.extra"] / counts.total() == pytest.approx(0.75, abs=0.03)


def test_rebalancing_equalizes_direction_frequencies(tmp_path, read_rows):
    rows = [
        (make_solid_image(n), {"objects": [{"caption": "a car", "azimuth": 180 if n < 2 else 0}]}) for n in range(20)
    ]
    for power, expected_fraction in (0, 0.1), (1, 0.5):
        batches = sample_batches(
            *read_rows(write_test_dataset(tmp_path, rows), f"data.rebalance={power}"), 4, epochs=50
        )
        is_back = [row.items[0].angles[0] == 180 for batch in batches for row in batch]
        assert np.mean(is_back) == pytest.approx(expected_fraction, abs=0.02)


def test_holdout_does_not_split_groups(tmp_path, read_rows):
    root = write_test_dataset(
        tmp_path, [(make_solid_image(n), {"meta": {"group": f"video {n // 3}"}}) for n in range(30)]
    )
    _, data = read_rows(root, "validation.holdout=0.2")
    assert (len(data.rows), len(data.held_out)) == (24, 6)
    assert not {row.group for row in data.rows} & {row.group for row in data.held_out}


def test_validation_excludes_training_overlap(tmp_path, read_rows):
    video = {"meta": {"group": "video"}}
    training = write_test_dataset(tmp_path / "a", [(make_solid_image(0), {}), (make_solid_image(1), video)])
    validation = write_test_dataset(
        tmp_path / "b",
        [(make_solid_image(2), video), (make_solid_image(0), {"meta": {"group": "copy"}}), (make_solid_image(3), {})],
    )
    _, data = read_rows(training, f"validation.root={validation}")
    assert (len(data.rows), [row.prompt for row in data.held_out]) == (2, ["scene 2"])
    with pytest.raises(PoseAdapterError, match="nothing is held out"):
        read_rows(training, f"validation.root={training}")


def test_canvas_must_match_image_aspect_ratio(tmp_path, read_rows):
    objects = [{"caption": "a", "box": [20, 20, 220, 220]}]
    rows = [
        (make_solid_image(0, (300, 400)), {"canvas": size, "objects": objects}) for size in ([600, 800], [400, 300])
    ]
    with pytest.raises(PoseAdapterError, match=r"1 bad rows.*\n.*1\.png is 300 x 400"):
        read_rows(write_test_dataset(tmp_path, rows))


def test_all_object_keys_propagate_to_batch(read_rows, tmp_path):
    from poseadapter.data.synthetic import random_layout, write_dataset
    from poseadapter.model import LayoutBatch

    config, data = read_rows(write_dataset(tmp_path / "pairs", 2, seed=3, sizes=[(64, 64)], depth="pairs"))
    for index, row in enumerate(data.rows):
        expected = random_layout(3, index, depth="pairs")
        actual = sample_example(row, config.data, config.dropout, np.random.default_rng(1)).to_layout()
        assert [(x.depth, x.category, x.meta) for x in actual.objects] == [
            (x.depth, x.category, x.meta) for x in expected.objects
        ]
        batch = LayoutBatch.from_layouts([actual], {x.caption: torch.zeros(1) for x in actual.objects}, 1)
        assert batch.nearness[0].argmax() == np.argmin([x.depth for x in expected.objects])


def test_3d_rows_train_as_their_projection(read_rows, scenes_copy):
    camera = {"position": [0, 0, 1.6], "look_at": [0, 8, 0.8]}
    car = {"caption": "a car", "position": [-1, 12, 0], "size": [4, 2, 1.4], "heading": -45, "pitch": 5}
    rows = [row.replace(camera=camera, objects=[car]) for row in read_dataset(scenes_copy).rows]
    write_rows(scenes_copy, rows)
    actual = read_rows(scenes_copy)[1]
    write_rows(scenes_copy, [row.to_projection() for row in rows])
    assert actual.get_fingerprints() == read_rows(scenes_copy)[1].get_fingerprints()
    (item,) = actual.rows[0].items
    assert item.position is None and item.box == pytest.approx(rows[0].objects[0].box)
