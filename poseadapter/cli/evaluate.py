"""`poseadapter evaluate` and `poseadapter compare`."""

from __future__ import annotations  # evaluating annotations would trigger the lazy imports

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer

from poseadapter.cli import options as shared
from poseadapter.errors import PoseAdapterError
lazy from poseadapter.evaluation import api
lazy from poseadapter.evaluation.options import EvaluatorOptions
lazy from poseadapter.sampling import ModelOptions, Settings

app = typer.Typer()


@app.command()
@shared.expand_options
def evaluate(
    dataset: Annotated[Path, typer.Argument(help="A dataset, or a directory of layout files.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Output directory. A rerun with the same inputs resumes.")],
    images: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Score these images, matched by file name. Generate none.")
    ] = None,
    ceiling: Annotated[
        bool, typer.Option("--ceiling", help="Score the ground-truth images, to measure the evaluators' upper bound.")
    ] = False,
    frame: Annotated[
        Literal["square", "native"] | None,
        typer.Option(
            help="Centre a non-square layout in a square image (the default when generating), or keep its shape."
        ),
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Use only the first layouts.")] = None,
    clip: Annotated[str | None, typer.Option(metavar="ID|DIR|none", help="Default for photos: CLIP ViT-B/32.")] = None,
    inception: Annotated[
        str | None, typer.Option(metavar="standard|FILE|none", help="FID's weights. Default for photos: standard.")
    ] = None,
    reference: Annotated[
        Path | None, typer.Option(metavar="DIR", help="FID's reference images. Default: the dataset's images.")
    ] = None,
    ratings: Annotated[
        list[Path] | None, typer.Option(metavar="DIR", help="Add the results of `poseadapter rate`. Repeatable.")
    ] = None,
    describe_layout: Annotated[
        bool,
        typer.Option(
            "--describe-layout", help="Describe each layout in its prompt, as the paper does for SceneDesigner."
        ),
    ] = False,
    best_of: shared.BestOf = 1,
    *,
    evaluators: EvaluatorOptions,
    settings: Settings,
    options: ModelOptions,
) -> None:
    """Generate a benchmark's layouts and score the images, as the paper's Table 2 does."""
    device, model_options = options.device, replace(options, device=None)
    if ceiling and images:
        raise PoseAdapterError("--ceiling scores the dataset's images as they are. Omit --images.")
    if (ceiling or images) and model_options != ModelOptions():
        raise PoseAdapterError("--images and --ceiling generate nothing. Omit the model and sampling options.")
    report = api.evaluate(
        None if ceiling else images or model_options,
        dataset,
        out,
        limit=limit,
        frame=frame,
        describe_layout=describe_layout,
        best_of=best_of,
        reference=reference,
        ratings=ratings or (),
        device=device,
        **vars(settings),
        **vars(replace(evaluators, clip=clip, inception=inception)),
    )
    if report:
        typer.echo(report)
        typer.echo(f"The full report is {out / 'report.html'}", err=True)


@app.command()
def compare(
    reports: Annotated[list[Path], typer.Argument(help="Output directories of `evaluate`. The first is the baseline.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also write a page, a JSON file and each format here.")
    ] = None,
    output_format: Annotated[
        Literal["markdown", "latex", "csv"], typer.Option("--format", help="The format of the printed table.")
    ] = "markdown",
    published: Annotated[
        bool, typer.Option("--published", help="Add the paper's rows, which were measured on another benchmark.")
    ] = False,
    caption: Annotated[str | None, typer.Option(metavar="TEXT", help="The table's caption, as plain text.")] = None,
    pool: Annotated[
        bool, typer.Option("--pool", help="Each directory contains the evaluations of several seeds. Average them.")
    ] = False,
) -> None:
    """Compare evaluations of one benchmark in the layout of the paper's Table 2, with paired intervals."""
    result = api.compare(reports, out, published=published, pool=pool, caption=caption)
    if out:
        typer.echo(f"The full comparison is {out / 'comparison.html'}", err=True)
    formatters = {"markdown": result.to_markdown, "latex": result.to_latex, "csv": result.to_csv}
    typer.echo(formatters[output_format](), nl=False)
