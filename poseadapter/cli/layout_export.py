"""`poseadapter layout export`."""

from __future__ import annotations  # Evaluating annotations would trigger the lazy imports.

from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal

import typer
lazy from tqdm import tqdm

from poseadapter.cli.layout import load_layout, resolve_output_path, write_result
from poseadapter.errors import PoseAdapterError
lazy from poseadapter.evaluation.benchmark import Case, read_benchmark
lazy from poseadapter.io.fingerprints import hash_json
lazy from poseadapter.io.output_directory import lock_output_directory, remove_outputs, write_output
lazy from poseadapter.rendering.exports import Export, export_layout

app = typer.Typer()

_SUFFIXES = {"flux3": ".txt", "layout": ".json"}
_MAX_PRINTED_NOTES = 20


@app.command("export")
def export_layouts(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="FILE_OR_DIRECTORY",
            help="A layout file, a PNG that PoseAdapter generated, a directory of layout files or a dataset.",
        ),
    ],
    export_format: Annotated[
        Literal["guide", "depth", "masks", "flux3", "cnocs", "cuboid-depth", "layout"],
        typer.Option(
            "--format",
            case_sensitive=False,
            help="The guide image, a depth map (near is bright), a mask for each object, FLUX 3's box prompt, "
            "SceneDesigner's CNOCS map, LooseControl's depth map of cuboids, or the 2.5D projection of a 3D layout.",
        ),
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH", help="A new file, or a directory. Masks and directories need their own directory."
        ),
    ] = None,
    resolution: Annotated[
        int, typer.Option(min=16, max=4096, help="The side of a square of the same area, unless a layout has a size.")
    ] = 1024,
    frame: Annotated[
        Literal["native", "square"],
        typer.Option(help="Keep each layout's shape, or centre it in a square image as `evaluate` does."),
    ] = "native",
    seed: Annotated[int, typer.Option(min=0, help="Determines the azimuth of a cuboid whose object has none.")] = 0,
    toys: Annotated[bool, typer.Option("--toys", help="Use the toys' shapes, for the demo or the test bed.")] = False,
) -> None:
    """Write layouts in a format that ComfyUI, ControlNets or other models accept."""

    def export_case(case: Case, directory: Path) -> Export:
        layout = case.layout
        if frame == "square" or (case.image and not layout.is_3d):
            layout = case.fit_layout_to_frame(frame == "square")
        if export_format == "layout":
            layout = layout.with_files_relative_to(directory)
        try:
            return export_layout(layout, export_format, resolution, seed, toys)
        except PoseAdapterError as error:
            raise PoseAdapterError(f"{case.name}: {str(error).removeprefix('layout: ')}") from None

    default_directory = Path("outputs", f"{source.resolve().stem}-{export_format}")
    if source.is_dir():
        _export_directory(source, out or default_directory, export_format, export_case)
        return
    case = Case(str(source), load_layout(source), None)
    if export_format == "masks":
        export = export_case(case, Path())
        _save_masks(export.files, source, out or default_directory)
    else:
        name = f"{source.stem}-{export_format}{_SUFFIXES.get(export_format, '.png')}"
        target = resolve_output_path(out or Path("outputs"), name)
        export = export_case(case, target.parent)
        write_result(target, *export.files.values())
    for note in export.notes:
        typer.echo(f"Note: {note}", err=True)


def _export_directory(
    source: Path, output_directory: Path, export_format: str, export_case: Callable[[Case, Path], Export]
) -> None:
    """Export each case of `source` under its own name, by which `evaluate --images` finds an image made from it."""
    _check_is_directory(output_directory)
    if export_format == "layout" and output_directory.resolve().is_relative_to(source.resolve()):
        raise PoseAdapterError(
            f"--out {output_directory} is inside {source}, where its files would be read as layouts."
        )
    cases, written_names, notes = read_benchmark(source).cases, set[str](), list[str]()
    with lock_output_directory(output_directory, f"{export_format} export", {}, may_change=True, sources=[source]):
        for case in tqdm(cases, unit="layout", disable=None):
            # A dataset's row may name an image outside the dataset, and its export must stay inside the directory.
            stem = "/".join(part for part in PurePosixPath(case.name).parts if part not in ("..", "/", "//"))
            export = export_case(case, (output_directory / stem).parent)
            files = {
                f"{stem}/{name}" if export_format == "masks" else stem + Path(name).suffix: content
                for name, content in export.files.items()
            }
            if export_format in ("cnocs", "cuboid-depth"):  # these models take one plain prompt beside the map
                files[f"{stem}.txt"] = f"{case.layout.full_prompt}\n".encode()
            if duplicates := written_names & files.keys():
                raise PoseAdapterError(f"Two layouts of {source} would both be written to {duplicates.pop()}.")
            for name, content in files.items():
                write_output(output_directory / name, content)
            written_names |= files.keys()
            notes += [f"{case.name}: {note}" for note in export.notes]
        remove_outputs(output_directory, keep=written_names)
    for note in notes[:_MAX_PRINTED_NOTES]:
        typer.echo(f"Note: {note}", err=True)
    if len(notes) > _MAX_PRINTED_NOTES:
        typer.echo(f"Note: {len(notes) - _MAX_PRINTED_NOTES:,} more notes are not shown.", err=True)
    typer.echo(output_directory)


def _save_masks(files: dict[str, bytes], source: Path, output_directory: Path) -> None:
    _check_is_directory(output_directory)
    inputs = {"layout": hash_json([content.hex() for content in files.values()])}
    with lock_output_directory(output_directory, "masks", inputs, may_change=True, sources=[source]):
        for name, content in files.items():
            write_output(output_directory / name, content)
            typer.echo(output_directory / name)
        remove_outputs(output_directory, keep=files)


def _check_is_directory(path: Path) -> None:
    if path.suffix.lower() in (".png", *_SUFFIXES.values()) and not path.is_dir():
        raise PoseAdapterError(f"--out {path} is a file name. Expected a directory, since there are several files.")
