"""`poseadapter edit` and `poseadapter turntable`, which modify an existing scene."""

from __future__ import annotations  # Evaluating annotations would trigger the lazy imports.

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
lazy from tqdm import tqdm

from poseadapter.cli import options as shared
from poseadapter.errors import PoseAdapterError
lazy from poseadapter import editing, sampling
lazy from poseadapter.backbones.limits import split_words
lazy from poseadapter.io.files import write_unique_file
lazy from poseadapter.io.images import encode_png, open_image
lazy from poseadapter.layout import Layout
lazy from poseadapter.sampling import ModelOptions, Settings
lazy from poseadapter.sampling.models import is_toy_model
lazy from poseadapter.turntable import between, contact_sheet, draw_frames, gif, orbit, sweep

app = typer.Typer()

OutOption = Annotated[Path, typer.Option(metavar="DIR", help="The output directory.")]
ObjectOption = Annotated[
    str | None,
    typer.Option("--object", help="Its number from 1, its name or words of its caption. Optional for one object."),
]


@app.command("edit")
@shared.expand_options
def edit_image(
    image: Annotated[Path, typer.Argument(help="A PNG that PoseAdapter generated, or a photo.")],
    layout: Annotated[Path | None, typer.Option(metavar="FILE", help="The layout that a photo shows.")] = None,
    object_query: ObjectOption = None,
    box: Annotated[str | None, typer.Option(metavar="X0,Y0,X1,Y1", help="The new box, in fractions.")] = None,
    azimuth: Annotated[str | None, typer.Option(help="Degrees, or a direction such as front-left.")] = None,
    polar: Annotated[float | None, typer.Option(help="Degrees.")] = None,
    rotation: Annotated[float | None, typer.Option(help="Degrees.")] = None,
    caption: Annotated[str | None, typer.Option(help="Replace the object with this.")] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the object.")] = False,
    add: Annotated[str | None, typer.Option(metavar="CAPTION", help="Add an object, at --box.")] = None,
    to: Annotated[Path | None, typer.Option(metavar="FILE", help="A new layout, for several changes at once.")] = None,
    margin: Annotated[
        float | None,
        typer.Option(min=0, max=0.5, help="Also regenerate this fraction of the image round each box. Default: 0.05."),
    ] = None,
    out: OutOption = Path("outputs"),
    *,
    settings: Settings,
    options: ModelOptions,
) -> None:
    """Move, rotate, add or remove an object. Pixels outside its boxes and margin are preserved."""
    original = open_image(image)
    if layout is None and image.suffix.lower() != ".png":
        raise PoseAdapterError(f"{image} contains no layout. Describe what it shows in a file, and pass --layout.")
    before, settings, options, *_ = sampling.read_job(layout or image, settings, options)
    before = editing.project_onto_image(before, original.size)

    corners = box and box.strip("[]() ").replace(",", " ").split()
    arguments = {"box": corners, "azimuth": azimuth, "polar": polar, "rotation": rotation, "caption": caption}
    changes: dict[str, Any] = {key: value for key, value in arguments.items() if value is not None}
    if to and not (changes or remove or add or object_query):
        after = editing.project_onto_image(Layout.load(to), original.size)
    elif add and not (to or remove or object_query or caption):
        after = _replace_objects(before, [*before.objects, {**changes, "caption": add}])
    elif remove != bool(changes) and not (to or add):
        index, objects = _find_object_index(before, object_query), list(before.objects)
        if caption:
            changes |= dict.fromkeys(("category", "mesh", "size", "image"))  # These describe the replaced object.
        objects[index : index + 1] = [] if remove else [objects[index].replace(**changes)]
        after = _replace_objects(before, objects)
    else:
        raise PoseAdapterError("Give one kind of change: a new --box, angles or --caption; --remove; --add; or --to.")
    if not editing.find_affected_boxes(before, after):
        raise PoseAdapterError("No object would change.")
    sampling.check_layout(after.replace(width=None, height=None), options, settings.negative_prompt)
    out.mkdir(parents=True, exist_ok=True)

    pipe = sampling.load_pipeline(options)
    settings = settings.with_defaults(pipe)
    sampling.print_control_modes(pipe, [(after, settings)])
    edited = editing.edit(pipe, original, before, after, settings, editing.DEFAULT_MARGIN if margin is None else margin)
    after = editing.with_image_aspect(after, original.size)
    record = sampling.create_record(pipe, after, settings, options, edited=True)
    typer.echo(sampling.save_image(edited, out, f"{image.stem}_edit", record))


