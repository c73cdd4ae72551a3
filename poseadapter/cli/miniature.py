"""`poseadapter miniature`."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from poseadapter.backbones.families import DEFAULT_FAMILY, FAMILIES, check_family
lazy from poseadapter.backbones.random_weights import save_miniature
lazy from poseadapter.io.output_directory import lock_output_directory, write_output

app = typer.Typer()


@app.command()
def miniature(
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new directory for the model.")],
    family: Annotated[str, typer.Option(metavar="|".join(FAMILIES), help="The model family.")] = DEFAULT_FAMILY,
) -> None:
    """Write a tiny model with random weights, for dry runs. It accepts any caption, and generates noise."""
    check_family(family)
    with lock_output_directory(out, "miniature", {"family": family}), TemporaryDirectory() as temporary_directory:
        save_miniature(family, Path(temporary_directory))
        for file in filter(
            Path.is_file, sorted(Path(temporary_directory).rglob("*"), key=lambda path: -len(path.parts))
        ):
            write_output(out / file.relative_to(temporary_directory), file.read_bytes())  # the index is last
    typer.echo(out)
