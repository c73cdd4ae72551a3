import numpy as np
import pytest

from poseadapter.data.dataset import read_dataset
from poseadapter.data.synthetic import BACKGROUNDS, HELD_OUT, parse_caption, random_layout, render
from poseadapter.io.images import open_image
from poseadapter.rendering.renderer import ProxyView


def collect_colour_kind_pairs(layouts):
    return {parse_caption(item.caption) for layout in layouts for item in layout.objects}


def test_the_default_mix_covers_every_word_count_and_direction():
    layouts = [random_layout(0, index) for index in range(300)]
    assert len(collect_colour_kind_pairs(layouts)) == 36
    assert {layout.background for layout in layouts} == set(BACKGROUNDS)
    assert {len(layout.objects) for layout in layouts} == {1, 2, 3, 4}
    assert all(
        len({colour for colour, _ in collect_colour_kind_pairs([layout])}) == len(layout.objects) for layout in layouts
    )
    azimuth, polar, rotation = np.array([item.angles for layout in layouts for item in layout.objects]).T
    assert np.histogram(azimuth, 8, (0, 360))[0].min() > len(azimuth) / 12
    assert np.ptp(polar) > 40
    assert np.ptp(rotation) > 35


def test_toys_overlap_but_stay_seventy_percent_visible():
    visible_fractions = []
    for index in range(150):
        occluder_mask = np.zeros((384, 384), bool)
        for item in sorted(random_layout(0, index, 3).objects, key=lambda item: -item.box[3]):
            mask = ProxyView(item.category, item.angles).render_silhouette(item.box, 384)
            visible_fractions.append((mask & ~occluder_mask).sum() / mask.sum())
            occluder_mask |= mask
    assert 0.7 <= min(visible_fractions) < 0.8


def test_held_out_exclude_and_only_modes():
    assert collect_colour_kind_pairs(random_layout(0, index, held_out="only") for index in range(30)) == set(HELD_OUT)
    others = collect_colour_kind_pairs(random_layout(0, index, held_out="exclude") for index in range(200))
    assert len(others) == 32
    assert others.isdisjoint(HELD_OUT)


@pytest.mark.parametrize("aspect", [0.5, 1.8])
def test_toy_aspect_is_independent_of_canvas_aspect(aspect):
    objects = [item for index in range(100) for item in random_layout(0, index, aspect=aspect).objects]
    stretches = [
        aspect
        * (item.box[2] - item.box[0])
        / (item.box[3] - item.box[1])
        / ProxyView(item.category, item.angles).aspect
        for item in objects
    ]
    assert np.median(stretches) == pytest.approx(1, abs=0.06)


def test_cli_renders_rows_and_resumes(cli, tmp_path):
    command = ["dataset", "synthetic", "--out", tmp_path, "--count", 4, "--size", 64, "--size", "96x64"]
    assert cli(*command, "--seed", 3).stdout == f"{tmp_path}\n"
    dataset = read_dataset(tmp_path)
    dataset.get_image_path(dataset.rows[1]).unlink()
    assert cli(*command, "--seed", 3).exit_code == 0
    for row, size in zip(dataset.rows, [(64, 64), (96, 64)] * 2, strict=True):
        assert open_image(dataset.get_image_path(row)).tobytes() == render(row, size).tobytes()
        assert row.meta == {"source": "synthetic"}
    assert "seed was 3" in cli(*command, "--seed", 4).stderr
    assert read_dataset(tmp_path).rows == dataset.rows
    assert random_layout(4, 0).objects != dataset.rows[0].objects


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--max-objects", 5], "1 to 4"),
        (["--min-objects", 3, "--max-objects", 2], "3 to 2"),
        (["--size", "big"], "160x112"),
        (["--size", "512x64"], "3 times"),
    ],
)
def test_invalid_options_create_no_output_directory(cli, tmp_path, options, message):
    result = cli("dataset", "synthetic", "--out", tmp_path / "out", *options)
    assert result.exit_code == 1
    assert message in result.stderr
    assert not (tmp_path / "out").exists()
