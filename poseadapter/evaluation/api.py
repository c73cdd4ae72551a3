"""`poseadapter.evaluate` and `poseadapter.compare`, which the commands of the same names call."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from poseadapter.errors import PoseAdapterError, require_extra
from poseadapter.evaluation.options import EvaluatorOptions
from poseadapter.io.output_directory import write_output
from poseadapter.sampling import ModelOptions, Settings
lazy from poseadapter.evaluation import comparison
lazy from poseadapter.evaluation.benchmark import Benchmark, BenchmarkLike, load_benchmark
lazy from poseadapter.evaluation.paper_table import build_paper_table
lazy from poseadapter.evaluation.report import read_report
lazy from poseadapter.evaluation.results import Comparison, Report
lazy from poseadapter.evaluation.run import run_evaluation
lazy from poseadapter.evaluation.sources import FileImageSource, GeneratedImageSource
lazy from poseadapter.pipeline import PoseAdapterPipeline

type PathLike = str | os.PathLike[str]


def evaluate(
    source: PoseAdapterPipeline | ModelOptions | PathLike | None,
    layouts: BenchmarkLike,
    output_directory: PathLike | None = None,
    *,
    limit: int | None = None,
    frame: Literal["square", "native"] | None = None,
    describe_layout: bool = False,
    best_of: int = 1,
    reference: PathLike | None = None,
    ratings: Sequence[PathLike] = (),
    device: str | None = None,
    **options: Any,
) -> Report | None:
    """Score images against their layouts, as the paper's Table 2 does.

    Args:
        source: A pipeline, or the `ModelOptions` of one, that generates the images; a directory of existing images,
            matched to the layouts by name; or None for the dataset's own images.
        layouts: A dataset, a directory of layout files, a list of layouts, or a dictionary of layouts by name.
        output_directory: Receives the report and the generated images. The same call resumes. None saves nothing.
        limit: Use only the first layouts.
        frame: Whether a non-square layout is centred in a "square" image, or keeps its "native" shape.
        describe_layout: Describe each layout in its prompt, as section 5.1 does for SceneDesigner.
        best_of: Generate this many images of each layout, and score the best.
        reference: FID's reference images. The default is the dataset's images.
        ratings: Output directories of `poseadapter rate`, whose results are added to the report.
        device: The device of the evaluators, and of a pipeline that is loaded from `ModelOptions`.
        options: The command's sampling and evaluator options, such as `seed`, `steps`, `guidance_scale` and `judge`.

    Returns:
        The report. Under `accelerate launch`, ranks other than the first return None.
    """
    require_extra("evaluation", "scipy")
    settings, evaluator_options = _parse_options(options)
    for name, count in ("limit", limit), ("best_of", best_of):
        if count is not None and count < 1:
            raise PoseAdapterError(f"Expected {name} >= 1, got {count}.")
    if frame not in ("square", "native", None):
        raise PoseAdapterError(f'Expected frame to be "square", "native" or None, got {frame!r}.')
    benchmark = load_benchmark(layouts)
    benchmark = Benchmark(benchmark.name, benchmark.cases[:limit])
    with ExitStack() as stack:
        directory = Path(output_directory or stack.enter_context(TemporaryDirectory()))
        images: FileImageSource | GeneratedImageSource
        if source is not None and not isinstance(source, str | os.PathLike):
            images = GeneratedImageSource(
                benchmark, directory / "pictures", source, settings, frame != "native", best_of, describe_layout
            )
        elif (settings, best_of, describe_layout) != (Settings(), 1, False):
            raise PoseAdapterError("Evaluations of existing images generate nothing. Omit the sampling options.")
        elif source is not None:
            images = FileImageSource.from_directory(benchmark, Path(source), frame)
        elif frame == "square":
            raise PoseAdapterError("The dataset's images are scored in their native frame. Omit --frame.")
        else:
            images = FileImageSource.from_ground_truth(benchmark)
        data = run_evaluation(
            benchmark,
            images,
            directory,
            evaluator_options,
            device=device,
            reference=Path(reference) if reference else None,
            ratings=[Path(path) for path in ([ratings] if isinstance(ratings, str | os.PathLike) else ratings)],
        )
    return None if data is None else Report(data, directory if output_directory else None)


def _parse_options(options: dict[str, Any]) -> tuple[Settings, EvaluatorOptions]:
    setting_names, evaluator_names = ([item.name for item in fields(cls)] for cls in (Settings, EvaluatorOptions))
    if unknown_names := sorted(options.keys() - {*setting_names, *evaluator_names}):
        raise PoseAdapterError(
            f"evaluate has no option {unknown_names[0]}. Expected one of {', '.join(setting_names + evaluator_names)}."
        )
    return (
        Settings(**{name: options[name] for name in setting_names if name in options}),
        EvaluatorOptions(**{name: options[name] for name in evaluator_names if name in options}),
    )


def compare(
    reports: Sequence[Report | PathLike] | Mapping[str, Report | PathLike],
    output_directory: PathLike | None = None,
    *,
    published: bool = False,
    pool: bool = False,
    caption: str | None = None,
) -> Comparison:
    """Compare evaluations of one benchmark in the layout of the paper's Table 2, with paired intervals.

    Args:
        reports: Reports or their directories, as a list or by run name. The first is the baseline.
        output_directory: Receives an HTML page, a JSON file, and the table as Markdown, LaTeX and CSV.
        published: Add the paper's rows, which are marked as measured on another benchmark.
        pool: Each directory contains the evaluations of several seeds, which are averaged.
        caption: The table's caption.
    """
    require_extra("evaluation", "scipy")
    if isinstance(reports, str | os.PathLike | Report):
        reports = [reports]
    if not isinstance(reports, Mapping):
        paths = [item.directory or Path("run") if isinstance(item, Report) else Path(item) for item in reports]
        reports = dict(zip(comparison.derive_run_names(paths), reports, strict=True))
    if len(reports) < (minimum_count := 1 if pool or published else 2):
        raise PoseAdapterError(f"Expected at least {minimum_count} reports to compare, got {len(reports)}.")
    read = comparison.read_pooled_report if pool else read_report
    data = comparison.compare_reports(
        {str(name): item.data if isinstance(item, Report) else read(Path(item)) for name, item in reports.items()}
    )
    result = Comparison(data, build_paper_table(data, published, caption))
    if output_directory:
        with comparison.lock_comparison_directory(directory := Path(output_directory), data):
            comparison.write_comparison(directory, data, result.table)
            write_output(directory / "table.md", result.to_markdown(), "backup")
            write_output(directory / "table.tex", result.to_latex(), "backup")
            write_output(directory / "table.csv", result.to_csv().encode("utf-8-sig"), "backup")
    return result
