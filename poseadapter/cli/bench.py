"""`poseadapter bench`."""

from dataclasses import replace
from fnmatch import fnmatch
from tempfile import TemporaryDirectory
from typing import Annotated, Literal

import typer

from poseadapter.backbones.families import DEFAULT_FAMILY
from poseadapter.cli import options as shared
from poseadapter.cli.train import compose_config
lazy from poseadapter.backbones.limits import check_size
lazy from poseadapter.backbones.model_resolver import find_model
lazy from poseadapter.bench import suite
lazy from poseadapter.bench.sampling import CNOCS, CONTROLNET, Workload
lazy from poseadapter.bench.training import Presets
lazy from poseadapter.devices import choose_device, choose_dtype
lazy from poseadapter.pipeline import PoseAdapterPipeline

app = typer.Typer()


@app.command()
def bench(
    task: Annotated[
        Literal["all", "sampling", "training", "flops"], typer.Option(help="Time sampling or training, or count FLOPs.")
    ] = "all",
    family: Annotated[Literal["sd3", "flux2", "z-image"], typer.Option(help="The model family.")] = DEFAULT_FAMILY,  # type: ignore[assignment]
    size: Annotated[
        Literal["full", "medium", "small", "tiny"],
        typer.Option(help="Full, or medium, is the shape of SD3.5 Medium, klein 4B or Z-Image."),
    ] = "full",
    model: Annotated[str | None, typer.Option(metavar="ID_OR_DIR", help="Use real weights, not random ones.")] = None,
    resolution: Annotated[int, typer.Option(min=16, help="The image's side.")] = 512,
    steps: Annotated[int, typer.Option(min=1, help="Denoising steps.")] = 28,
    objects: Annotated[int, typer.Option(min=1, max=64, help="Objects in the layout.")] = 4,
    batch: Annotated[int, typer.Option(min=1, help="Images per call, and samples per training step.")] = 1,
    repeats: Annotated[int, typer.Option(min=1, help="Timed runs of each case.")] = 3,
    only: Annotated[
        str, typer.Option(metavar="KEYS", help="Cases to compare with diffusers, such as 'adapter*,taylorseer'.")
    ] = "*",
    controlnet: Annotated[bool, typer.Option(help="Also time the ControlNet route and its baselines, on SD3.")] = True,
    compile: Annotated[bool | None, typer.Option(help="Compile PoseAdapter's blocks. Default: on CUDA.")] = None,
    fp8: shared.Fp8 = False,
    cpu_time: Annotated[bool, typer.Option("--cpu-time", help="Measure CPU time, for a busy machine.")] = False,
    device: shared.Device = None,
    dtype: shared.Dtype = None,
    no_t5: shared.NoT5 = False,
) -> None:
    """Benchmark PoseAdapter against stock diffusers, and print the results as Markdown tables."""
    check_size((resolution, resolution), 16, 96)

    def is_selected(key: str) -> bool:
        return any(fnmatch(key, name.strip()) for name in only.split(",")) and (
            controlnet or not key.startswith((CONTROLNET, CNOCS))
        )

    torch_device, workload = choose_device(device), Workload(resolution, steps, objects, batch)
    compiled = fp8 or (torch_device.type == "cuda" if compile is None else compile)
    family_name = PoseAdapterPipeline.read_metadata(find_model(model)).family.name if model else family
    size = "full" if size == "medium" else size
    setup = suite.BenchmarkSetup(
        torch_device, choose_dtype(torch_device, dtype), size, model, not no_t5, compiled, family_name, fp8, cpu_time
    )
    if task in ("all", "sampling"):
        typer.echo("\n\n".join(suite.time_sampling(setup, workload, repeats, is_selected)) + "\n")
    if task == "flops" or (task == "all" and size == "full" and not model):
        typer.echo(
            suite.format_flops_table(setup, workload, suite.count_sampling_flops(setup, workload, is_selected)) + "\n"
        )
    if task in ("all", "training"):
        with TemporaryDirectory() as temporary_directory:
            config = compose_training_presets(temporary_directory, batch, torch_device.type)
            typer.echo("\n\n".join(suite.time_training(replace(setup, fp8=False), workload, repeats, config)) + "\n")


def compose_training_presets(output_directory: str, batch_size: int, device: str) -> Presets:
    """Compose each training preset for timing, with `output_directory`, `batch_size` and the `device` type."""
    settings = [
        f"output_dir={output_directory}",
        "data.synthetic=1",
        f"train.batch_size={batch_size}",
        "log.trackers=[]",
    ]
    settings += ["validation.holdout=0", "device=cpu" if device == "cpu" else "device=auto"]
    return Presets(*(compose_config([f"experiment={name}", *settings]) for name in Presets._fields))
