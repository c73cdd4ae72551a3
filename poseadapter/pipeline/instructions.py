"""The instruction that tells an editing model, such as klein, what each reference image is.

The references are numbered in their actual order: the user's `image` argument, the guide, then the objects' photos.
"""

from poseadapter.layout import Layout
from poseadapter.pipeline.control_mode import ControlMode

_PRESERVE = "Keep its camera, and the pose, position and size of every object"


def get_guide_number(mode: ControlMode, layout: Layout) -> int | None:
    """Return the image number of the guide of `layout`, or None if it has no guide among its references."""
    has_guide = mode.uses_clay_render(layout) or (mode.uses_references and mode.has_guide_image)
    return mode.user_reference_count + 1 if has_guide else None


def get_photo_numbers(mode: ControlMode, layout: Layout) -> dict[int, int]:
    """Map the index of each object of `layout` that has a photo to that photo's image number."""
    indices = [index for index, item in enumerate(layout.objects) if mode.uses_references and item.image is not None]
    first_number = (get_guide_number(mode, layout) or mode.user_reference_count) + 1
    return {index: number for number, index in enumerate(indices, first_number)}


def build_guide_instruction(mode: ControlMode, layout: Layout) -> str:
    """Return the sentences about the guide, which open the prompt and which every box attends to."""
    if (number := get_guide_number(mode, layout)) is None:
        return ""
    if mode.has_guide_image:
        return f"Image {number} is a draft of the scene. {_PRESERVE}, and render the finished scene."
    return f"Image {number} is a clay blockout. {_PRESERVE}, and turn the clay into the real scene."


def prepend_instruction(mode: ControlMode, layout: Layout, prompt: str) -> str:
    """Return `prompt` after the instruction about the guide and the photos of `layout`."""
    photos = (
        f"Image {number} shows {layout.objects[index].caption.rstrip(' .,')}."
        for index, number in get_photo_numbers(mode, layout).items()
    )
    return " ".join(filter(None, (build_guide_instruction(mode, layout), *photos, prompt)))


def list_region_captions(mode: ControlMode, layout: Layout) -> list[str]:
    """Return the regional caption of each object of `layout`, which names its own photo and no other."""
    captions = [mode.get_region_caption(item) for item in layout.objects]
    for index, number in get_photo_numbers(mode, layout).items():
        captions[index] = f"{captions[index].rstrip(' .,')}, as in image {number}"
    return captions