@app.command("turntable")
@shared.expand_options
def generate_turntable(
    file: Annotated[Path, typer.Argument(help="A layout file, or a PNG that PoseAdapter generated.")],
    object_query: ObjectOption = None,
    angle: Annotated[
        Literal["azimuth", "polar", "rotation"] | None, typer.Option(help="The angle to sweep. Default: azimuth.")
    ] = None,
    degrees: Annotated[
        float | None, typer.Option(help="The signed sweep range. Default: 360, or 45 for polar.")
    ] = None,
    to: Annotated[Path | None, typer.Option(metavar="FILE", help="Move to this layout, instead of a sweep.")] = None,
    is_orbit: Annotated[
        bool, typer.Option("--orbit", help="Move the camera round a 3D layout, instead of turning one object.")
    ] = False,
    frames: int = 24,
    fps: Annotated[int, typer.Option(min=1, max=50, help="Frames per second in the GIF.")] = 12,
    overlay: Annotated[bool, typer.Option("--overlay", help="Draw boxes and axes on the contact sheet.")] = False,
    out: OutOption = Path("outputs"),
    *,
    settings: Settings,
    options: ModelOptions,
) -> None:
    """Rotate an object or orbit the camera with fixed noise, and write a GIF and a contact sheet."""
    layout, settings, options, *_ = sampling.read_job(file, settings, options)
    if is_orbit:
        if (object_query, angle, to) != (None, None, None):
            raise PoseAdapterError("--orbit moves the camera, so it takes no --object, --angle or --to.")
        layouts = orbit(layout, frames, 360 if degrees is None else degrees)
    elif to is None:
        index = _find_object_index(layout, object_query)
        layouts = sweep(layout, index, frames, angle or "azimuth", degrees, is_toy_model(options))
    elif (object_query, angle, degrees) == (None, None, None):
        layouts = between(layout, Layout.load(to), frames)
    else:
        raise PoseAdapterError("--to moves every object, so it takes no --object, --angle or --degrees.")
    sampling.check_layout(layout, options, settings.negative_prompt)
    if incomplete_count := sum(len(frame.objects) < len(layout.objects) for frame in layouts):
        typer.echo(f"Note: {incomplete_count} of {frames} frames omit an object that is out of view.", err=True)
    out.mkdir(parents=True, exist_ok=True)

    pipe = sampling.load_pipeline(options)
    pipe.set_progress_bar_config(disable=True)
    sampling.print_control_modes(pipe, [(layouts[0], settings)])
    images = list(tqdm(draw_frames(pipe, layouts, settings), total=frames, unit="frame", disable=None))
    path = write_unique_file(out, f"{file.stem}_turntable", ".gif", gif(images, fps))
    typer.echo(path)
    typer.echo(
        write_unique_file(out, path.stem, ".png", encode_png(contact_sheet(images, layouts if overlay else None)))
    )


def _find_object_index(layout: Layout, object_query: str | None) -> int:
    """Return the index of the single object that matches `object_query`, the value of `--object`."""
    if object_query and object_query in (names := [item.name for item in layout.objects]):
        return names.index(object_query)
    matches = [
        index
        for index, item in enumerate(layout.objects)
        if object_query is None
        or (
            object_query == str(index + 1)
            if object_query.isdigit()
            else set(split_words(object_query)) <= set(split_words(item.caption))
        )
    ]
    if len(matches) != 1:
        object_list = ", ".join(f'{number} "{item.caption:.60}"' for number, item in enumerate(layout.objects, 1))
        raise PoseAdapterError(f"--object must name one object. The layout has: {object_list or 'none'}.")
    return matches[0]


def _replace_objects(layout: Layout, objects: list[Any]) -> Layout:
    """Return `layout` with `objects`, dropping a stale prompt with a notice on standard error."""
    changed = editing.drop_stale_prompt(layout, layout.replace(objects=objects))
    if changed.prompt != layout.prompt:
        print(f'The prompt is now "{changed.full_prompt}". To set another, use --to.', file=sys.stderr)
    return changed
