"""`poseadapter serve` and `poseadapter studio`: the HTTP API, without and with the studio page."""

from __future__ import annotations  # evaluating annotations would trigger the lazy imports

from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer
lazy from fastapi import FastAPI

from poseadapter.cli import plan
from poseadapter.cli.options import expand_options
from poseadapter.cli.review import Port
from poseadapter.errors import PoseAdapterError
lazy from poseadapter.planner import PlannerOptions
lazy from poseadapter.sampling import ModelOptions, load_pipeline
lazy from poseadapter.web.api.routes import create_api_app
lazy from poseadapter.web.api.service import ModelService
lazy from poseadapter.web.server import run_until_interrupted, serve_in_background
lazy from poseadapter.web.studio.app import create_studio_app

app = typer.Typer()

Detector = Annotated[
    str | None,
    typer.Option(metavar="ID|DIR|toys", help="The object detector. Default: Grounding DINO, or toys on the demo."),
]
Orientation = Annotated[
    str | None, typer.Option(metavar="ID|PATH|none", help="The orientation estimator. Default: Orient Anything.")
]


@app.command()
@expand_options
def studio(
    options: ModelOptions,
    port: Port = 7860,
    out: Annotated[Path, typer.Option(help="The output directory for all images.")] = Path("outputs/studio"),
    llm: plan.Llm = None,
    server: plan.Server = None,
    timeout: plan.Timeout = 300,
    detector: Detector = None,
    orientation: Orientation = None,
) -> None:
    """Pose a scene by dragging, in the browser."""
    service = _create_service(options, llm, server, timeout, detector, orientation)
    out.mkdir(parents=True, exist_ok=True)
    _run_server(create_studio_app(service, out), service, port, "Open that URL in a browser. Ctrl-C stops the studio.")


@app.command()
@expand_options
def serve(
    options: ModelOptions,
    port: Port = 7861,
    no_model: Annotated[
        bool, typer.Option("--no-model", help="Load no model, and serve only uploads, exports and guide previews.")
    ] = False,
    llm: plan.Llm = None,
    server: plan.Server = None,
    timeout: plan.Timeout = 300,
    detector: Detector = None,
    orientation: Orientation = None,
) -> None:
    """Generate over HTTP: POST a layout to /api/generate, which returns a PNG."""
    if no_model and options != ModelOptions():
        raise PoseAdapterError("--no-model cannot be combined with a model option, such as --model or --adapter.")
    service = _create_service(options, llm, server, timeout, detector, orientation, has_model=not no_model)
    usage_hint = "Open that URL in a browser for the API's reference. Ctrl-C stops the server."
    with TemporaryDirectory(prefix="poseadapter-uploads-") as upload_directory:
        _run_server(create_api_app(service, Path(upload_directory)), service, port, usage_hint)


def _create_service(
    options: ModelOptions,
    llm: str | None,
    server: str | None,
    timeout: float,
    detector: str | None,
    orientation: str | None,
    has_model: bool = True,
) -> ModelService:
    detector_options: dict[str, str | None] = {"detector": detector} if detector else {}
    if orientation:
        detector_options["orientation"] = None if orientation.lower() == "none" else orientation
    planner_options = PlannerOptions(llm, server, timeout, "cpu" if options.offload else options.device)
    return ModelService(options, planner_options, detector_options, has_model)


def _run_server(web_app: FastAPI, service: ModelService, port: int, usage_hint: str) -> None:
    """Start the server, then load the pipeline. Requests that need the pipeline block until it has loaded."""
    with serve_in_background(web_app, port) as url, closing(service), run_until_interrupted():
        typer.echo(url)
        typer.echo(usage_hint, err=True)
        if service.has_model:
            service.start(load_pipeline(service.options))
