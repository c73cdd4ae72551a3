"""`poseadapter ablate`. It runs the trainer through Hydra presets, so it belongs to the CLI layer."""

import shutil
from pathlib import Path
from typing import Annotated, Any

import typer
lazy import torch

from poseadapter.errors import PoseAdapterError, require_extra
lazy from poseadapter.backbones import model_resolver
lazy from poseadapter.cli.train import compose_config, train
lazy from poseadapter.data.synthetic import write_dataset
lazy from poseadapter.demo.miniature import build_miniature
lazy from poseadapter.evaluation import ablation, comparison
lazy from poseadapter.evaluation.api import evaluate
lazy from poseadapter.evaluation.paper_table import build_paper_table
lazy from poseadapter.evaluation.tables import build_summary_table
lazy from poseadapter.io.fingerprints import compute_model_fingerprint
lazy from poseadapter.io.output_directory import lock_output_directory, write_directory_atomically, write_output
lazy from poseadapter.model.codec import PatchCodec
lazy from poseadapter.sampling import ModelOptions

app = typer.Typer()

TRAIN_SEED, TEST_SEED = 200, 201
_RESERVED_KEYS = {"experiment", "model", "output_dir", "init_from", "train.steps", "backbone.name", "backbone.train"}
# The variants differ in these keys. An override takes precedence over the presets, and would make variants identical.
_RESERVED_KEYS |= {"objective.box_weight", "objective.logit_mean", "model.local_stream", "model.global_stream"}


@app.command()
def ablate(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Output directory. A rerun with the same inputs resumes.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Training settings for every run.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="DIR", help="A text-only miniature, such as the test bed. Default: train one.")
    ] = None,
    backbone_steps: Annotated[int, typer.Option(min=1, help="Text-only steps of the shared backbone.")] = 3000,
    adapter_steps: Annotated[int, typer.Option(min=2, help="Steps of each adapter.")] = 2000,
    batch_size: Annotated[int, typer.Option(min=1, help="Samples in a step.")] = 32,
    scenes: Annotated[int, typer.Option(min=1, help="Training scenes.")] = 30_000,
    test_scenes: Annotated[int, typer.Option(min=2, help="Scenes to score each row on.")] = 200,
    seed: Annotated[int, typer.Option(min=0, max=2**31, help="Of the weights, the training and the noise.")] = 0,
    compiled: Annotated[bool, typer.Option("--compile/--no-compile", help="Compiling needs a C++ compiler.")] = True,
) -> None:
    """Repeat the paper's Table 5 in miniature, with the pose field and part tokens beside it.

    Freezes one small text-only backbone, then trains and scores each row's adapter on equal budgets.
    """
    require_extra("evaluation", "scipy")
    common_overrides = [
        f"data.root={out / 'scenes'}",
        "data.aspects=[1.0]",
        f"cache.dir={out / 'cache'}",
        f"seed={seed}",
    ]
    common_overrides += [
        f"train.batch_size={batch_size}",
        f"train.compile={compiled}",
        "validation.every=0",
        "checkpoint.keep=1",
    ]
    if reserved_overrides := [
        override for override in overrides or () if override.partition("=")[0].lstrip("+~") in _RESERVED_KEYS
    ]:
        raise PoseAdapterError(f"{reserved_overrides[0]} is set for each run by the ablation itself. Omit it.")

    def build_overrides(name: str, steps: int, *run_overrides: str) -> list[str]:
        return [
            *common_overrides,
            *(overrides or ()),
            f"output_dir={out / 'runs' / name}",
            f"train.steps={steps}",
            *run_overrides,
        ]

    backbone, preset = (model, "testbed") if model else (str(out / "backbone"), "demo")

    def build_variant_overrides(variant: ablation.Variant) -> list[str]:
        run_overrides = [
            f"experiment=[{preset},{variant.experiment}]",
            f"model={variant.model}",
            f"backbone.name={backbone}",
        ]
        if (
            variant is ablation.POSE_FIELD and not model
        ):  # the demo's preset sets neither the field's width nor its optimiser
            run_overrides += [
                "model.field_width=256",
                f"optim.muon={recipe['optim']['muon']}|field_outputs|field.layers",
            ]
        return build_overrides(
            variant.name, int(adapter_steps * variant.budget_fraction), *run_overrides, "backbone.train=false"
        )

    text_only_overrides = build_overrides(
        "text_only", backbone_steps, "experiment=[demo,no_box_loss]", f"backbone.name={out / 'untrained'}"
    )
    text_only_overrides = [
        override for override in text_only_overrides if not override.lstrip("+~").startswith("model.")
    ]
    text_only_overrides.append(
        "+model@_global_=none"
    )  # Appended, it comes after the adapter that the demo's preset sets up.
    recipe = compose_config(build_variant_overrides(ablation.FULL_METHOD)).get_recipe()
    budgets = {"backbone_steps": backbone_steps, "adapter_steps": adapter_steps, "batch_size": batch_size}
    budgets |= {"scenes": scenes, "test_scenes": test_scenes, "seed": seed}
    if model:
        del budgets["backbone_steps"]
    model_inputs = {"model": compute_model_fingerprint(model_resolver.resolve_backbone(model))} if model else {}

    with lock_output_directory(out, "ablation", {**budgets, **model_inputs, "training": recipe}):
        write_dataset(out / "scenes", scenes, TRAIN_SEED, held_out="exclude")
        write_dataset(out / "test", test_scenes, TEST_SEED)
        if not model:
            _prepare_backbone(out, text_only_overrides, seed)
        reports = {}
        for variant in ablation.VARIANTS:
            adapter = _train_if_missing(out / "runs" / variant.name / "adapter", build_variant_overrides(variant))
            reports[variant.title] = _evaluate_adapter(out, variant.name, backbone, adapter, seed)
        full_method_adapter = out / "runs" / ablation.FULL_METHOD.name / "adapter"
        reports[ablation.BACKBONE_ONLY_TITLE] = _evaluate_adapter(
            out, "backbone", backbone, full_method_adapter, seed, adapter_scale=0
        )
        result = comparison.compare_reports(reports) | {"budgets": budgets}
        comparison.write_comparison(out, result, build_paper_table(result))
        write_output(out / "ablation.md", text := ablation.format_findings(result))
    typer.echo(text, nl=False)


