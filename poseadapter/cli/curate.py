"""`poseadapter dataset calibrate | curate | merge | split | benchmark | inspect | export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from poseadapter.cli.options import Device
from poseadapter.cli.sources import DecisionsOption, OutOption, parse_comma_list, print_build_report
from poseadapter.data.settings import BENCHMARK_SIZES, CalibrationConfig, CurationRules
from poseadapter.errors import PoseAdapterError, require_extra
lazy from poseadapter.annotators.interfaces import DEFAULT_ORIENTATION, OrientationEstimator
lazy from poseadapter.annotators.orientation import load_orientation
lazy from poseadapter.data.calibration import calibrate_dataset
lazy from poseadapter.data.derived_datasets import curate_dataset, merge_datasets, sample_benchmark, split_dataset
lazy from poseadapter.data.detection_export import export_detections
lazy from poseadapter.data.export import export_dataset
lazy from poseadapter.data.inspection import PAGE_NAME, inspect_dataset
lazy from poseadapter.data.kitti_export import export_kitti

app = typer.Typer()

FRONT_COUNT, BACK_COUNT, MULTI_COUNT = BENCHMARK_SIZES.values()

DatasetArgument = Annotated[
    Path, typer.Argument(metavar="DATASET", help="A directory with a metadata.jsonl. Not modified.")
]
SeedOption = Annotated[int, typer.Option(help="Random seed for row selection.")]


@app.command()
def calibrate(
    dataset: DatasetArgument,
    out: OutOption,
    orientation: Annotated[
        str | None, typer.Option(metavar="ID_OR_PATH", help="The orientation model. Default: Orient Anything.")
    ] = None,
    categories: Annotated[str, typer.Option(metavar="A,B", help="Calibrate only these.", show_default="all")] = "",
    per_clip: Annotated[str, typer.Option(metavar="A,B", help="Categories whose front differs by clip.")] = "cup",
    samples: Annotated[int, typer.Option(min=3, help="Views to compare for each front.")] = CalibrationConfig.samples,
    min_agreement: Annotated[
        float, typer.Option(min=0, max=1, help="Angles stay unset if a smaller fraction of views agree.")
    ] = CalibrationConfig.min_agreement,
    seed: SeedOption = 0,
    device: Device = None,
) -> None:
    """Find which axes of the labelled 3D boxes are the front and the top."""
    require_extra("dataset", "msgspec", "torchvision")
    model_name = orientation or DEFAULT_ORIENTATION

    def load_estimator() -> OrientationEstimator:
        return load_orientation(model_name, device)

    category_names = parse_comma_list(categories.replace("_", " "))
    config = CalibrationConfig(
        category_names, parse_comma_list(per_clip.replace("_", " ")), samples, min_agreement, seed
    )
    print_build_report(calibrate_dataset(dataset, out, config, model_name, load_estimator), out)


@app.command()
def curate(
    dataset: DatasetArgument,
    out: OutOption,
    min_confidence: Annotated[
        float, typer.Option(help="Estimated angles below this are unset.")
    ] = CurationRules.min_confidence,
    min_area: Annotated[
        float, typer.Option(help="Minimum box area, as a fraction of the image.")
    ] = CurationRules.min_area,
    max_objects: Annotated[
        int, typer.Option(min=1, help="Maximum objects in an image. The largest are retained.")
    ] = CurationRules.max_objects,
    max_occlusion: Annotated[
        float, typer.Option(help="Maximum occluded fraction of an object.")
    ] = CurationRules.max_occlusion,
    max_truncation: Annotated[
        float, typer.Option(help="Maximum fraction of an object outside the image.")
    ] = CurationRules.max_truncation,
    min_fill: Annotated[
        float, typer.Option(help="Minimum fraction of its box that a COCO mask covers.")
    ] = CurationRules.min_fill,
    duplicate_iou: Annotated[
        float, typer.Option(help="Boxes with a higher IoU are duplicates.")
    ] = CurationRules.duplicate_iou,
    drop_unoriented: Annotated[
        bool, typer.Option("--drop-unoriented", help="Drop objects without a reliable front, as the paper does.")
    ] = False,
    decisions: DecisionsOption = None,
) -> None:
    """Drop low-quality objects and unset low-confidence angles."""
    rules = CurationRules(
        min_confidence=min_confidence,
        min_area=min_area,
        max_objects=max_objects,
        max_occlusion=max_occlusion,
        max_truncation=max_truncation,
        min_fill=min_fill,
        duplicate_iou=duplicate_iou,
        drop_unoriented=drop_unoriented,
    )
    print_build_report(curate_dataset(dataset, out, rules, decisions), out)


@app.command()
def merge(
    datasets: Annotated[list[Path], typer.Argument(metavar="DATASET...", help="The datasets to merge.")],
    out: OutOption,
    counts: Annotated[str, typer.Option(metavar="N,M", help="Random rows to take from each.", show_default="all")] = "",
    seed: SeedOption = 0,
    decisions: DecisionsOption = None,
) -> None:
    """Merge datasets into one."""
    if not all(count.isdecimal() for count in parse_comma_list(counts)):
        raise PoseAdapterError(f"Expected comma-separated integers for --counts, such as 62000,6000, got {counts!r}.")
    print_build_report(
        merge_datasets(datasets, out, [int(count) for count in parse_comma_list(counts)], seed, decisions), out
    )


@app.command()
def split(
    dataset: DatasetArgument,
    out: OutOption,
    test: Annotated[float, typer.Option(help="The fraction of rows to hold out.")] = 0.05,
    seed: SeedOption = 0,
    decisions: DecisionsOption = None,
) -> None:
    """Write DIR/train and DIR/test, with no clip or image in both."""
    print_build_report(split_dataset(dataset, out, test, seed, decisions), out)


@app.command()
def benchmark(
    dataset: DatasetArgument,
    out: OutOption,
    front: Annotated[int, typer.Option(min=0, help="Images with one object, facing the viewer's half.")] = FRONT_COUNT,
    back: Annotated[int, typer.Option(min=0, help="Images with one object, facing away.")] = BACK_COUNT,
    multi: Annotated[int, typer.Option(min=0, help="Images with several objects.")] = MULTI_COUNT,
    seed: SeedOption = 0,
    decisions: DecisionsOption = None,
) -> None:
    """Sample the paper's benchmark. A rerun replaces images rejected in review."""
    sizes = dict(zip(BENCHMARK_SIZES, (front, back, multi), strict=True))
    print_build_report(sample_benchmark(dataset, out, sizes, seed, decisions), out)


@app.command()
def inspect(
    dataset: DatasetArgument,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: DATASET-report, beside it.")] = None,
    pictures: Annotated[int, typer.Option(min=1, max=2000, help="Images on the contact sheets.")] = 48,
    seed: SeedOption = 0,
) -> None:
    """Write a page of contact sheets, histograms, categories and bad rows."""
    out = out or Path(f"{dataset.resolve()}-report")
    print_build_report(inspect_dataset(dataset, out, pictures, seed), out / PAGE_NAME)


@app.command()
def export(
    dataset: DatasetArgument,
    out: OutOption,
    kind: Annotated[
        Literal["parquet", "coco", "yolo", "kitti"],
        typer.Option(
            "--format", help="Parquet for Hugging Face `datasets`, COCO or YOLO for a detector, or KITTI for 3D labels."
        ),
    ] = "parquet",
) -> None:
    """Write a dataset in another format, with its images and angles."""
    if kind == "kitti":
        print_build_report(export_kitti(dataset, out), out)
        return
    if kind != "parquet":
        print_build_report(export_detections(dataset, out, kind), out)
        return
    require_extra("dataset", "pyarrow")
    print_build_report(export_dataset(dataset, out), out)
