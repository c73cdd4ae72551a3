"""Export a layout as a FLUX 3 box prompt: a description that cites each object, a space and a JSON list of boxes."""

import json
import re
from collections import Counter

from poseadapter.errors import PoseAdapterError
from poseadapter.layout import Layout, LayoutObject
from poseadapter.layout.geometry import Box
from poseadapter.rendering.guide import describe_orientation
from poseadapter.rendering.nouns import extract_head_noun

GRID_SIZE = 1000
MAX_REFERENCES = 10


def list_reference_photos(layout: Layout) -> list[str]:
    """Return the paths of the photos that the prompt calls `ref_image_0`, `ref_image_1` and so on."""
    paths = list(dict.fromkeys(item.image.file for item in layout.objects if item.image))
    if len(paths) > MAX_REFERENCES:
        raise PoseAdapterError(
            f"FLUX 3 takes at most {MAX_REFERENCES} reference photos, got {len(paths)}. Remove some."
        )
    return paths


def build_flux3_prompt(layout: Layout) -> str:
    """Return the one-line prompt for `layout`. FLUX 3 takes no angles, so orientations are described in text.

    With reference photos, the paragraph is an instruction, and each row has a source.
    """
    photos, ids, rows, mentions = list_reference_photos(layout), _assign_ids(layout), [], []
    for index, item in enumerate(layout.objects):
        source = item.image and f"ref_image_{photos.index(item.image.file)}"
        mention = _describe_object(item)
        if item.box:
            box = _to_grid_box(item.box)
            source_box = [0, 0, GRID_SIZE, GRID_SIZE] if source else None
            boxes = {"from": source or "target", "src_bbox": source_box, "tgt_bbox": box} if photos else {"bbox": box}
            rows.append({"id": ids[index], **boxes, "desc": mention})
            mention = f"{item.caption.rstrip(' .,')} <{ids[index]}>"
        mentions.append(f"{mention} from <{source}>" if source else mention)
    scene = (layout.prompt or layout.background or "").rstrip(" .,")
    text = ", with ".join(filter(None, [scene, ", ".join(mentions)]))
    if photos:
        text = f"Create an image: {text}"
    return f"{text} {json.dumps(rows, ensure_ascii=False)}" if rows else text


def _assign_ids(layout: Layout) -> dict[int, str]:
    """Return the id of each object with a box, by index. One noun's are numbered left to right, then top to bottom."""
    ids, noun_counts = {}, Counter[str]()
    for _, index in sorted((item.box, index) for index, item in enumerate(layout.objects) if item.box):
        noun_counts[noun := _make_id_prefix(layout.objects[index])] += 1
        ids[index] = f"{noun}_{noun_counts[noun]}"
    return ids


def _describe_object(item: LayoutObject) -> str:
    return ", ".join(filter(None, [item.caption.rstrip(" .,"), describe_orientation(item)]))


def _make_id_prefix(item: LayoutObject) -> str:
    """Return the noun of `item` as ASCII letters, digits and underscores, starting with a letter."""
    noun = (item.category or extract_head_noun(item.caption)).lower()
    return re.sub("[^a-z0-9]+", "_", noun).lstrip("_0123456789").rstrip("_") or "object"


def _to_grid_box(box: Box) -> list[int]:
    """Convert `box` to integer (y0, x0, y1, x1), enlarged where FLUX 3 would drop it as empty or fractional."""
    x0, y0, x1, y1 = (round(value * GRID_SIZE) for value in box)
    x0, y0 = min(x0, GRID_SIZE - 1), min(y0, GRID_SIZE - 1)
    return [y0, x0, max(y1, y0 + 1, 2), max(x1, x0 + 1)]
