import io
import os
import struct
import sys
import zlib

import pytest
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from poseadapter.data.dataset import read_dataset
from poseadapter.data.image_files import copy_image
from poseadapter.data.sources.images import read_images
from poseadapter.io.images import open_image, read_upright_size


def test_phone_images_are_oriented_and_stripped_of_gps(tmp_path, save_gps_image, read_files, cli):
    source = tmp_path / "phone"
    for name in ("IMG_1.JPG", "IMG_1.HEIC", "IMG_2.HEIC", "more/img_1.jpg", "shot.png", "web.webp"):
        save_gps_image(source / name, orientation=6)
    (source / "._IMG_1.JPG").write_bytes(b"\0\5\26\7")
    (source / "IMG_3.MOV").write_bytes(b"video")
    (source / "broken.jpg").write_bytes(b"")
    before = read_files(source)
    result = cli("dataset", "images", source, "--out", tmp_path / "out")
    assert "broken.jpg cannot be read" in result.stderr and "1  files skipped: not an image (.mov)" in result.stderr
    assert "._" not in result.stderr and read_files(source) == before
    dataset = read_dataset(tmp_path / "out")
    names = {"IMG_1.JPG", "IMG_1-2.jpg", "IMG_2.jpg", "more_img_1.jpg", "shot.png", "web.webp"}
    assert {row.file_name for row in dataset.rows} == names
    for row in dataset.rows:
        image = Image.open(dataset.get_image_path(row))
        assert image.size == (40, 60) and image.getpixel((20, 5))[0] > 200 > image.getpixel((20, 55))[0]
        assert not image.getexif() and b"GPS" not in dataset.get_image_path(row).read_bytes()
        assert row.full_prompt and not row.objects


def test_metadata_is_removed_losslessly(tmp_path):
    image, text, exif = Image.effect_noise((32, 32), 50), PngImagePlugin.PngInfo(), Image.Exif()
    text.add_text("Source", "secret")
    exif[0x8825] = {27: b"secret"}
    image.save(tmp_path / "plain.jpg")
    image.save(tmp_path / "comment.jpg", comment="secret", progressive=True)
    image.convert("CMYK").save(tmp_path / "print.jpg", exif=exif, xmp=b"secret")
    image.save(tmp_path / "pair.jpg", "MPO", save_all=True, append_images=[image], exif=exif)
    image.save(tmp_path / "text.png", pnginfo=text)
    (tmp_path / "motion.jpg").write_bytes((tmp_path / "plain.jpg").read_bytes() + b"ftyp secret")
    for source in list(tmp_path.iterdir()):
        copy_image(source, target := tmp_path / "out" / source.name)
        assert b"secret" not in target.read_bytes() and open_image(target) == open_image(source)
    assert (tmp_path / "out" / "plain.jpg").read_bytes() == (tmp_path / "plain.jpg").read_bytes()


