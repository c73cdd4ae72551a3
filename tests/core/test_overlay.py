"""Captions in other scripts, and a 3D layout's cuboids and plan view."""

import numpy as np
import pytest
from PIL import Image, ImageColor

from poseadapter.drawing import draw_layout
from poseadapter.layout import Layout, fonts
from poseadapter.layout.overlay import BOX_COLOURS


def draw_caption(caption):
    return draw_layout(Layout(objects=[{"caption": caption, "box": (0.2, 0.2, 0.8, 0.8)}])).tobytes()


@pytest.mark.parametrize(("caption", "other_caption"), [("ő", "ű"), ("волк", "лиса"), ("赤い車", "青い犬")])
def test_a_system_font_draws_distinct_glyphs(caption, other_caption):
    if fonts.find_font(caption, 20) is None:
        pytest.skip("no installed font has this script")
    assert len({draw_caption(caption), draw_caption(other_caption), draw_caption("1")}) == 3


def test_without_a_font_the_number_is_drawn_and_the_caption_is_logged(monkeypatch, caplog):
    monkeypatch.setattr(fonts, "SYSTEM_FONT_FILES", ("missing-font.ttf",))
    assert draw_caption("白い猫") == draw_caption("1")
    assert [message.rpartition(". ")[2] for message in caplog.messages] == ["1: 白い猫"]


def test_show_adds_a_plan_view_to_a_3d_layout(cli, tmp_path):
    positions = [-2, 6, 0], [2, 12, 0]
    objects = [{"caption": "a cube", "position": position, "size": [2, 2, 2]} for position in positions]
    Layout(camera={"position": [0, 0, 1], "look_at": [0, 1, 1], "fov": 90}, objects=objects).save(tmp_path / "a.json")
    image = Image.open(cli("layout", "show", tmp_path / "a.json", "--out", tmp_path).stdout.strip())
    plan = np.asarray(image)[:, -512:]
    scale = 512 / (1.25 * 13)  # pixels per metre: the scene spans y = 0 to 13
    for (x, y, _), colour in zip(positions, BOX_COLOURS, strict=False):
        assert tuple(plan[round(256 - (y - 7) * scale), round(256 + (x - 0.5) * scale)]) == ImageColor.getrgb(colour)
