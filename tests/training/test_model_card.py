"""Upload of the trainer's model card, with a directory in place of the Hub."""

import shutil
from types import SimpleNamespace

import pytest
from huggingface_hub import ModelCard

from poseadapter import PoseAdapterModel


@pytest.fixture
def repository(tmp_path, monkeypatch):
    directory = tmp_path / "repository"

    def upload_folder(folder_path, path_in_repo, **_):
        shutil.copytree(folder_path, directory / (path_in_repo or ""), dirs_exist_ok=True)

    monkeypatch.setattr("huggingface_hub.upload_folder", upload_folder)
    monkeypatch.setattr("huggingface_hub.file_exists", lambda _, name, **__: (directory / name).exists())
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name, **__: str(directory / name))
    monkeypatch.setattr("diffusers.utils.hub_utils.create_repo", lambda name, **_: SimpleNamespace(repo_id=name))
    monkeypatch.setattr(
        "diffusers.utils.hub_utils.load_or_create_model_card", lambda *_, **__: ModelCard("---\n{}\n---\nBlank")
    )
    return directory


@pytest.mark.parametrize("subfolder", [None, "field"])
def test_push_uploads_trainer_card_and_preserves_hub_edits(run_copy, repository, subfolder, caplog):
    local_card, remote_card = run_copy / "adapter/README.md", repository / (subfolder or "") / "README.md"

    def push_adapter():
        PoseAdapterModel.from_pretrained(run_copy).push_to_hub("me/mine", subfolder=subfolder)
        return remote_card.read_text()

    assert "trained for 4 steps" in local_card.read_text()
    assert push_adapter().startswith(local_card.read_text())
    local_card.write_text(local_card.read_text().replace("4 steps", "8 steps"))
    assert push_adapter().startswith(local_card.read_text())
    remote_card.write_text(edited_card := remote_card.read_text() + "Licence: MIT\n")
    assert push_adapter() == edited_card
    assert "keeps its own" in caplog.text


def test_saved_copy_keeps_the_card(finished_run, tmp_path):
    PoseAdapterModel.from_pretrained(finished_run).save_pretrained(tmp_path)
    assert (tmp_path / "README.md").read_text() == (finished_run / "adapter/README.md").read_text()
