import numpy as np
import pytest
import torch
from PIL import Image

from poseadapter import Layout, PoseAdapterError
from poseadapter.backbones.model_resolver import DEMO_ADAPTER
from poseadapter.editing import edit, find_affected_boxes
from poseadapter.io.images import encode_png, read_png_record
from poseadapter.sampling import Settings

TRUCK = {"caption": "a red truck", "box": (0.1, 0.5, 0.4, 0.9), "azimuth": 45}
CHAIR = {"caption": "a blue chair", "box": (0.6, 0.1, 0.9, 0.4), "azimuth": 0}
MOVED = TRUCK | {"box": (0.5, 0.6, 0.8, 1.0)}
TWO_STEP_SETTINGS = Settings(steps=2)


def make_layout(*objects, **fields):
    return Layout(objects=objects, background="on grass", **fields)


def make_noise_image(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))


def compute_change_mask(a, b):
    return (np.asarray(a) != np.asarray(b)).any(axis=2)


def make_box_mask(size, *boxes):
    mask = np.zeros(size[::-1], bool)
    for box in boxes:
        x0, y0, x1, y1 = np.rint(np.multiply(box, size * 2)).astype(int)
        mask[y0:y1, x0:x1] = True
    return mask


@pytest.mark.parametrize(
    ("objects", "boxes"),
    [
        ((CHAIR, TRUCK), []),
        ((TRUCK | {"azimuth": 90}, CHAIR), [TRUCK["box"]]),
        ((MOVED, CHAIR), [TRUCK["box"], MOVED["box"]]),
        ((TRUCK,), [CHAIR["box"]]),
        ((TRUCK, CHAIR, MOVED), [MOVED["box"]]),
    ],
)
def test_only_changed_objects_boxes_are_affected(objects, boxes):
    assert find_affected_boxes(make_layout(TRUCK, CHAIR), make_layout(*objects)) == boxes


def test_a_changed_object_needs_a_box():
    with pytest.raises(PoseAdapterError, match="has no box"):
        find_affected_boxes(make_layout(TRUCK), make_layout(TRUCK, {"caption": "a ball"}))


@pytest.mark.parametrize("size", [(64, 64), (330, 210)])
def test_only_pixels_in_affected_boxes_change(tiny_pipe, size):
    image = make_noise_image(*size)
    difference = compute_change_mask(
        image, edit(tiny_pipe, image, make_layout(TRUCK, CHAIR), make_layout(MOVED, CHAIR), TWO_STEP_SETTINGS, 0)
    )
    boxes = make_box_mask(size, TRUCK["box"], MOVED["box"])
    assert not difference[~boxes].any()
    assert difference[boxes].mean() > 0.99


def test_margin_widens_regenerated_region(tiny_pipe):
    image = make_noise_image(100, 100)
    difference = compute_change_mask(
        image, edit(tiny_pipe, image, make_layout(CHAIR), make_layout(), TWO_STEP_SETTINGS, margin=0.05)
    )
    assert not difference[~make_box_mask(image.size, (0.55, 0.05, 0.95, 0.45))].any()
    assert difference[make_box_mask(image.size, (0.57, 0.07, 0.93, 0.43))].mean() > 0.99


def test_latents_outside_boxes_interpolate_noise_and_source(tiny_pipe):
    image, trajectory = make_noise_image(64, 64), []

    def record_latents(pipe, step, timestep, tensors):
        trajectory.append((float(pipe.scheduler.sigmas[step + 1]), tensors["latents"]))
        return tensors

    edit(
        tiny_pipe,
        image,
        make_layout(),
        make_layout(CHAIR),
        Settings(seed=3, steps=3),
        0,
        callback_on_step_end=record_latents,
    )
    vae = tiny_pipe.vae
    with torch.no_grad():
        encoded = vae.encode(torch.tensor(np.array(image)).permute(2, 0, 1)[None] / 127.5 - 1).latent_dist.mean
    clean = (encoded - vae.config.shift_factor) * vae.config.scaling_factor
    noise, half = torch.randn(clean.shape, generator=torch.Generator().manual_seed(3)), clean.shape[-1] // 2
    assert trajectory[-1][0] == 0
    for sigma, latents in trajectory:
        expected = (1 - sigma) * clean + sigma * noise
        torch.testing.assert_close(latents[..., :half], expected[..., :half], atol=1e-4, rtol=1e-4)
        assert not torch.allclose(latents[..., half:], expected[..., half:], atol=1e-2)


@pytest.fixture(scope="module")
def generated_png(cli, tmp_path_factory):
    directory = tmp_path_factory.mktemp("drawn")
    make_layout(TRUCK, CHAIR).save(directory / "scene.json")
    return cli("sample", directory / "scene.json", "--steps", 2, "--out", directory).stdout.strip()


