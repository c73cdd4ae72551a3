import os
import resource
import shutil
import signal

import pytest

from poseadapter.errors import PoseAdapterError
from poseadapter.training.batches import BatchLoader
from poseadapter.training.step import TrainStep

LEARNING_RATES = {"encoder": 1e-3, "adapter": 2e-3, "gates": 1e-2}


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.suffix != ".lock"}


@pytest.fixture
def schedule_sigterm(monkeypatch):
    """Send SIGTERM to this process so that the run stops at a specified step."""
    original_call = TrainStep.__call__

    def install_patch(stop_step):
        def signal_then_step(self, batches, step, *rest):
            if step + 2 == stop_step:
                os.kill(os.getpid(), signal.SIGTERM)
            return original_call(self, batches, step, *rest)

        monkeypatch.setattr(TrainStep, "__call__", signal_then_step)

    return install_patch


@pytest.mark.parametrize(
    "variant",
    [
        ["model=parts"],
        ["precision=bf16", "backbone.train=true", "optim.muon=to_v"],
        ["precision=bf16", "backbone.lora.rank=2"],
        ["data.random_crop=0.7", "cache.latents=false", "cache.prompts=false", "data.workers=2"],
    ],
    ids=["parts", "backbone", "lora", "live"],
)
def test_resume_in_second_epoch_matches_uninterrupted_run(
    train, tmp_path, schedule_sigterm, read_weight_files, read_metric, variant
):
    overrides = [*variant, "train.steps=8", "optim.decay_fraction=0.5", "checkpoint.every=100"]
    uninterrupted, resumed = tmp_path / "uninterrupted", tmp_path / "parts"
    train(uninterrupted, *overrides)
    schedule_sigterm(5)
    stopped = train(resumed, *overrides)
    assert (stopped.step, stopped.signal, stopped.output_directory.name) == (5, signal.SIGTERM, "step-0000005")
    assert not (resumed / "adapter").exists()
    train(resumed, *overrides)

    assert read_weight_files(resumed / "adapter") == read_weight_files(uninterrupted / "adapter")
    assert read_metric(resumed, "train/loss") == read_metric(uninterrupted, "train/loss")
    for group, rate in LEARNING_RATES.items():
        factors = [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25]
        assert list(read_metric(resumed, f"lr/{group}").values()) == [rate * f for f in factors]


def test_run_resumes_after_relocation_with_more_steps(train, run_copy, scenes_copy, tmp_path, read_weight_files):
    train(run_copy, "train.steps=6", f"data.root={scenes_copy}", "train.gradient_checkpointing=1")
    train(tmp_path / "uninterrupted", "train.steps=6")
    assert read_weight_files(run_copy / "adapter") == read_weight_files(tmp_path / "uninterrupted/adapter")
    with pytest.raises(PoseAdapterError, match="already at step 6"):
        train(run_copy)


@pytest.mark.parametrize("change", ["setting", "labels", "pictures"])
def test_changed_inputs_raise_without_modifying_run(train, run_copy, scenes_copy, change):
    overrides, message = [f"data.root={scenes_copy}"], rf"dataset\.data\.root\.{change} was"
    if change == "setting":
        overrides, message = ["optim.lr.gates=0.5"], r"optim\.lr\.gates was 0\.01 and is now 0\.5"
    elif change == "labels":
        rows = scenes_copy / "metadata.jsonl"
        rows.write_text(rows.read_text().replace('"caption": "a ', '"caption": "one ', 1))
    else:
        shutil.copy(scenes_copy / "images/000000.png", scenes_copy / "images/000001.png")
    before = read_all_files(run_copy)
    with pytest.raises(PoseAdapterError, match=message):
        train(run_copy, *overrides)
    assert read_all_files(run_copy) == before