def test_metadata_unreported_by_pillow_is_removed(tmp_path):
    def encode_image(image_format, **options):
        Image.radial_gradient("L").convert("RGB").save(file := io.BytesIO(), image_format, **options)
        return file.getvalue()

    png, webp, scans = encode_image("PNG"), encode_image("WEBP", lossless=True), encode_image("JPEG", progressive=True)
    chunk = b"\0\0\0\6caBXsecret" + struct.pack(">I", zlib.crc32(b"caBXsecret"))
    last_scan = scans.rindex(b"\xff\xda")
    files = {
        "c2pa.png": png[:33] + chunk + png[33:],
        "appended.png": png + b"secret" + png[-12:],
        "c2pa.webp": b"RIFF" + struct.pack("<I", len(webp) + 6) + webp[8:] + b"C2PA\6\0\0\0secret",
        "appended.jpg": encode_image("JPEG") + encode_image("JPEG", comment="secret"),
        "between.jpg": scans[:last_scan] + b"\xff\xfe\0\x0a\xff\xd9secret" + scans[last_scan:],
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
        copy_image(tmp_path / name, target := tmp_path / "out" / name)
        assert b"secret" not in target.read_bytes()
        assert name.endswith(".webp") or open_image(target) == open_image(tmp_path / name)
    assert (tmp_path / "out/between.jpg").read_bytes() == scans


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif", ".avif", ".heic"])
def test_every_exif_orientation_is_applied_once(tmp_path, suffix):
    stored, exif = Image.new("RGB", (64, 32)), Image.Exif()
    stored.paste("white", (0, 0, 16, 16))
    for orientation in range(1, 9):
        exif[0x0112] = orientation
        for path in tmp_path / "reference.png", tmp_path / f"a{suffix}":
            stored.save(path, exif=exif.tobytes())
        expected = ImageOps.exif_transpose(Image.open(tmp_path / "reference.png"))
        image = open_image(path)
        assert image.size == read_upright_size(path) == expected.size
        assert image.convert("L").point(lambda value: value > 127).getbbox() == expected.getbbox()


def test_malformed_exif_is_tolerated(tmp_path):
    tags = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack("<HHI4s", 282, 2, 3, b"72")  # the resolution as text
    Image.new("RGB", (64, 48)).save(tmp_path / "odd.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\2\0" + tags + bytes(4))
    Image.new("RGB", (64, 48)).save(tmp_path / "torn.png", exif=b"Exif\0\0not a TIFF header")
    read_images(tmp_path, tmp_path / "out")
    assert [Image.open(tmp_path / "out" / name).size for name in ("odd.jpg", "torn.png")] == [(48, 64), (64, 48)]


def test_names_respect_file_system_length_limit(tmp_path):
    for number, directory in enumerate(["a", "写真" * 22 + "/" + "旅行" * 22]):
        (tmp_path / directory).mkdir(parents=True)
        for name in "IMG_1.jpg", "猫" * 83 + "xx.jpg":
            Image.new("RGB", (8 + number, 8)).save(tmp_path / directory / name)
    read_images(tmp_path, tmp_path / "out")
    widths = {
        row.file_name: read_upright_size(tmp_path / "out" / row.file_name)[0]
        for row in read_dataset(tmp_path / "out").rows
    }
    assert widths == {"IMG_1.jpg": 8, "IMG_1-2.jpg": 9, "猫" * 83 + "xx.jpg": 8, "猫" * 83 + "-2.jpg": 9}


def test_unreadable_directory_is_reported(image_directory, monkeypatch):
    def mock_scandir(path, original_scandir=os.scandir):  # tests may run as root, which ignores permissions
        if str(path).endswith("trip"):
            raise PermissionError(13, "Permission denied", str(path))
        return original_scandir(path)

    monkeypatch.setattr(os, "scandir", mock_scandir)
    stats = read_images(image_directory, image_directory.parent / "out")
    assert (stats.row_count, stats.list_portable_problems()) == (1, ["trip cannot be read: Permission denied."])


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
def test_rotation_preserves_colour_profile(tmp_path, suffix):
    profile, exif = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (30, 20), "red").save(source := tmp_path / f"in{suffix}", exif=exif, icc_profile=profile)
    copy_image(source, target := tmp_path / f"out{suffix}")
    with Image.open(target) as image:
        assert (image.size, image.info["icc_profile"]) == ((20, 30), profile)


def test_truncated_image_with_metadata_is_rejected(tmp_path, save_gps_image):
    content = save_gps_image(tmp_path / "a.jpg").read_bytes()
    for length in range(0, len(content) - 20, 37):
        (tmp_path / "a.jpg").write_bytes(content[:length])
        with pytest.raises(ValueError, match=r"a\.jpg cannot be read"):
            copy_image(tmp_path / "a.jpg", tmp_path / "b.jpg")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such names")
def test_names_invalid_in_json_or_on_windows_are_sanitized(tmp_path, save_gps_image):
    for name in (os.fsdecode(b"caf\xe9.jpg"), "c:\\up.jpg", "été 1.jpg"):
        save_gps_image(tmp_path / "photos" / name)
    read_images(tmp_path / "photos", tmp_path / "out")
    dataset = read_dataset(tmp_path / "out")
    assert {row.file_name for row in dataset.rows} == {"caf_.jpg", "c__up.jpg", "été 1.jpg"}
    assert all(dataset.get_image_path(row).exists() for row in dataset.rows)


def test_images_are_copied_and_nested_output_is_skipped(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    for _ in range(2):
        assert read_images(tmp_path, tmp_path / "dataset").row_count == 1
    assert not (tmp_path / "dataset" / "a.png").samefile(tmp_path / "a.png")
