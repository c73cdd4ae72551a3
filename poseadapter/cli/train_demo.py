"""`poseadapter train-demo`."""

from pathlib import Path
from typing import Annotated

import typer

from poseadapter.cli.train import train
lazy from poseadapter.demo import recipe
lazy from poseadapter.io.output_directory import lock_output_directory, write_directory_atomically

app = typer.Typer()


@app.command("train-demo")
def train_demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The output directory. Rerun the command to resume.")],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", show_default=False)] = None,
    scenes: Annotated[int, typer.Option(min=1, help="Scenes to render.")] = 80_000,
    decoder_steps: Annotated[int, typer.Option(min=1, help="Steps in each of the decoder's two stages.")] = 4000,
) -> None:
    """Train the bundled miniature from scratch, and print its directory. Overrides apply to both training stages."""
    with lock_output_directory(out, "demo", {"scenes": scenes, "decoder_steps": decoder_steps}):
        data, untrained, decoder, weights = (out / name for name in ("scenes", "untrained", "decoder", "weights"))
        recipe.write_scenes(data, scenes)
        if not untrained.exists():
            with write_directory_atomically(untrained) as directory:
                recipe.write_untrained_model(directory)
        if not decoder.exists():
            with write_directory_atomically(decoder) as directory:
                recipe.write_decoder(untrained, directory, decoder_steps)
        recipe.write_empty_scenes(out / "empty")

        def run_stage(name: str, *settings: str) -> Path:
            path_settings = f"backbone.name={untrained}", f"data.root={data}", f"cache.dir={out / 'cache'}"
            outcome = train(
                [f"experiment={name}", f"output_dir={out / name}", *path_settings, *settings, *(overrides or [])]
            )
            if outcome.signal:
                raise typer.Exit(128 + outcome.signal)
            return outcome.output_directory

        first_adapter = run_stage("demo", "train.steps=6000", "optim.decay_fraction=0")
        empty = f"+data.sources.empty.root={out / 'empty'}", "+data.sources.empty.weight=0.03"
        final_adapter = run_stage("demo_finish", f"init_from={first_adapter}", *empty)
        if not (fine_tuned_decoder := out / "polished").exists():
            with write_directory_atomically(fine_tuned_decoder) as directory:
                recipe.write_fine_tuned_decoder(untrained, decoder, final_adapter, directory, decoder_steps)
        with write_directory_atomically(weights) as directory:
            recipe.export_demo(untrained, fine_tuned_decoder, final_adapter, directory)
    typer.echo(weights)