@pytest.mark.parametrize(("change", "message"), [("seed=1", "seed was 0"), ("train.steps=1", "without checkpoints")])
def test_finished_adapter_is_preserved_without_checkpoints(train, run_copy, change, message):
    shutil.rmtree(run_copy / "checkpoints")
    before = read_all_files(run_copy)
    with pytest.raises(PoseAdapterError, match=message):
        train(run_copy, change)
    assert read_all_files(run_copy) == before


def test_changed_backbone_weights_are_rejected(train, run_copy, tiny_backbone, tiny_pipe, tmp_path):
    other = shutil.copytree(tiny_backbone, tmp_path / tiny_backbone.name)
    tiny_pipe.transformer.proj_out.weight.mul_(1.1)
    tiny_pipe.transformer.save_pretrained(other / "transformer")
    with pytest.raises(PoseAdapterError, match=r"other weights under backbone\.name"):
        train(run_copy, f"backbone.name={other}", "train.steps=6")


def test_unrelated_directory_is_rejected_unmodified(train, tmp_path):
    (tmp_path / "notes.txt").write_text("user content")
    with pytest.raises(PoseAdapterError, match="did not write"):
        train(tmp_path)
    assert list_names(tmp_path) == ["notes.txt"]


def test_settings_may_change_before_first_checkpoint(train, tmp_path):
    with pytest.raises(PoseAdapterError, match=r"optim\.muon"):
        train(tmp_path, "optim.muon=typo")
    assert train(tmp_path, "train.steps=1").step == 1
    with pytest.raises(PoseAdapterError, match=r"optim\.muon was None"):
        train(tmp_path, "optim.muon=typo")


@pytest.mark.parametrize("file", ["optimizer.pt", "training_state.json"])
def test_corrupt_checkpoint_falls_back_to_previous(train, run_copy, finished_run, read_weight_files, read_metric, file):
    path = run_copy / "checkpoints/step-0000004" / file
    path.write_bytes(path.read_bytes()[:-9])
    shutil.rmtree(run_copy / "adapter")
    train(run_copy)
    assert list_names(run_copy / "checkpoints") == ["step-0000002", "step-0000004", "step-0000004.damaged"]
    assert read_weight_files(run_copy / "adapter") == read_weight_files(finished_run / "adapter")
    assert len((run_copy / "metrics.jsonl").read_text().splitlines()) == 4


def test_pruning_keeps_the_newest_and_the_milestones(train, tmp_path):
    train(tmp_path, "train.steps=10", "checkpoint.keep=2", "checkpoint.milestone_every=3", "train.batch_size=1")
    assert list_names(tmp_path / "checkpoints") == [f"step-{step:07d}" for step in (3, 6, 9, 10)]


@pytest.mark.parametrize("size_fraction", [0.5, 1.5], ids=["in the weights", "in the optimiser"])
def test_full_disk_preserves_last_checkpoint(train, run_copy, monkeypatch, size_fraction):
    """A limit on file sizes makes the operating system fail a write part-way, as a full disk does."""
    from poseadapter.training.loop import TrainingLoop

    save, limits = TrainingLoop._save_checkpoint, resource.getrlimit(resource.RLIMIT_FSIZE)
    size_limit = int(size_fraction * next((run_copy / "adapter").glob("*.safetensors")).stat().st_size)

    def save_on_a_full_disk(self, step):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, limits[1]))
        try:
            save(self, step)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    before = read_all_files(run_copy / "checkpoints")
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"step-0000006.*disk is full"):
        patch.setattr(TrainingLoop, "_save_checkpoint", save_on_a_full_disk)
        train(run_copy, "train.steps=6", "checkpoint.keep=1")
    assert read_all_files(run_copy / "checkpoints") == before
    assert train(run_copy, "train.steps=6").step == 6


@pytest.fixture
def inject_nan(monkeypatch):
    """Inject a NaN into the first sample of the specified steps, and return the paths of those samples."""
    iter_batches, nan_paths = BatchLoader.iter_batches, []

    def install_patch(nan_steps):
        def iter_batches_with_nan(self, steps):
            for step, rank_batches in enumerate(iter_batches(self, steps), steps.start + 1):
                if step in nan_steps:
                    rank_batches.batches[0].latents[0, 0, 0, 0] = float("nan")
                    nan_paths.append(rank_batches.examples[0].row.path)
                yield rank_batches

        monkeypatch.setattr(BatchLoader, "iter_batches", iter_batches_with_nan)
        return nan_paths

    return install_patch


