"""`poseadapter dataset synthetic`."""

import re
from pathlib import Path
from typing import Annotated, Literal

import typer

from poseadapter.errors import PoseAdapterError
lazy from poseadapter.data.synthetic import KINDS, write_dataset

app = typer.Typer()


@app.command("synthetic")
def render_synthetic_dataset(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The output directory.")],
    count: Annotated[int, typer.Option(min=1, max=1_000_000, help="Number of scenes.")] = 1000,
    seed: Annotated[int, typer.Option(min=0, help="The random seed.")] = 0,
    size: Annotated[
        list[str] | None,
        typer.Option(metavar="SIDE|WxH", help="Pixels, such as 160x112. Repeat it to alternate sizes. Default: 128."),
    ] = None,
    min_objects: Annotated[int, typer.Option(help="Minimum objects per scene.")] = 1,
    max_objects: Annotated[int, typer.Option(help="Maximum objects per scene, up to 4.")] = 4,
    style: Annotated[Literal["day", "dusk"], typer.Option(help="Lighting. The demo is trained on day.")] = "day",
    held_out: Annotated[
        Literal["include", "exclude", "only"],
        typer.Option(help="What to do with the four colour-kind pairs that test composition, such as a green truck."),
    ] = "include",
    kinds: Annotated[str | None, typer.Option(help='Only these toys, such as "truck, duck". Default: all six.')] = None,
    depth: Annotated[
        Literal["none", "random", "pairs"],
        typer.Option(
            help="random gives each toy a depth, for training. pairs makes a test set of two overlapping toys, "
            "whose depths contradict the box order in every second scene."
        ),
    ] = "none",
) -> None:
    """Render scenes of 3D toys with exact boxes and angles."""
    sizes = [_parse_size(text) for text in size or ["128"]]
    write_dataset(
        out,
        count,
        seed,
        sizes=sizes,
        min_objects=min_objects,
        max_objects=max_objects,
        style=style,
        held_out=held_out,
        kinds=re.findall(r"[^\s,;]+", (kinds or "").lower()) or KINDS,
        depth=depth,
    )
    typer.echo(out)


def _parse_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,4})\s*(?:[xX\u00d7]\s*(\d{1,4})\s*)?", text)
    if not match or not all(32 <= int(side) <= 2048 for side in match.groups() if side):
        raise PoseAdapterError(f"--size {text!r} is not a size. Write 128 or 160x112, with sides of 32 to 2048 pixels.")
    return int(match[1]), int(match[2] or match[1])
