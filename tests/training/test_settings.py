import json
from pathlib import Path

import pytest

from poseadapter.cli.train import compose_config, get_config_directory
from poseadapter.errors import PoseAdapterError


def test_the_defaults_are_the_papers_recipe(make_config):
    config = make_config()
    assert config.backbone.name == "stabilityai/stable-diffusion-3.5-medium" and not config.backbone.train
    assert (config.data.resolution, config.train.epochs, config.train.batch_size) == (512, 60, 24)
    assert (config.optim.lr.encoder, config.optim.lr.adapter, config.optim.lr.gates) == (3e-5, 1.5e-5, 1e-3)
    assert config.objective.model_dump() == {"box_weight": 3, "logit_mean": 1, "logit_std": 1, "loss": None}
    assert config.model == {"part_grid": 1, "gate_init": 0, "local_stream": True, "global_stream": True}
    assert min(config.dropout.prompt, config.dropout.captions, config.dropout.everything) > 0


@pytest.mark.parametrize(
    ("preset", "equivalent_overrides"),
    [
        ("paper", []),
        ("no_box_loss", ["objective.box_weight=1"]),
        ("no_t_shift", ["objective.logit_mean=0"]),
        ("no_box_loss_no_t_shift", ["objective.box_weight=1", "objective.logit_mean=0"]),
        ("global_only", ["model.local_stream=false"]),
        ("local_only", ["model.global_stream=false"]),
        ("single_24gb", []),
        ("large", []),
    ],
)
def test_preset_matches_equivalent_overrides(make_config, preset, equivalent_overrides):
    assert make_config(f"experiment={preset}").get_recipe() == make_config(*equivalent_overrides).get_recipe()


@pytest.mark.parametrize("preset", sorted(path.stem for path in get_config_directory().glob("experiment/*.yaml")))
def test_every_preset_can_be_shown(cli, preset):
    result = cli("train", "--show", f"experiment={preset}", "output_dir=o", "data.root=d", "init_from=a")
    assert json.loads(result.stdout)["output_dir"] == "o"


@pytest.mark.parametrize("path", ["photos (1)", "josé", "2027_01_03", "1e3", "a,b", "it's", "${HOME}", "x=y", "true"])
def test_paths_are_parsed_literally(path):
    keys = ["output_dir", "data.root", "+data.sources.custom.root", "validation.root", "cache.dir", "init_from"]
    config = compose_config([f"{key}={path}" for key in keys])
    paths = [config.output_dir, config.data.root, config.data.sources["custom"].root, config.validation.root]
    assert {*paths, config.cache.dir} == {Path(path)}
    assert config.init_from == path


def test_paths_support_inner_quotes_and_tilde():
    config = compose_config(['output_dir="my run"', "data.root=~/photos"])
    assert (config.output_dir, config.data.root) == (Path("my run"), Path.home() / "photos")


def compose_user_preset(directory, content):
    (directory / "experiment").mkdir()
    (directory / "experiment/custom.yaml").write_bytes(content)
    return compose_config(["experiment=custom", "output_dir=o", "data.root=d"], directory)


@pytest.mark.parametrize("header", ["", "# @package _global_\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_user_preset_extends_builtin(tmp_path, header, encoding):
    config = compose_user_preset(tmp_path, f"{header}defaults: [no_t_shift]\r\nseed: 7  # josé's\r\n".encode(encoding))
    assert (config.seed, config.objective.logit_mean) == (7, 0)


@pytest.mark.parametrize("suffix", ["yaml", "yml"])
def test_user_preset_overrides_builtin_of_same_name(tmp_path, suffix):
    def compose_with_override(preset, content):
        (tmp_path / "experiment").mkdir(exist_ok=True)
        (tmp_path / f"experiment/no_t_shift.{suffix}").write_text(content)
        config = compose_config([f"experiment={preset}", "output_dir=o", "data.root=d"], tmp_path)
        return config.seed, config.objective.logit_mean

    assert compose_with_override("no_t_shift", "seed: 7") == (7, 1)
    assert compose_with_override("no_t_shift", "defaults: [no_t_shift, _self_]\nseed: 7") == (7, 0)
    assert compose_with_override("no_box_loss_no_t_shift", "seed: 7") == (0, 0)


def test_config_dir_does_not_change_builtin_presets(tmp_path):
    compose_user_preset(tmp_path, b"seed: 7")
    for preset in (get_config_directory() / "experiment").glob("*.yaml"):
        overrides = [f"experiment={preset.stem}", "output_dir=o", "data.root=d", "init_from=demo"]
        assert compose_config(overrides, tmp_path) == compose_config(overrides)


def test_config_dir_without_presets_is_rejected(tmp_path):
    (tmp_path / "finetune.yaml").write_text("seed: 7")
    with pytest.raises(PoseAdapterError, match="contains no presets"):
        compose_config(["experiment=finetune"], tmp_path)


@pytest.mark.parametrize("content", [b"train:\n\tsteps: 3\n", b"seed: 1\nseed: 2\n", b"seed: 1  # jos\xe9\n"])
def test_malformed_preset_error_includes_path(tmp_path, content):
    with pytest.raises(PoseAdapterError) as error:
        compose_user_preset(tmp_path, content)
    assert str(tmp_path / "experiment/custom.yaml") in str(error.value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["output_dir="], "output_dir is not set"),
        (["data.root=null"], "data.root=DIR"),
        (["train.batch=3"], "train.batch"),
        (["train.batch_size=0"], "train.batch_size=0"),
        (["data.resolution=500"], "multiple of 16"),
        (["dropout.prompt=10"], "dropout.prompt=10"),
        (["optim.muon=("], "optim.muon"),
        (["experiment=papr"], "single_24gb"),
        (["experiment=finetune"], "init_from=DIR"),
        (["model=none"], "nothing to train"),
        (["data.random_crop=0.8"], "cache.latents=false"),
        (["photos"], "key=value"),
    ],
)
def test_invalid_setting_error_names_key(make_config, overrides, message):
    with pytest.raises(PoseAdapterError, match=message):
        make_config(*overrides)


def test_model_none_overrides_preset(make_config):
    assert make_config("experiment=demo", "model=none").model is None
