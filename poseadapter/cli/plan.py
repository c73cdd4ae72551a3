"""`poseadapter plan`."""

from pathlib import Path
from typing import Annotated

import typer

from poseadapter.cli import options
from poseadapter.errors import PoseAdapterError
lazy from poseadapter import planner
lazy from poseadapter.io.files import write_unique_file
lazy from poseadapter.planner import batch

app = typer.Typer()

Llm = Annotated[
    str | None,
    typer.Option(
        "--llm",
        metavar="ID_OR_DIR",
        help="The chat model that plans, or its name on --server. Default: Qwen/Qwen2.5-1.5B-Instruct (3 GB).",
    ),
]
Server = Annotated[
    str | None,
    typer.Option(
        "--server",
        metavar="URL",
        help="An OpenAI-compatible server, such as http://localhost:8000/v1. Its key is read from POSEADAPTER_API_KEY.",
    ),
]
Timeout = Annotated[float, typer.Option("--timeout", help="Seconds to wait for each of the language model's replies.")]


@app.command()
def plan(
    instruction: Annotated[str | None, typer.Argument(help='Such as "two chairs facing each other".')] = None,
    source: Annotated[
        Path | None, typer.Option("--from", metavar="FILE", help="Plan each line of this text file.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(help="A new file, instead of stdout. With --from, a directory (default: outputs/plans)."),
    ] = None,
    for_demo: Annotated[
        bool, typer.Option("--for-demo", help="Restrict plans to what the bundled demo can generate.")
    ] = False,
    llm: Llm = None,
    server: Server = None,
    timeout: Timeout = 300,
    device: options.Device = None,
) -> None:
    """Generate a layout from an instruction with a language model."""
    planner_options = planner.PlannerOptions(llm, server, timeout, device)
    limits = planner.Limits.from_demo() if for_demo else planner.Limits()
    if instruction is not None and source is None:
        planner.check_instruction(instruction)
        if out and out.exists():
            raise PoseAdapterError(f"{out} already exists. Name a new file.")
        text = planner.plan(instruction, planner.load_llm(planner_options), limits).to_json()
        typer.echo(write_unique_file(out.parent, out.stem, out.suffix, text.encode()) if out else text.rstrip())
    elif source is not None and instruction is None:
        instructions, failure_count = batch.read_instructions(source), 0
        output_directory = out or Path("outputs/plans")
        for result in batch.plan_instructions(
            instructions, output_directory, planner_options.name, lambda: planner.load_llm(planner_options), limits
        ):
            failed = isinstance(result, planner.PlanError)
            failure_count += failed
            typer.echo(result, err=failed)
        if failure_count:
            raise PoseAdapterError(
                f"{failure_count} of {len(instructions)} lines have no layout. Run it again to retry those."
            )
    else:
        raise PoseAdapterError('Give one instruction, such as "two chairs facing each other", or --from FILE.')
