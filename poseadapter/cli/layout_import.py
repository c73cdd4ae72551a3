"""`poseadapter layout import`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from poseadapter.cli.sources import OutOption, print_build_report
from poseadapter.errors import require_extra
lazy from poseadapter.data.peers.gltf_importing import import_gltf_scenes
lazy from poseadapter.data.peers.importing import import_layouts

app = typer.Typer()


@app.command("import")
def import_layout_files(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="glTF scenes, or files of another benchmark.")],
    format_name: Annotated[
        Literal["gltf", "coco-mig", "layoutsam", "oribench", "instancediffusion"],
        typer.Option("--format", case_sensitive=False, help="The input format. It is never inferred."),
    ],
    out: OutOption,
) -> None:
    """Write one layout file for each camera of a glTF scene, or for each case of another benchmark."""
    if format_name == "gltf":
        print_build_report(import_gltf_scenes(files, out), out, "layout")
        return
    require_extra("dataset", "msgspec", "pyarrow")
    print_build_report(import_layouts(files, format_name, out), out, "layout")