@pytest.mark.parametrize(
    ("arguments", "objects"),
    [
        (["--object", "truck", "--box", "0.5,0.6,0.8,1"], (MOVED, CHAIR)),
        (["--object", "2", "--azimuth", "back-left"], (TRUCK, CHAIR | {"azimuth": 135})),
        (["--object", "Blue chair", "--remove"], (TRUCK,)),
        (["--add", "a red truck", "--box", "[0.5, 0.6, 0.8, 1]", "--azimuth", "45"], (TRUCK, CHAIR, MOVED)),
    ],
)
def test_cli_edits_generated_png(cli, generated_png, tmp_path, arguments, objects):
    path = cli("edit", generated_png, *arguments, "--seed", 1, "--margin", 0, "--out", tmp_path).stdout.strip()
    assert Layout.load(path) == make_layout(*objects)
    boxes = make_box_mask((128, 128), *find_affected_boxes(make_layout(TRUCK, CHAIR), make_layout(*objects)))
    difference = compute_change_mask(Image.open(generated_png), Image.open(path))
    assert difference[boxes].any() and not difference[~boxes].any()


def test_cli_applies_exif_orientation_and_drops_stale_prompt(cli, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    make_noise_image(300, 200).save(tmp_path / "photo.jpg", exif=exif)
    make_layout(TRUCK, CHAIR, prompt="a red truck, a blue chair").save(tmp_path / "photo.json")
    arguments = "--layout", tmp_path / "photo.json", "--object", 1, "--remove", "--steps", 2, "--out", tmp_path
    path = cli("edit", tmp_path / "photo.jpg", *arguments, "--margin", 0).stdout.strip()
    upright = Image.open(tmp_path / "photo.jpg").transpose(Image.Transpose.ROTATE_270)
    assert not compute_change_mask(upright, Image.open(path))[~make_box_mask((200, 300), TRUCK["box"])].any()
    assert Layout.load(path).full_prompt == "a blue chair, on grass"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "one kind of change"),
        (["--object", "1", "--remove", "--azimuth", "0"], "one kind of change"),
        (["--remove"], '1 "a red truck", 2 "a blue chair"'),
        (["--object", "3", "--remove"], "must name one object"),
        (["--object", "1", "--azimuth", "45"], "No object would change"),
        (["--object", "1", "--box", "0.5,0.5,0.2"], "x min, y min, x max, y max"),
        (["--add", "a red duck"], "has no box"),
        (["--add", "a unicorn", "--box", "0,0,1,1"], "unicorn"),
    ],
)
def test_invalid_edits_are_rejected_before_model_loads(cli, generated_png, monkeypatch, arguments, cause):
    monkeypatch.delattr("poseadapter.sampling.load_pipeline")
    result = cli("edit", generated_png, *arguments)
    assert result.exit_code == 1 and cause in result.stderr


def test_aspect_mismatch_is_rejected(tiny_pipe):
    with pytest.raises(PoseAdapterError, match="upright image"):
        edit(tiny_pipe, make_noise_image(60, 80), make_layout(TRUCK, aspect=4 / 3), make_layout())


def test_edit_strips_gps_metadata(tiny_pipe, tmp_path):
    exif = Image.Exif()
    exif[0x8825] = {1: "N"}
    make_noise_image(64, 64).save(tmp_path / "photo.jpg", exif=exif)
    with Image.open(tmp_path / "photo.jpg") as photo:
        assert not edit(tiny_pipe, photo, make_layout(), make_layout(CHAIR), TWO_STEP_SETTINGS).getexif()
        assert photo.getexif()


def test_new_caption_clears_category(cli, generated_png, tmp_path):
    make_layout(TRUCK | {"category": "truck"}).save(tmp_path / "scene.json")
    arguments = "--layout", tmp_path / "scene.json", "--caption", "a yellow duck", "--steps", 1, "--out", tmp_path
    assert Layout.load(cli("edit", generated_png, *arguments).stdout.strip()) == make_layout(
        TRUCK | {"caption": "a yellow duck"}
    )


@pytest.mark.parametrize("command", [["edit", "--remove"], ["turntable"]])
def test_adapter_digest_mismatch_is_rejected(cli, generated_png, tmp_path, command):
    record = read_png_record(generated_png) | {"adapter_digest": "an earlier training"}
    record["options"]["adapter"] = str(DEMO_ADAPTER)
    (tmp_path / "old.png").write_bytes(encode_png(make_noise_image(128, 128), record))
    assert "has changed" in cli(*command, tmp_path / "old.png", "--object", 1, "--out", tmp_path).stderr
