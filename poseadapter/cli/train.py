"""`poseadapter train`, which Hydra configures. `accelerate launch -m poseadapter.cli.train` runs it too."""

import logging
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer
lazy import hydra
lazy from hydra.errors import HydraException
lazy from omegaconf import OmegaConf
lazy from omegaconf.errors import OmegaConfBaseException
lazy from tqdm.contrib.logging import logging_redirect_tqdm
lazy from yaml import YAMLError

from poseadapter.cli.runner import create_root_group, run_app
from poseadapter.errors import PoseAdapterError
from poseadapter.io.files import read_text
lazy from poseadapter.training.config import TrainConfig
lazy from poseadapter.training.loop import TrainingResult
lazy from poseadapter.training.run import run_training

app = typer.Typer()

# Hydra's grammar rejects `photos (1)` and `josé`, and reads `2027_01_03` as a number. These keys bypass it.
_LITERAL_OVERRIDE = re.compile(
    r"\+*(output_dir|init_from|backbone\.name|cache\.dir|optim\.muon|model\._target_|[\w.-]+\.root)=(.*)", re.DOTALL
)
_GLOBAL_PACKAGE_HEADER = "# @package _global_\n"


def get_config_directory() -> Path:
    """Return the directory of the built-in configs: inside the package in a wheel, next to it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def compose_config(overrides: Sequence[str], config_dir: Path | None = None) -> TrainConfig:
    """Compose and validate a config from `key=value` `overrides`. `config_dir` may contain user presets."""
    if malformed := [override for override in overrides if "=" not in override and not override.startswith("~")]:
        raise PoseAdapterError(f'"{malformed[0]}" is not a setting. Write key=value, and quote a path that has spaces.')
    literal_overrides = {match[1]: match[2] for match in map(_LITERAL_OVERRIDE.fullmatch, overrides) if match}
    parsed = [override for override in overrides if not _LITERAL_OVERRIDE.fullmatch(override)]
    settings = _compose_hydra_settings(parsed, config_dir)
    if "model=none" in overrides:  # a preset's model settings are merged later and would re-enable the adapter
        settings["model"] = None
    for key, text in literal_overrides.items():
        *parents, name = key.split(".")
        section = settings
        for parent in parents:
            section = section.setdefault(parent, {})
            if not isinstance(section, dict):
                raise PoseAdapterError(f"{key} is not a setting.")
        section[name] = _parse_literal(text)
    if settings["init_from"] == "???":
        raise PoseAdapterError('This preset starts from an adapter. Add init_from=DIR, a hub id, or "demo".')
    return TrainConfig.parse(settings)


def _compose_hydra_settings(overrides: list[str], config_dir: Path | None) -> Any:
    with TemporaryDirectory() as staging_directory:
        try:
            if config_dir:
                _stage_presets(config_dir, Path(staging_directory))
            with hydra.initialize_config_dir(
                staging_directory if config_dir else str(get_config_directory()), version_base="1.3"
            ):
                return OmegaConf.to_container(hydra.compose("train", overrides), resolve=True)
        except (HydraException, OmegaConfBaseException, YAMLError) as error:
            reason = str(error).replace(staging_directory, str(config_dir)).split("Config search path")[0].strip()
            hint = f"The settings are listed in {get_config_directory() / 'train.yaml'}."
            raise PoseAdapterError(f"{reason or error.__cause__}\n{hint}") from None


def _stage_presets(config_dir: Path, staging_directory: Path) -> None:
    """Merge the presets of `config_dir` and the built-in ones into `staging_directory`. User presets take priority.

    Built-in presets move to `experiment/builtin`, so that they still extend each other and not a user preset.
    """
    user_presets = sorted(config_dir.glob("experiment/[!.]*.y*ml"), reverse=True)  # NAME.yaml is written after NAME.yml
    if not user_presets:
        raise PoseAdapterError(f"{config_dir} contains no presets. Save each as {config_dir / 'experiment/NAME.yaml'}.")
    shutil.copytree(
        get_config_directory(), staging_directory, ignore=shutil.ignore_patterns("experiment"), dirs_exist_ok=True
    )
    builtin = shutil.copytree(get_config_directory() / "experiment", staging_directory / "experiment/builtin")
    for path in builtin.glob("*.yaml"):
        (builtin.parent / path.name).write_text(f"{_GLOBAL_PACKAGE_HEADER}defaults: [builtin/{path.stem}]\n")
    for path in user_presets:
        text, staged_path = read_text(path), builtin.parent / f"{path.stem}.yaml"
        header = (
            "" if "@package" in text else _GLOBAL_PACKAGE_HEADER
        )  # without it, Hydra nests the keys under `experiment`
        staged_path.write_bytes((header + text).encode())
        if (builtin / staged_path.name).exists():  # a preset that extends its own name refers to the built-in one
            preset: Any = OmegaConf.load(staged_path)
            if "defaults" in preset and path.stem in preset.defaults:
                preset.defaults[preset.defaults.index(path.stem)] = f"builtin/{path.stem}"
                staged_path.write_bytes((_GLOBAL_PACKAGE_HEADER + OmegaConf.to_yaml(preset)).encode())


def _parse_literal(text: str) -> str | None:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":  # Hydra's inner quoting
        return text[1:-1]
    # A shell does not expand the tilde in `data.root=~/photos`.
    return None if text in ("", "null") else str(Path.home()) + text[1:] if text.startswith("~/") else text


def train(overrides: Sequence[str], config_dir: Path | None = None) -> TrainingResult:
    """Train or resume the run that `overrides` and `config_dir` describe. Progress is logged to stderr."""
    config = compose_config(overrides, config_dir)

    logger, handler = logging.getLogger("poseadapter.training"), logging.StreamHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        with logging_redirect_tqdm([logger]):
            return run_training(config)
    finally:
        logger.removeHandler(handler)


@app.command("train")
def train_command(
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", show_default=False)] = None,
    config_dir: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="A directory of experiment/NAME.yaml presets.")
    ] = None,
    show: Annotated[bool, typer.Option("--show", help="Print the settings and exit.")] = False,
) -> None:
    """Train an adapter, or resume its run.

    \b
    poseadapter train data.root=DIR output_dir=DIR [experiment=NAME] [key=value ...]
    poseadapter train experiment=debug output_dir=outputs/debug

    The defaults are the paper's recipe. Presets: paper, quick, testbed, debug, finetune, single_24gb, large, demo,
    no_box_loss, no_t_shift, no_box_loss_no_t_shift, global_only and local_only. For several GPUs, run it as
    `accelerate launch -m poseadapter.cli.train`. It prints the path of the finished adapter.
    """
    if show:
        typer.echo(compose_config(overrides or [], config_dir).model_dump_json(indent=2))
        return
    result = train(overrides or [], config_dir)
    if result.signal:
        raise typer.Exit(128 + result.signal)
    if result.is_main:
        typer.echo(result.output_directory)


if __name__ == "__main__":
    run_app(create_root_group(app), "train")
