"""Write rendered scenes as a dataset."""

from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

from tqdm import trange

from poseadapter.data.dataset import METADATA_NAME, write_rows
from poseadapter.data.synthetic.scenes import MAX_OBJECTS, DepthMode, HeldOutMode, random_layout
from poseadapter.io.output_directory import lock_output_directory, write_output
from poseadapter.layout import Layout
from poseadapter.rendering.palette import KINDS
from poseadapter.rendering.renderer import render


def write_dataset(
    out: str | Path,
    count: int,
    seed: int = 0,
    *,
    sizes: Sequence[tuple[int, int]] = ((128, 128),),
    min_objects: int = 1,
    max_objects: int = MAX_OBJECTS,
    style: str = "day",
    held_out: HeldOutMode = "include",
    kinds: Sequence[str] = KINDS,
    depth: DepthMode = "none",
) -> Path:
    """Render the first `count` scenes of `seed` into `out`, cycling through `sizes`. Identical arguments resume."""
    out = Path(out)

    def sample_scene(index: int) -> tuple[Layout, tuple[int, int]]:
        width, height = size = sizes[index % len(sizes)]
        layout = random_layout(
            seed, index, min_objects, max_objects, held_out, width / height, kinds=kinds, depth=depth
        )
        return layout, size

    # Validate the arguments before they are recorded in the output directory.
    if depth != "pairs":
        random_layout(seed, 0, max_objects, max_objects, held_out, kinds=kinds)
    for index in range(len(sizes)):
        render(*sample_scene(index), style)
    inputs = {
        "count": count,
        "seed": seed,
        "sizes": sizes,
        "objects": [min_objects, max_objects],
        "style": style,
        "held_out": held_out,
    }
    if set(kinds) != set(KINDS):
        inputs["kinds"] = sorted(set(kinds))
    if depth != "none":
        inputs["depth"] = depth
    with lock_output_directory(out, "synthetic dataset", inputs):
        (out / "images").mkdir(exist_ok=True)
        rows = []
        for index in trange(count, desc="Rendering", unit="scene", disable=None):
            file_name = f"images/{index:06d}.png"
            layout, size = sample_scene(index)
            rows.append(layout.model_copy(update={"file_name": file_name}))
            if not (out / file_name).exists():
                png = BytesIO()
                render(layout, size, style).save(png, "PNG", compress_level=1)
                write_output(out / file_name, png.getvalue())
        if not (out / METADATA_NAME).exists():  # An existing file has the same rows, or the user's edits.
            write_rows(out, rows)
    return out
