import errno
import json

import pytest

from poseadapter.errors import PoseAdapterError
from poseadapter.io.files import translate_disk_full_errors
from poseadapter.io.output_directory import (
    lock_output_directory,
    remove_outputs,
    write_directory_atomically,
    write_output,
)
from poseadapter.migrations.job_record import create_format1_migration


def read_text_files(directory):
    return {path.name: path.read_text() for path in directory.glob("[!.]*") if path.is_file()}


@pytest.mark.parametrize(
    ("edit_policy", "new_content", "expected"),
    [
        ("keep", "second", {"a": "edited"}),
        ("keep if current", "first", {"a": "edited"}),
        ("keep if current", "second", {"a": "second", "a.bak": "edited"}),
        ("backup", "first", {"a": "first", "a.bak": "edited"}),
    ],
)
def test_modified_file_is_preserved_or_backed_up(tmp_path, caplog, edit_policy, new_content, expected):
    with lock_output_directory(tmp_path, "job", {}):
        write_output(tmp_path / "a", "first")
        write_output(tmp_path / "b", "first")
    (tmp_path / "a").write_text("edited")
    for _ in range(2):
        with lock_output_directory(tmp_path, "job", {}):
            write_output(tmp_path / "a", new_content, edit_policy)
            write_output(tmp_path / "b", "second", edit_policy)
        assert read_text_files(tmp_path) == expected | {"b": "second"}
    assert str(tmp_path / "a") in caplog.text


def test_only_unmodified_outputs_are_deleted(tmp_path):
    with lock_output_directory(tmp_path, "job", {}):
        for name in ("required", "stale", "changed"):
            write_output(tmp_path / name, "generated")
    (tmp_path / "changed").write_text("edited")
    (tmp_path / "added").write_text("edited")
    with lock_output_directory(tmp_path, "job", {}):
        remove_outputs(tmp_path, keep=["required"])
    assert read_text_files(tmp_path) == {"required": "generated", "changed": "edited", "added": "edited"}


def test_crash_between_manifest_entry_and_write_leaves_file_replaceable(tmp_path):
    with lock_output_directory(tmp_path, "job", {}):
        write_output(tmp_path / "a", "first")
    with (tmp_path / ".poseadapter.files").open("a") as file:
        file.write(json.dumps({"name": "a", "content": "never arrived"}) + '\n{"name": "cut sh')
    for content in ("second", "third"):
        with lock_output_directory(tmp_path, "job", {}):
            write_output(tmp_path / "a", content)
        assert read_text_files(tmp_path) == {"a": content}


def test_atomic_directory_write_replaces_only_unmodified_outputs(tmp_path):
    def export(files):
        with lock_output_directory(tmp_path, "job", {}), write_directory_atomically(tmp_path / "adapter") as staging:
            for name, content in files.items():
                (staging / name).write_text(content)

    export({"README.md": "1", "weights": "1", "lora": "1"})
    (tmp_path / "adapter/README.md").write_text("edited")
    (tmp_path / "adapter/LICENSE").write_text("edited")
    export({"README.md": "2", "weights": "2"})
    assert read_text_files(tmp_path / "adapter") == {"README.md": "edited", "LICENSE": "edited", "weights": "2"}


def test_input_may_change_only_with_same_source_path(tmp_path):
    def run(source, **inputs):
        with lock_output_directory(tmp_path / "out", "job", inputs, may_change=["data"], sources=[tmp_path / source]):
            write_output(tmp_path / "out/a", str(inputs["data"]))

    run("here", data=1, seed=0)
    run("here", data=2, seed=0)
    with pytest.raises(PoseAdapterError, match="seed was 0 and is now 1"):
        run("here", data=2, seed=1)
    with pytest.raises(PoseAdapterError, match="data was 2 and is now 3"):
        run("elsewhere", data=3, seed=0)
    run("moved", data=2, seed=0)
    assert read_text_files(tmp_path / "out") == {"a": "2"}


def test_format1_directory_resumes_and_preserves_files(tmp_path):
    (tmp_path / ".poseadapter.json").write_text('{"version": 1, "kind": "job", "inputs": {"model": "old name"}}')
    (tmp_path / "a").write_text("perhaps retouched")
    with pytest.raises(PoseAdapterError, match="model was"):
        lock_output_directory(
            tmp_path, "job", {"model": "new"}, migrate_inputs=create_format1_migration(lambda: {"model": "another"})
        ).__enter__()
    with lock_output_directory(
        tmp_path, "job", {"model": "new"}, migrate_inputs=create_format1_migration(lambda: {"model": "old name"})
    ):
        write_output(tmp_path / "a", "generated")
    with lock_output_directory(tmp_path, "job", {"model": "new"}):
        assert read_text_files(tmp_path) == {"a": "perhaps retouched"}


def test_only_disk_full_errors_are_translated():
    with pytest.raises(OSError, match=r"Could not write shard.*disk is full"), translate_disk_full_errors("shard"):
        raise OSError(errno.ENOSPC, "No space left on device")
    with pytest.raises(RuntimeError, match="CUDA error"), translate_disk_full_errors("shard"):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
