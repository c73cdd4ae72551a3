"""`poseadapter layout show | schema | detect`."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from poseadapter.cli.options import Device, Orientation, Threshold
from poseadapter.cli.sources import parse_comma_list
from poseadapter.errors import PoseAdapterError, require_extra
lazy from poseadapter.data.dataset import METADATA_NAME, iter_rows
lazy from poseadapter.detecting import LayoutDetector
lazy from poseadapter.drawing import draw_scene
lazy from poseadapter.io.files import write_unique_file
lazy from poseadapter.io.images import encode_png, has_png_record, open_image, read_upright_size
lazy from poseadapter.layout import Layout

app = typer.Typer()

LayoutFile = Annotated[Path, typer.Argument(help="A layout file, or a PNG that PoseAdapter generated.")]
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")


@app.command("show")
def show_layout(
    file: LayoutFile,
    image: Annotated[
        Path | None, typer.Option(help="An image to draw over. Default: the PNG, or a blank canvas.")
    ] = None,
    out: Annotated[Path, typer.Option(help="A directory, or a new .png file.")] = Path("outputs"),
) -> None:
    """Draw a layout's boxes, captions and axes: front in red, the object's left in green, and up in blue.

    A 3D layout also gets its cuboids and a plan view.
    """
    layout = load_layout(file)
    image = image or (file if file.suffix.lower() in _IMAGE_SUFFIXES else None)
    drawing = draw_scene(layout, open_image(image) if image else None)
    write_result(resolve_output_path(out, f"{file.stem}-layout.png"), encode_png(drawing))
    for note in layout.list_depth_notes():
        typer.echo(f"Note: {note}", err=True)


@app.command("schema")
def print_schema() -> None:
    """Print the JSON Schema of layout files."""
    typer.echo(json.dumps(Layout.model_json_schema(), indent=2))


@app.command("detect")
def detect_layout(
    photo: Annotated[Path, typer.Argument(help="The image to read.")],
    out: Annotated[Path, typer.Option(help="A directory, or a new .json file.")] = Path("outputs"),
    categories: Annotated[
        str, typer.Option(metavar="A,B", help="Categories to detect. Default: people, animals, vehicles and furniture.")
    ] = "",
    detector: Annotated[
        str | None, typer.Option(metavar="ID|DIR|toys", help='Default: Grounding DINO. "toys" reads rendered toys.')
    ] = None,
    orientation: Orientation = None,
    captioner: Annotated[
        str | None, typer.Option(metavar="ID|DIR", help="A chat model to write captions. Default: the categories.")
    ] = None,
    threshold: Threshold = None,
    device: Device = None,
) -> None:
    """Write a photo's layout: its objects, their boxes and angles, and its aspect."""
    require_extra("dataset", "scipy")
    image, target, notes = open_image(photo), resolve_output_path(out, f"{photo.stem}.json"), Counter[str]()
    model_names = {"detector": detector, "orientation": orientation, "captioner": captioner}
    if (detector or "").lower() == "none":
        raise PoseAdapterError("A layout cannot be read with no detector. Name one, or leave out --detector.")
    models: dict = {role: None if name.lower() == "none" else name for role, name in model_names.items() if name}
    layout = LayoutDetector(parse_comma_list(categories), threshold=threshold, device=device, **models)(image, notes)
    for reason, count in (+notes).items():
        typer.echo(f"{count:>4}  {reason}", err=True)
    write_result(target, layout.to_json().encode())


def load_layout(file: Path) -> Layout:
    """Read a layout file, the record in a PNG, or else the row of the dataset that contains the image `file`."""
    if file.suffix.lower() in _IMAGE_SUFFIXES and not has_png_record(file):
        path = file.parent.resolve() / file.name
        for root in (parent for parent in path.parents if (parent / METADATA_NAME).is_file()):
            if row := next((row for row in iter_rows(root, []) if root / str(row.file_name) == path), None):
                width, height = read_upright_size(file)
                return row.with_files_from(root).replace(width=width, height=height, aspect=None)
    return Layout.load(file)


def resolve_output_path(out: Path, name: str) -> Path:
    """Return `out` if it has the same suffix as `name`, otherwise `out / name`."""
    suffix = Path(name).suffix
    if out.suffix.lower() == suffix:
        if out.exists():
            raise PoseAdapterError(f"{out} exists, and files are never overwritten. Choose another name.")
        return out
    if out.is_file() or (out.suffix.lower() in (*_IMAGE_SUFFIXES, ".txt", ".json") and not out.is_dir()):
        raise PoseAdapterError(f"--out {out} has the wrong suffix. Expected a directory, or a new {suffix} file.")
    return out / name


def write_result(target: Path, content: bytes) -> None:
    """Write `content` to `target`, or to a numbered name if it exists, and print the path."""
    typer.echo(write_unique_file(target.parent, target.stem, target.suffix, content))
