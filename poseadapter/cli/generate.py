"""`poseadapter dataset generate`."""

from __future__ import annotations  # Evaluating annotations would trigger the lazy imports.

from pathlib import Path
from typing import Annotated

import typer

from poseadapter.cli import options as shared
from poseadapter.cli.sources import OutOption, parse_comma_list, print_build_report
from poseadapter.errors import PoseAdapterError, require_extra
lazy from poseadapter.dataset_generation import subjects
lazy from poseadapter.dataset_generation.job import GenerationJob
lazy from poseadapter.dataset_generation.run import generate_dataset
lazy from poseadapter.dataset_generation.scenes import SceneSampler
lazy from poseadapter.evaluation.options import EvaluatorOptions
lazy from poseadapter.sampling import ModelOptions, Settings
lazy from poseadapter.sampling.models import is_toy_model

app = typer.Typer()


@app.command()
@shared.expand_options
def generate(
    out: OutOption,
    categories: Annotated[str, typer.Option(metavar="A,B", help='What to generate, such as "car, chair".')] = "",
    captions: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A text file with an object's caption on each line.")
    ] = None,
    meshes: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A directory of meshes, named by category.")
    ] = None,
    count: Annotated[
        int, typer.Option(min=1, max=1_000_000, help="Number of scenes. Increase it later to add more.")
    ] = 1000,
    attempts: Annotated[int, typer.Option(min=1, max=100, help="Maximum attempts per scene.")] = 3,
    min_objects: Annotated[int, typer.Option(help="Minimum objects per scene.")] = 1,
    max_objects: Annotated[int, typer.Option(help="Maximum objects per scene, up to 8, or 4 on a toy model.")] = 3,
    background: Annotated[
        list[str] | None, typer.Option(help='A setting, such as "in a warehouse". Repeatable. Default: by category.')
    ] = None,
    resolution: Annotated[
        int | None, typer.Option(min=16, max=4096, help="The side of the square images. Default: the model's.")
    ] = None,
    batch_size: Annotated[int, typer.Option(min=1, max=1024, help="Images in one pass of the model.")] = 4,
    *,
    evaluators: EvaluatorOptions,
    settings: Settings,
    options: ModelOptions,
) -> None:
    """Generate a labelled dataset from random layouts, and keep the images that the evaluators confirm."""
    require_extra("evaluation", "scipy")
    subject_list = [
        *subjects.from_categories(parse_comma_list(categories)),
        *(subjects.from_captions(captions) if captions else []),
        *(subjects.from_meshes(meshes) if meshes else []),
    ]
    if not subject_list:
        raise PoseAdapterError('No subjects. Pass --categories "car, chair", --captions FILE or --meshes DIR.')
    scenes = SceneSampler(
        subject_list, settings.seed or 0, min_objects, max_objects, background or (), is_toy_model(options), resolution
    )
    job = GenerationJob(scenes, count, out, attempts, batch_size)
    if stats := generate_dataset(job, options, settings, evaluators):
        print_build_report(stats, out)
