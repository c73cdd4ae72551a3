"""Evaluation with real model classes: sampling, CLIP, FID, DETR and the ablation."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import CLIPConfig, CLIPImageProcessor, CLIPModel, CLIPProcessor

from poseadapter.backbones.model_resolver import DEMO_ADAPTER
from poseadapter.backbones.random_parts import build_clip_tokenizer
from poseadapter.data.synthetic import write_dataset
from poseadapter.demo.miniature import VOCABULARY
from poseadapter.evaluation import ablation, selection
from poseadapter.evaluation.clip import ClipScorer
from poseadapter.model import PoseAdapterModel
from poseadapter.sampling import read_record

DISABLE_MODEL_OPTIONS = ["--orientation", "none", "--clip", "none", "--inception", "none"]


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("scenes"), 3, seed=5, min_objects=2, max_objects=2)


@pytest.fixture(scope="module")
def clip_directory(tmp_path_factory):
    directory, tokenizer = tmp_path_factory.mktemp("clip"), build_clip_tokenizer(VOCABULARY, 77)
    encoder_config = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {
        "vocab_size": len(tokenizer),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    torch.manual_seed(0)
    config = CLIPConfig(
        text_config=encoder_config | text, vision_config=encoder_config | {"image_size": 32, "patch_size": 8}
    )
    CLIPModel(config).save_pretrained(directory)
    CLIPProcessor(CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32), tokenizer).save_pretrained(directory)
    return directory


def load_report(directory):
    return json.loads((directory / "report.json").read_text())


def test_sampling_resumes_and_rejects_retrained_adapter(cli, dataset_directory, tmp_path, monkeypatch):
    adapter, output_directory = shutil.copytree(DEMO_ADAPTER, tmp_path / "adapter"), tmp_path / "out"
    command = [
        "evaluate",
        dataset_directory,
        "--out",
        output_directory,
        "--adapter",
        adapter,
        "--model",
        "demo",
        "--seed",
        7,
        "--steps",
        2,
    ]
    assert cli(*command).exit_code == 0
    first_report, image_paths = load_report(output_directory), sorted((output_directory / "pictures").rglob("*.png"))
    assert [read_record(image).settings.seed for image in image_paths] == [7, 8, 9]
    assert (
        first_report["source"]["seed"],
        first_report["source"]["steps"],
        first_report["source"]["adapter_scale"],
    ) == (7, 2, 1)
    assert str(tmp_path) not in json.dumps(first_report)

    content, calls, generate_images = image_paths[1].read_bytes(), [], selection.generate_images
    image_paths[1].write_bytes(b"")
    monkeypatch.setattr(
        selection, "generate_images", lambda pipe, jobs: generate_images(pipe, (calls.append(1) or job for job in jobs))
    )
    cli(*command)
    assert (len(calls), image_paths[1].read_bytes(), load_report(output_directory)) == (1, content, first_report)

    assert "adapter_scale was 1.0" in cli(*command, "--adapter-scale", 0).stderr
    retrained = PoseAdapterModel.from_pretrained(DEMO_ADAPTER).requires_grad_(False)
    next(retrained.parameters()).add_(0.5)
    shutil.rmtree(adapter)
    retrained.save_pretrained(adapter)
    assert "weights was" in cli(*command).stderr
    assert load_report(output_directory) == first_report


def test_clip_equals_cosine_and_accepts_long_text_and_narrow_crops(clip_directory):
    scorer, image = ClipScorer(str(clip_directory), "cpu"), Image.radial_gradient("L").convert("RGB")
    cosines = scorer.compute_similarities([image, Image.new("RGB", (90, 3))], ["a red truck", "a duck " * 100])
    model, processor = CLIPModel.from_pretrained(clip_directory), CLIPProcessor.from_pretrained(clip_directory)
    image_embeddings = model.get_image_features(**processor(images=image, return_tensors="pt")).pooler_output
    text_embeddings = model.get_text_features(**processor(text="a red truck", return_tensors="pt")).pooler_output
    assert cosines[0, 0] == pytest.approx(torch.cosine_similarity(image_embeddings, text_embeddings).item(), abs=1e-5)
    assert np.isfinite(cosines).all()


def test_clip_input_includes_edges_of_elongated_crop(clip_directory):
    plain, marked = Image.new("RGB", (90, 20)), Image.new("RGB", (90, 20))
    marked.paste("white", (0, 0, 20, 20))
    cosines = ClipScorer(str(clip_directory), "cpu").compute_similarities([plain, marked], ["a truck"])
    assert abs(cosines[0, 0] - cosines[1, 0]) > 1e-4


def test_metrics_are_unmeasured_until_model_is_available(cli, dataset_directory, clip_directory, tmp_path):
    model_directory = tmp_path / "models" / "late"
    command = ["evaluate", dataset_directory, "--ceiling", "--clip", model_directory, "--out", tmp_path / "out"]
    result = cli(*command)
    assert 'CLIP, O-CLIP: not measured, as the model "late" could not be loaded' in result.stdout
    assert load_report(tmp_path / "out")["overall"]["acc_ls"] == 100
    shutil.copytree(clip_directory, model_directory)
    cli(*command)
    assert load_report(tmp_path / "out")["overall"]["n"]["o_clip"] == 6
    shutil.rmtree(model_directory)
    result = cli(*command)
    assert result.exit_code == 1 and "The report is unchanged" in result.stderr
    assert load_report(tmp_path / "out")["overall"]["n"]["o_clip"] == 6


@pytest.mark.slow
def test_fid_matches_torch_fidelity(cli, dataset_directory, tmp_path, monkeypatch):
    torch_fidelity = pytest.importorskip("torch_fidelity")
    network, weights = torch_fidelity.FeatureExtractorInceptionV3, tmp_path / "inception.pth"
    torch.manual_seed(0)
    torch.save({}, weights)
    with monkeypatch.context() as patch:
        patch.setattr(network, "load_state_dict", lambda *_: None)
        state = network("random", ["2048"], str(weights)).state_dict()
    # The default initialisation shrinks the signal at each layer, until every image has the same features.
    torch.save({key: value * 6**0.5 if "conv.weight" in key else value for key, value in state.items()}, weights)
    other_images = write_dataset(tmp_path / "others", 3, seed=6, style="dusk") / "images"
    cli(
        "evaluate",
        dataset_directory,
        "--images",
        other_images,
        "--inception",
        weights,
        "--device",
        "cpu",
        "--out",
        tmp_path / "out",
    )
    expected = torch_fidelity.calculate_metrics(
        input1=str(other_images),
        input2=str(dataset_directory / "images"),
        fid=True,
        cuda=False,
        save_cpu_ram=True,
        verbose=False,
        feature_extractor_weights_path=str(weights),
    )["frechet_inception_distance"]
    assert expected > 0.01
    assert load_report(tmp_path / "out")["overall"]["fid"] == pytest.approx(expected, rel=1e-3)
    assert "3 images of the benchmark" in load_report(tmp_path / "out")["protocol"]["fid_reference"]


@pytest.mark.slow
def test_two_ranks_match_single_rank_images_and_report(dataset_directory, tmp_path):
    command = ["-m", "poseadapter", "evaluate", dataset_directory, "--steps", "2", "--device", "cpu", "--out"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    outputs = [
        subprocess.run([sys.executable, *prefix, *command, tmp_path / name], env=environment, capture_output=True)
        for name, prefix in (("one", []), ("two", launch))
    ]
    assert [output.returncode for output in outputs] == [0, 0], outputs[1].stderr.decode()
    assert outputs[1].stdout.count(b"3 images, 6 objects") == 1
    assert load_report(tmp_path / "one") == load_report(tmp_path / "two")
    single_rank_images, two_rank_images = (
        [file.read_bytes() for file in sorted((tmp_path / name).rglob("*.png"))] for name in ("one", "two")
    )
    assert len(single_rank_images) == 3
    assert single_rank_images == two_rank_images


@pytest.mark.slow
def test_detr_finds_the_labelled_objects_of_real_photos(cli, shared, tmp_path):
    assert cli("dataset", "coco", shared / "data" / "coco", "--out", tmp_path / "coco").exit_code == 0
    options = ["--ceiling", "--limit", 4, "--detector", "facebook/detr-resnet-50", *DISABLE_MODEL_OPTIONS]
    result = cli("evaluate", tmp_path / "coco", *options, "--out", tmp_path / "out")
    if "could not be loaded" in result.stderr:
        pytest.skip("needs facebook/detr-resnet-50")
    report = load_report(tmp_path / "out")
    assert report["overall"]["miou"] > 55
    assert report["overall"]["acc_22_5"] is None
    assert (report["judges"]["detector"], report["judges"]["threshold"]) == ("facebook/detr-resnet-50", 0.7)


@pytest.mark.slow
def test_ablation_trains_each_variant_on_shared_frozen_backbone(cli, tmp_path):
    budgets = ["--backbone-steps", 1, "--adapter-steps", 2, "--batch-size", 2, "--scenes", 4, "--test-scenes", 2]
    command = ["ablate", "--out", tmp_path, *budgets, "--no-compile", "precision=fp32"]
    result = cli(*command)
    assert result.stdout == (tmp_path / "ablation.md").read_text()
    runs = {path.parent.name: path for path in tmp_path.glob("runs/*/adapter")}
    configs = {name: json.loads((path / "config.json").read_text()) for name, path in runs.items()}
    assert len(runs) == 9
    assert "text_only" not in runs
    assert not any((path / "transformer").exists() for path in runs.values())
    assert {name for name, config in configs.items() if config["part_grid"] == 4} == {"parts", "parts_half"}
    assert {name for name, config in configs.items() if not config["local_stream"]} == {"global_only"}
    assert {name for name, config in configs.items() if not config["global_stream"]} == {"local_only"}
    assert {name for name, config in configs.items() if config["field_width"]} == {"field"}
    steps = {name: next(path.parent.glob("checkpoints/step-*")).name[-1] for name, path in runs.items()}
    assert steps == dict.fromkeys(runs, "2") | {"parts_half": "1"}
    assert len({load_report(tmp_path / "scores" / name)["source"]["weights"] for name in runs}) == 9

    rerun = cli(*command)
    assert rerun.stdout == result.stdout
    assert "Training" not in rerun.stderr
    for override in "model=parts", "objective.box_weight=5", "objective.logit_mean=1", "model.local_stream=true":
        assert "set for each run" in cli(*command, override).stderr


@pytest.mark.slow
def test_ablation_accepts_existing_backbone(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("poseadapter.evaluation.ablation.ABLATIONS", ())
    monkeypatch.setattr("poseadapter.evaluation.ablation.VARIANTS", ablation.VARIANTS[:3])
    budgets = ["--adapter-steps", 2, "--batch-size", 2, "--scenes", 4, "--test-scenes", 2, "--no-compile"]
    result = cli("ablate", "--out", tmp_path, "--model", "demo", *budgets, "validation.holdout=0")
    assert "Pose field" in result.stdout and not (tmp_path / "backbone").exists()
    assert {path.name for path in tmp_path.glob("runs/*")} == {"paper", "field", "parts_half"}
    assert load_report(tmp_path / "scores/field")["source"]["backbone"] == "demo"
    assert "other inputs" in cli("ablate", "--out", tmp_path, *budgets).stderr