def _prepare_backbone(output_directory: Path, overrides: list[str], seed: int) -> None:
    """Train a new miniature backbone on text only. It reuses the demo's VAE, which was trained without layouts."""
    if not (output_directory / "untrained").exists():
        with write_directory_atomically(output_directory / "untrained") as temporary_directory:
            build_miniature(
                PatchCodec.from_pretrained(model_resolver.DEMO_DIRECTORY / "vae"), seed=seed
            ).save_pretrained(temporary_directory)
    if not (output_directory / "backbone").exists():
        trained_directory = _train_if_missing(output_directory / "runs" / "text_only" / "backbone", overrides)
        with write_directory_atomically(output_directory / "backbone") as temporary_directory:
            shutil.copytree(output_directory / "untrained", temporary_directory, dirs_exist_ok=True)
            shutil.copytree(trained_directory / "transformer", temporary_directory / "transformer", dirs_exist_ok=True)


def _train_if_missing(output_directory: Path, overrides: list[str]) -> Path:
    """Train with `overrides` unless the run's final `output_directory` exists, and return that directory."""
    if not output_directory.exists():
        typer.echo(f"Training {output_directory.parent.name}", err=True)
        torch.compiler.reset()  # Earlier rows' graphs would exhaust the recompilation limit.
        if signal := train(overrides).signal:
            raise typer.Exit(128 + signal)
    return output_directory


def _evaluate_adapter(
    output_directory: Path, name: str, backbone: str, adapter: Path, seed: int, adapter_scale: float = 1
) -> Any:
    options, report_directory = ModelOptions(model=backbone, adapter=str(adapter)), output_directory / "scores" / name
    report: Any = evaluate(options, output_directory / "test", report_directory, seed=seed, adapter_scale=adapter_scale)
    typer.echo(build_summary_table("", {name: report.data["overall"]}, ("miou", "acc_22_5")), err=True)
    return report.data
