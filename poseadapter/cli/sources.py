"""`poseadapter dataset coco | objectron | cityscapes | kitti | images`."""

from pathlib import Path
from typing import Annotated

import typer

from poseadapter.errors import require_extra
lazy from poseadapter.data.building import DatasetBuildStats
lazy from poseadapter.data.sources.cityscapes import read_cityscapes
lazy from poseadapter.data.sources.coco import read_coco
lazy from poseadapter.data.sources.images import read_images
lazy from poseadapter.data.sources.kitti import read_kitti
lazy from poseadapter.data.sources.objectron import read_objectron

app = typer.Typer()

SourceArgument = Annotated[Path, typer.Argument(metavar="SOURCE", help="The unpacked download. It is never changed.")]
OutOption = Annotated[
    Path, typer.Option("--out", metavar="DIR", help="A new directory, or an earlier output to resume.")
]
CategoriesOption = Annotated[str, typer.Option(metavar="A,B", help="Keep only these categories.", show_default="all")]
DecisionsOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Review decisions. Default: review.jsonl next to the datasets.")
]
CropsOption = Annotated[int, typer.Option(min=0, max=16, help="Square crops per image. 0 disables cropping.")]


def parse_comma_list(text: str) -> tuple[str, ...]:
    """Split a comma-separated option value such as `chair, cereal box` into its non-empty items."""
    return tuple(item.strip() for item in text.split(",") if item.strip())


def print_build_report(stats: DatasetBuildStats, output_path: Path, unit: str = "image") -> None:
    """Print the row, object and skip counts on standard error, and `output_path` on standard output."""
    rows, objects = (
        f"{n:,} {noun}{'s' * (n != 1)}" for n, noun in ((stats.row_count, unit), (stats.object_count, "object"))
    )
    totals = f"{rows} with {objects}, {stats.oriented_count:,} of them with angles."
    typer.echo(f"{stats.format_summary()}\n{totals}".lstrip("\n"), err=True)
    typer.echo(output_path)


@app.command("coco")
def convert_coco(
    source: SourceArgument,
    out: OutOption,
    split: Annotated[str | None, typer.Option(help="Such as val2017. Default: train, or the only split.")] = None,
    annotations: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A custom COCO-format file for the images in SOURCE.")
    ] = None,
    categories: CategoriesOption = "",
    captions: Annotated[bool, typer.Option(help="Use COCO's captions as prompts, or leave those to annotate.")] = True,
    exif: Annotated[
        bool | None,
        typer.Option(
            help="Whether the boxes were drawn after applying the images' EXIF orientation.",
            show_default="inferred from the file",
        ),
    ] = None,
    decisions: DecisionsOption = None,
) -> None:
    """Read COCO, or a COCO export of Label Studio, CVAT, Roboflow, labelme or X-AnyLabeling."""
    require_extra("dataset", "msgspec")
    print_build_report(
        read_coco(source, out, split, annotations, parse_comma_list(categories), captions, exif, decisions), out
    )


@app.command("objectron")
def convert_objectron(
    source: SourceArgument,
    out: OutOption,
    frames: Annotated[int, typer.Option(min=1, max=10_000, help="Evenly spaced frames to take from each clip.")] = 4,
    categories: CategoriesOption = "",
    fronts: Annotated[Path | None, typer.Option(metavar="FILE", help="A fronts.json saved by calibrate.")] = None,
    max_side: Annotated[int | None, typer.Option(min=16, help="Downscale frames to this size in pixels.")] = None,
    decisions: DecisionsOption = None,
) -> None:
    """Read Objectron's videos and 3D poses. A partial download works."""
    require_extra("dataset", "av", "msgspec")
    print_build_report(
        read_objectron(source, out, frames, parse_comma_list(categories), fronts, max_side, decisions), out
    )


@app.command("cityscapes")
def convert_cityscapes(
    source: SourceArgument,
    out: OutOption,
    split: Annotated[str | None, typer.Option(help="train or val. Default: both.")] = None,
    crops: CropsOption = 3,
    decisions: DecisionsOption = None,
) -> None:
    """Read Cityscapes 3D's vehicles, as square crops."""
    require_extra("dataset", "msgspec", "scipy")
    print_build_report(read_cityscapes(source, out, split, crops, decisions), out)


@app.command("kitti")
def convert_kitti(
    source: SourceArgument, out: OutOption, crops: CropsOption = 0, decisions: DecisionsOption = None
) -> None:
    """Read KITTI's 3D object labels."""
    require_extra("dataset", "msgspec")
    print_build_report(read_kitti(source, out, crops, decisions), out)


@app.command("images")
def convert_images(
    source: Annotated[Path, typer.Argument(metavar="SOURCE", help="A directory of images. It is never changed.")],
    out: OutOption,
    csv: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A CSV or Excel table with a line for each object: file_name, category, and any azimuth or box.",
        ),
    ] = None,
    decisions: DecisionsOption = None,
) -> None:
    """Read a directory of images and captions, removing GPS data. Generated PNGs keep their layouts."""
    require_extra("dataset", "msgspec")
    print_build_report(read_images(source, out, csv, decisions), out)
