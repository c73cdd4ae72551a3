import json

import numpy as np
import pytest
from PIL import Image

from poseadapter import Layout, PoseAdapterError
from poseadapter.backbones import limits, model_resolver
from poseadapter.data.dataset import read_dataset, write_rows
from poseadapter.errors import require_extra
from poseadapter.io.files import replace_atomically, write_atomic
from poseadapter.io.images import normalize_image, open_image, read_upright_size
from poseadapter.io.output_directory import lock_output_directory


def test_output_directory_is_locked_and_resumes_with_same_inputs(tmp_path):
    with lock_output_directory(tmp_path / "run", "job", {"data": {"seed": 1}}):  # noqa: SIM117
        with (
            pytest.raises(PoseAdapterError, match="in use"),
            lock_output_directory(tmp_path / "run", "job", {"data": {"seed": 1}}),
        ):
            pass
    with lock_output_directory(tmp_path / "run", "job", {"data": {"seed": 1}}) as directory:
        (directory / "result").touch()
    with pytest.raises(PoseAdapterError, match=r"data\.seed was 1 and is now 2"):
        lock_output_directory(tmp_path / "run", "job", {"data": {"seed": 2}}).__enter__()


def test_unrelated_directory_is_rejected_unmodified(tmp_path):
    (tmp_path / "thesis.tex").write_text("")
    with pytest.raises(PoseAdapterError, match="did not write"):
        lock_output_directory(tmp_path, "job", {}).__enter__()
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_failed_write_preserves_existing_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(OSError), replace_atomically(tmp_path / "a") as temporary_path:
        temporary_path.write_text("ha")
        raise OSError("disk full")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("image", "name", "colour"),
    [
        (Image.fromarray(np.full((4, 4), 128 * 257, np.uint16)), "a.png", (128, 128, 128)),
        (Image.new("L", (4, 4), 70), "a.png", (70, 70, 70)),
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "a.png", (255, 255, 255)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "a.tif", (255, 0, 0)),
    ],
)
def test_image_modes_convert_to_rgb(tmp_path, image, name, colour):
    image.save(tmp_path / name)
    assert open_image(tmp_path / name).getpixel((1, 1)) == colour
    assert normalize_image(Image.open(tmp_path / name)).getpixel((1, 1)) == colour


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp"])
def test_exif_orientation_is_applied(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (30, 20)).save(tmp_path / name, exif=exif)
    assert open_image(tmp_path / name).size == read_upright_size(tmp_path / name) == (20, 30)


def test_dataset_loads_valid_rows_and_reports_invalid_rows(tmp_path):
    valid_row = Layout.parse({"file_name": "a/b.png", "prompt": "café", "objects": [{"caption": "a cup"}]})
    write_rows(tmp_path, [valid_row])
    with (tmp_path / "metadata.jsonl").open("a") as file:
        for name in "../x.png", "/x.png", "C:\\x.png", None:
            print(json.dumps({"file_name": name}), file=file)
        file.write('\n{"file_name": "c.p')
    dataset = read_dataset(tmp_path, strict=False)
    assert dataset.rows == [valid_row]
    assert [problem.split("line ")[1][0] for problem in dataset.problems] == list("23457")
    with pytest.raises(PoseAdapterError, match="5 bad rows"):
        read_dataset(tmp_path)


def test_portable_names_contain_no_path(tmp_path):
    assert model_resolver.get_portable_name(tmp_path / "my-model") == "my-model"
    assert model_resolver.get_portable_name(tmp_path / "models--a--sd-3.5" / "snapshots" / "0f") == "a/sd-3.5"
    assert model_resolver.get_portable_name(model_resolver.DEMO_DIRECTORY) == "demo"
    assert model_resolver.get_portable_name(model_resolver.DEFAULT_BACKBONE) == model_resolver.DEFAULT_BACKBONE


def test_directory_named_demo_is_not_the_bundled_demo(tmp_path, monkeypatch):
    directory = tmp_path / "demo"
    directory.mkdir()
    (directory / "model_index.json").write_text("{}")
    (tmp_path / "run").mkdir()
    (tmp_path / "run/config.json").write_text(f'{{"backbone": "{model_resolver.get_portable_name(directory)}"}}')
    assert model_resolver.find_model(None, adapter=tmp_path / "run").source == str(directory)
    monkeypatch.chdir(tmp_path)
    for name in "./demo", directory.relative_to(tmp_path):  # commands resolve a name, and the pipeline does so again
        assert model_resolver.resolve_backbone(model_resolver.resolve_backbone(name)) == str(directory)
    assert model_resolver.resolve_backbone("demo") == str(model_resolver.DEMO_DIRECTORY)


def test_unsupported_model_family_is_rejected(tmp_path):
    for name in "model_index.json", "transformer/config.json", "vae/config.json":
        write_atomic(tmp_path / name, '{"patch_size": 1, "block_out_channels": [1]}')
    with pytest.raises(PoseAdapterError, match="not of a supported family"):
        limits.read_size_limits(str(tmp_path))


def test_missing_extra_error_includes_install_command():
    with pytest.raises(PoseAdapterError, match=r'pip install "\.\[planner\]"'):
        require_extra("planner", "json", "no_such_module")
