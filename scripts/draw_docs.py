"""Draw the manual's images with the bundled demo: python scripts/draw_docs.py"""

from pathlib import Path

from PIL import Image, ImageDraw

from poseadapter import Layout, PoseAdapterPipeline
from poseadapter.data.synthetic import render
from poseadapter.drawing import draw_layout
from poseadapter.layout.geometry import DIRECTIONS
from poseadapter.layout.meshes import PROXY_NAMES
from poseadapter.rendering.guide import GUIDE_BACKGROUND, render_guide
from poseadapter.rendering.proxies import REAL_COUNTERPARTS
from poseadapter.rendering.proxy_selection import compute_proxy_aspect
from poseadapter.sampling import Settings, draw
from poseadapter.turntable import draw_frames, gif, sweep

ROOT = Path(__file__).resolve().parents[1]


def save_grid(name: str, images: list[Image.Image], columns: int, gap: int = 8) -> None:
    width, height = images[0].width + gap, images[0].height + gap
    sheet = Image.new("RGB", (columns * width - gap, -(-len(images) // columns) * height - gap), "white")
    for index, image in enumerate(images):
        sheet.paste(image, (index % columns * width, index // columns * height))
    sheet.save(ROOT / "docs/images" / name, optimize=True)


def render_direction_tile(name: str, azimuth: float) -> Image.Image:
    margin = 0.25 if azimuth % 180 == 0 else 0.1
    truck = {"caption": "a yellow truck", "box": [margin, 0.22, 1 - margin, 0.86], "azimuth": azimuth, "polar": 15}
    image = render(Layout.parse({"objects": [truck], "background": "on snow"}), 240)
    return draw_layout(Layout.parse({"objects": [truck | {"caption": f"{name}, {azimuth:g}"}]}), image, 240)


def render_proxy_tile(name: str, side: int = 112) -> Image.Image:
    tile = Image.new("RGB", (2 * side, side + 18), GUIDE_BACKGROUND)
    for column, azimuth in enumerate((45, 200)):
        aspect = compute_proxy_aspect(REAL_COUNTERPARTS.get(name, name), (azimuth, 15, 0))
        x, y = 0.45 * min(1, aspect), 0.45 * min(1, 1 / aspect)
        item = {
            "caption": name,
            "mesh": name,
            "box": [0.5 - x, 0.5 - y, 0.5 + x, 0.5 + y],
            "azimuth": azimuth,
            "polar": 15,
        }
        tile.paste(render_guide(Layout.parse({"objects": [item]}), side).image, (column * side, 18))
    ImageDraw.Draw(tile).text((6, 3), name, "white", font_size=14)
    return tile


if __name__ == "__main__":
    save_grid("proxies.png", [render_proxy_tile(name) for name in PROXY_NAMES], columns=4, gap=2)
    save_grid("directions.png", [render_direction_tile(*item) for item in DIRECTIONS.items()], columns=4)
    layout = Layout.load(ROOT / "examples/four-toys.json")
    pipe = PoseAdapterPipeline.demo()
    enlarged = draw(pipe, layout, Settings()).resize((384, 384), Image.Resampling.LANCZOS)
    save_grid("scene.png", [draw_layout(layout, min_side=384), enlarged], columns=2)
    turntable_layouts = sweep(Layout.load(ROOT / "examples/truck-and-chair.json"), 0, frames=24, toys=True)
    (ROOT / "docs/images/turntable.gif").write_bytes(
        gif(list(draw_frames(pipe, turntable_layouts, Settings())), fps=10)
    )
