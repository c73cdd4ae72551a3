"""Encode a layout as the files that other tools take as input. This module does not import torch."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from poseadapter.errors import PoseAdapterError
from poseadapter.io.images import encode_png
from poseadapter.layout import Layout, LayoutObject, Problem
from poseadapter.rendering.cnocs import render_cnocs
from poseadapter.rendering.cuboid_fitting import fill_missing_azimuths
from poseadapter.rendering.file_records import check_files
from poseadapter.rendering.flux3 import build_flux3_prompt, list_reference_photos
from poseadapter.rendering.guide import render_guide
from poseadapter.rendering.maps import render_cuboid_depth_map, render_depth_map, render_instance_map
from poseadapter.rendering.proxy_selection import select_proxy

ExportFormat = Literal["guide", "depth", "masks", "flux3", "cnocs", "cuboid-depth", "layout"]

MAX_EXPORT_SIDE = 4096
_CUBOID_FORMATS = ("cnocs", "cuboid-depth")
# What represents an object without a proxy, in a 2.5D layout and in a 3D one.
_PROXY_FALLBACKS = {
    "guide": ("it is a cuboid", "it is a cuboid"),
    "depth": ("it is a plain dome", "it is a cuboid"),
    "masks": ("its mask is its box", "its mask is its cuboid"),
}


@dataclass(frozen=True)
class Export:
    """The content of `files` by name, and `notes` on what the format omits or substitutes."""

    files: dict[str, bytes]
    notes: list[str]


def export_layout(
    layout: Layout, export_format: ExportFormat, resolution: int = 1024, seed: int = 0, toys: bool = False
) -> Export:
    """Encode `layout` in `export_format`: one file named after the format, or for masks one per object.

    An image has the layout's size, or else the area of a square of `resolution`. `seed` determines the azimuth of a
    cuboid whose object has none, as in sampling. `toys` selects the toys' shapes, for toy models.
    """
    if export_format == "layout":
        return Export({"layout.json": layout.to_projection().to_json().encode()}, [])
    size = layout.compute_size(resolution)
    if export_format != "flux3" and size[0] * size[1] > MAX_EXPORT_SIDE**2:
        raise PoseAdapterError(f"{size[0]} x {size[1]} is over {MAX_EXPORT_SIDE} pixels squared. Reduce the size.")
    notes = [
        str(Problem(note, index, item.caption))
        for index, item in enumerate(layout.objects)
        if (note := _describe_substitution(layout, item, export_format, size, toys))
    ] + layout.list_depth_notes()
    if export_format == "flux3":
        if any(item.angles for item in layout.objects):
            notes.append("FLUX 3 has no angles. Directions are described in text, which gives weak control.")
        photos = enumerate(list_reference_photos(layout))
        notes += [f"Attach {Path(path).name} as ref_image_{index}." for index, path in photos]
        return Export({"flux3.txt": f"{build_flux3_prompt(layout)}\n".encode()}, notes)
    check_files(layout.replace(objects=[item.replace(image=None) for item in layout.objects]))  # photos are not read
    if export_format == "masks":
        return Export(_encode_masks(layout, size, toys), notes)
    if export_format in _CUBOID_FORMATS:
        layout = fill_missing_azimuths(layout, seed)
    return Export({f"{export_format}.png": encode_png(_render_image(layout, export_format, size, toys))}, notes)


def _render_image(layout: Layout, export_format: ExportFormat, size: tuple[int, int], toys: bool) -> Image.Image:
    match export_format:
        case "guide":
            return render_guide(layout, size, toys, cuboids=True).image
        case "depth":
            return render_depth_map(layout, size, toys)
        case "cuboid-depth":
            return render_cuboid_depth_map(layout, size, toys)
    return Image.fromarray((render_cnocs(layout, size, toys) * 127.5 + 128).astype(np.uint8))  # (value + 1) / 2


def _encode_masks(layout: Layout, size: tuple[int, int], toys: bool) -> dict[str, bytes]:
    instance_map, names = render_instance_map(layout, size, toys), {-1: "background.png"}
    for index, item in enumerate(layout.objects):
        if item.box:
            names[index] = "-".join([f"{index + 1:02d}", *re.findall(r"\w+", item.caption[:40].lower())]) + ".png"
    return {name: encode_png(Image.fromarray(instance_map == index).convert("L")) for index, name in names.items()}


def _describe_substitution(
    layout: Layout, item: LayoutObject, export_format: ExportFormat, size: tuple[int, int], toys: bool
) -> str | None:
    if item.box is None:
        return f"it has no box, so it is {'only described' if export_format == 'flux3' else 'left out'}."
    if export_format in _CUBOID_FORMATS and item.angles is None:
        return "it has no azimuth, so its cuboid gets one from the seed."
    if export_format == "guide" and item.angles is None and not layout.is_3d:
        return "it has no azimuth, so it is left out."
    if export_format in _PROXY_FALLBACKS and not select_proxy(item, toys, size[0] / size[1]):
        return f"it has no {'proxy' if item.angles else 'azimuth'}, so {_PROXY_FALLBACKS[export_format][layout.is_3d]}."
    return None
