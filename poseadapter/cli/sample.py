"""`poseadapter sample`."""

from __future__ import annotations  # evaluating the annotations would resolve the lazy imports

import re
from dataclasses import astuple, replace
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer

from poseadapter.cli import options as shared
from poseadapter.errors import PoseAdapterError, require_extra
lazy from poseadapter.contact_sheet import ContactSheet
lazy from poseadapter.drawing import draw_layout
lazy from poseadapter.evaluation.benchmark import read_benchmark
lazy from poseadapter.evaluation.evaluators import Evaluators
lazy from poseadapter.evaluation.options import EvaluatorOptions
lazy from poseadapter.evaluation.selection import generate_best_of_n, load_required_evaluators
lazy from poseadapter.io.files import write_unique_file
lazy from poseadapter.io.images import encode_png, open_image
lazy from poseadapter.sampling import (
    ImageRecord,
    ModelOptions,
    Settings,
    check_layout,
    create_record,
    load_pipeline,
    print_control_modes,
    read_job,
    resolve_model_paths,
    save_image,
)
lazy from poseadapter.sampling.models import is_toy_model
lazy from poseadapter.sampling.sources import compute_model_digests

app = typer.Typer()


@app.command()
@shared.expand_options
def sample(
    files: Annotated[
        list[Path], typer.Argument(help="Layout files or directories, datasets, or PNGs that PoseAdapter generated.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The output directory.")] = Path("outputs"),
    num_images: Annotated[int, typer.Option(min=1, help="Images for each layout, from consecutive seeds.")] = 1,
    overlay: Annotated[bool, typer.Option("--overlay", help="Also save each image with its layout on it.")] = False,
    contact_sheet: Annotated[bool, typer.Option("--contact-sheet", help="Also save one labelled sheet.")] = False,
    best_of: shared.BestOf = 1,
    *,
    evaluators: EvaluatorOptions,
    settings: Settings,
    options: ModelOptions,
) -> None:
    """Generate images from layouts, and print each image's path. The seed defaults to 0, or to a PNG's seed."""
    jobs = [job for path in files for job in _read_jobs(path, settings, options)]
    best_of_evaluators = _load_evaluators(best_of, [job for _, job in jobs], evaluators)
    out.mkdir(parents=True, exist_ok=True)

    sheet = ContactSheet()
    for model_options, group_iterator in groupby(jobs, key=lambda job: job[1].options):
        pipe, group = load_pipeline(model_options), list(group_iterator)
        digests = compute_model_digests(model_options)
        print_control_modes(pipe, ((job.layout, job.settings) for _, job in group))
        names = [name for name, _ in group for _ in range(num_images)]
        image_jobs = [
            (job.layout, replace(job.settings, seed=(job.settings.seed or 0) + offset))
            for _, job in group
            for offset in range(num_images)
        ]
        results = generate_best_of_n(best_of, pipe, image_jobs, best_of_evaluators)
        for name, (layout, _), (image, image_settings) in zip(names, image_jobs, results, strict=True):
            stem = re.sub(r"_seed\d+(-\d+)?$", "", name.name) + f"_seed{image_settings.seed}"
            record = create_record(pipe, layout, image_settings, model_options, model_digests=digests)
            path = save_image(image, out / name.parent, stem, record)
            typer.echo(path)
            if overlay:
                image = draw_layout(record.layout, image)
                typer.echo(write_unique_file(path.parent, f"{path.stem}_overlay", ".png", encode_png(image)))
            if contact_sheet:
                sheet.add(image, path.relative_to(out).with_suffix("").as_posix())
        del pipe, results  # two backbones may not fit in memory
    if contact_sheet:
        typer.echo(write_unique_file(out, "contact_sheet", ".png", encode_png(sheet.render())))


def _load_evaluators(count: int, jobs: list[ImageRecord], evaluator_options: EvaluatorOptions) -> Evaluators | None:
    """Load the evaluators that select the best of `count` images, or return None if `count` is 1."""
    if count == 1:
        if any(value is not None for value in astuple(evaluator_options)):
            raise PoseAdapterError("--judge, --detector, --threshold and --orientation need --best-of 2 or more.")
        return None
    require_extra("evaluation", "scipy")
    layouts, is_toy = [job.layout for job in jobs], all(is_toy_model(job.options) for job in jobs)
    return load_required_evaluators(evaluator_options, layouts, is_toy, jobs[0].options.device, "--best-of")


def _read_jobs(path: Path, settings: Settings, options: ModelOptions) -> list[tuple[Path, ImageRecord]]:
    """Read and validate the jobs at `path` without loading a model. Each is paired with its relative output path."""
    if not path.is_dir():
        return [(Path(path.stem), _validate_job(str(path), read_job(path, settings, options)))]
    jobs = []
    for case in read_benchmark(path).cases:
        # A row takes its image's shape.
        layout = case.layout if case.image is None else case.fit_layout_to_frame(square=False)
        jobs.append((Path(case.name), _validate_job(str(path / case.name), ImageRecord(layout, settings, options))))
    return jobs


def _validate_job(source: str, job: ImageRecord) -> ImageRecord:
    if job.edited:
        typer.echo(
            f"{source} is an edit of another image. It is regenerated from its layout, so it will differ.", err=True
        )
    if job.notice:
        typer.echo(f"{source} is from an earlier release, and {job.notice}. The new image may differ.", err=True)
    if job.settings.guide is not None:
        open_image(job.settings.guide)
    if not job.layout.full_prompt:
        raise PoseAdapterError(f'{source}: there is nothing to generate. Add "objects", a "background" or a "prompt".')
    resolve_model_paths(job.options)  # report a missing model without the `source` prefix
    try:
        check_layout(job.layout, job.options, job.settings.negative_prompt)
    except PoseAdapterError as error:
        raise PoseAdapterError(f"{source}: {error}") from None
    return job