def test_nan_step_is_logged_and_skipped(train, run_copy, inject_nan, read_weight_files, read_metric, caplog):
    nan_paths, before = inject_nan({5}), read_weight_files(run_copy / "adapter")
    train(run_copy, "train.steps=5")
    assert read_weight_files(run_copy / "adapter") == before
    assert f"non-finite loss on {nan_paths[0]}. " in caplog.text
    train(run_copy, "train.steps=6")
    assert read_weight_files(run_copy / "adapter") != before
    assert list(read_metric(run_copy, "train/skipped_steps").values()) == [0, 0, 0, 0, 1, 0]


def test_repeated_nans_stop_run(train, run_copy, inject_nan):
    nan_paths = inject_nan({5, 7, 9})
    with pytest.raises(PoseAdapterError, match="3 of the last 5 steps") as error:
        train(run_copy, "train.steps=20", "train.max_nonfinite=3")
    assert nan_paths[-1] in str(error.value)
    assert list_names(run_copy / "checkpoints")[-1] == "step-0000008"


@pytest.fixture
def corrupt_images(monkeypatch):
    """Truncate image files after dataset validation."""
    from poseadapter.training import run

    prepare = run._prepare_loop

    def install_patch(paths):
        def corrupt_then_prepare(*arguments):
            for path in paths:
                path.write_bytes(b"")
            return prepare(*arguments)

        monkeypatch.setattr(run, "_prepare_loop", corrupt_then_prepare)

    return install_patch


@pytest.mark.parametrize("cache", ["true", "false"])
def test_image_corrupted_after_validation_is_logged_and_skipped(
    train, scenes_copy, tmp_path, corrupt_images, caplog, cache
):
    corrupt_images([scenes_copy / "images/000003.png"])
    assert train(tmp_path / "run", f"data.root={scenes_copy}", f"cache.latents={cache}").step == 4
    assert any("000003.png" in message and "replaced by another row" in message for message in caplog.messages)


def test_many_unreadable_images_stop_the_run(train, scenes_copy, tmp_path, corrupt_images):
    corrupt_images(list(scenes_copy.glob("images/*")))
    with pytest.raises(PoseAdapterError, match="10 consecutive images"):
        train(tmp_path / "run", f"data.root={scenes_copy}", "cache.latents=false", "data.workers=2")


def test_extending_run_preserves_user_files(train, run_copy, read_weight_files):
    user_files = ["adapter/README.md", "adapter/LICENSE", "adapter/.git/HEAD", "checkpoints/step-0000002/notes.txt"]
    (run_copy / "adapter/.git").mkdir()
    for name in user_files:
        (run_copy / name).write_text("user content")
    train(run_copy, "train.steps=6", "checkpoint.keep=1")
    user_files[-1] = "checkpoints/step-0000002.kept/notes.txt"
    assert [(run_copy / name).read_text() for name in user_files] == ["user content"] * 4
    assert read_weight_files(run_copy / "adapter") == read_weight_files(run_copy / "checkpoints/step-0000006")
    assert list_names(run_copy / "checkpoints") == ["step-0000002.kept", "step-0000006"]
    assert not list(run_copy.rglob("*.bak"))


def test_rerun_preserves_model_card_and_restores_corrupt_weights(train, run_copy, finished_run, read_weight_files):
    (run_copy / "adapter/README.md").write_text("Edited model card")
    train(run_copy)
    assert (run_copy / "adapter/README.md").read_text() == "Edited model card"
    next(run_copy.glob("adapter/*.safetensors")).write_bytes(b"")
    train(run_copy)
    assert read_weight_files(run_copy / "adapter") == read_weight_files(finished_run / "adapter")
