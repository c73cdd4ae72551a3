"""The HTTP API, and the endpoints that the studio adds to it."""

import base64
import io
import json
import shlex
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import jsonschema
import numpy as np
import pytest
from PIL import ExifTags, Image

from poseadapter import Layout
from poseadapter.data.synthetic import render
from poseadapter.editing import find_affected_boxes
from poseadapter.io.images import encode_png
from poseadapter.layout.geometry import compute_box_iou
from poseadapter.sampling import ModelOptions, Settings, draw, load_pipeline
from poseadapter.web.studio.depth_order import compute_reordered_depths

TRUCK = {"caption": "a red truck", "box": [0.1, 0.3, 0.7, 0.8], "azimuth": 45}
LAYOUT = {"objects": [TRUCK], "background": "on grass"}


def encode_image(image, image_format="PNG", **options):
    image.save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def encode_base64(content):
    return base64.b64encode(content).decode()


def decode_response_image(response):
    assert response.status_code == 200, response.text
    return Image.open(io.BytesIO(response.content))


def post_generate(studio, job=None, **body):
    return studio.client.post(
        "/api/generate", json={"layout": LAYOUT, "steps": 2} | body, params={"job": job} if job else {}
    )


def upload_file(studio, name, content):
    return studio.client.post("/studio/open", json={"name": name, "content": encode_base64(content)})


def wait_for_jobs(studio, count):
    deadline = time.monotonic() + 60
    while studio.client.get("/api/model").json()["jobs"] != count:
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_generate_matches_library_and_sample_command(studio, cli, tmp_path):
    settings = {"seed": 2**63 - 1, "steps": 2, "guidance_scale": 2.5, "negative_prompt": "a blue dog"}
    response = post_generate(studio, **settings)
    expected = draw(studio.pipe, Layout.parse(LAYOUT), Settings(**settings)).tobytes()
    assert decode_response_image(response).tobytes() == expected
    url = response.headers["content-location"]
    assert studio.client.get(url).content == response.content
    command = studio.client.get(url.replace("/results", "/studio/command")).json()["command"]
    assert f"--seed {2**63 - 1} --steps 2 --guidance-scale 2.5 --negative-prompt 'a blue dog'" in command
    assert Image.open(cli(*shlex.split(command)[1:], "--out", tmp_path).stdout.strip()).tobytes() == expected
    assert upload_file(studio, "again.png", response.content).json()["settings"]["seed"] == str(2**63 - 1)


def test_sample_command_resolves_model_outside_working_directory(start_studio, tiny_backbone, cli, tmp_path):
    options = ModelOptions(model=str(tiny_backbone), no_t5=True, distilled=False)
    studio = start_studio(load_pipeline(options), options)
    response = post_generate(studio, layout=LAYOUT | {"width": 32, "height": 32}, guide_strength=0.5)
    assert str(tiny_backbone.parent).encode() not in response.content
    command = studio.client.get(response.headers["content-location"].replace("/results", "/studio/command")).json()
    reproduced_path = cli(*shlex.split(command["command"])[1:], "--out", tmp_path).stdout.strip()
    assert Image.open(reproduced_path).tobytes() == decode_response_image(response).tobytes()


def test_openapi_schema_accepts_only_valid_requests(studio):
    schema = studio.client.get("/openapi.json").json()
    post = schema["paths"]["/api/generate"]["post"]
    assert "image/png" in post["responses"]["200"]["content"] and set(post["responses"]) == {"200", "4XX"}
    validator = jsonschema.Draft202012Validator(post["requestBody"]["content"]["application/json"]["schema"] | schema)
    for example in studio.client.get("/studio/about").json()["examples"]:
        validator.validate(body := {"layout": example["layout"], "seed": 3})
        assert studio.client.post("/api/check", json=body).json()["size"] == [128, 128]
    assert not validator.is_valid({"layout": LAYOUT, "steps": 0}) and not validator.is_valid({"layout": {"box": 1}})


def test_invalid_requests_report_cause_without_inference(studio, forward_blocker):
    for body, index, cause in [
        ({"layout": LAYOUT | {"width": 8192, "height": 8192}}, None, "Try 128 x 128"),
        ({"layout": {"objects": [TRUCK] * 65}}, None, "the limit is 64"),
        ({"layout": {}}, None, "nothing to generate"),
        ({"steps": 100000}, None, "Expected an integer from 1 to 1000, got 100000."),
        ({"guidance_scale": "7,5"}, None, "Expected a number of 0 or more, got '7,5'."),
        ({"num_steps": 4}, None, 'Did you mean "steps"?'),
        ({"layout": {"objects": [TRUCK, {"caption": " "}]}}, 1, "blank"),
        ({"layout": {"objects": [TRUCK, {"caption": "a unicorn"}]}}, 1, "unicorn"),
    ]:
        response = post_generate(studio, **body)
        (problem,) = response.json()["problems"]
        assert (response.status_code, problem["object"]) == (422, index) and cause in problem["message"]
    assert forward_blocker.call_count == 0


def test_requests_never_open_files_named_in_layout(studio, tmp_path):
    mesh, photo, opened_files = tmp_path / "private.obj", tmp_path / "private.png", []
    mesh.write_text("v 0 0 0\nv 1 0 0\nv 0 1 1\nf 1 2 3\n")
    Image.new("RGB", (8, 8)).save(photo)
    image = encode_base64(photo.read_bytes())
    sys.addaudithook(
        lambda event, args: event == "open" and args[0] in (str(mesh), str(photo)) and opened_files.append(args)
    )
    mesh_layouts = [{"objects": [TRUCK | {"mesh": mesh_value}]} for mesh_value in (str(mesh), {"file": str(mesh)})]
    for layout in [*mesh_layouts, LAYOUT | {"file_name": str(photo)}]:
        requests = [(f"/api/{name}", {"layout": layout}) for name in ("generate", "check", "guide", "turntable")]
        requests += [
            ("/api/edit", {"image": image, "layout": LAYOUT, "before": LAYOUT, key: layout})
            for key in ("layout", "before")
        ]
        for path, body in requests:
            response = studio.client.post(path, json=body)
            assert response.status_code == 422 and "file" in response.json()["error"], path
    for layout in mesh_layouts:
        record = {"layout": layout, "settings": {}, "options": {}}
        files = {"user.json": json.dumps(layout).encode(), "user.png": encode_png(Image.new("RGB", (8, 8)), record)}
        for name, content in files.items():  # The studio opens the layout, and then asks for the file.
            response = post_generate(studio, layout=upload_file(studio, name, content).json()["layout"])
            assert response.status_code == 422 and '"private.obj" is not uploaded' in response.json()["error"]
    assert "not base64" in studio.client.post("/api/detect", json={"image": str(photo)}).json()["error"]
    assert opened_files == []


def test_results_route_serves_only_studio_files(studio):
    studio.output_directory.mkdir()
    user_file, link = studio.output_directory / "holiday.png", studio.output_directory / f"studio-{'0' * 16}.png"
    Image.new("RGB", (128, 128)).save(user_file)
    link.symlink_to(user_file)
    for url in f"/results/{user_file.name}", f"/results/{link.name}", f"/results/..%2Fstudio%2F{user_file.name}":
        assert studio.client.get(url).status_code == 404
        edit = {"image": url, "before": LAYOUT, "layout": LAYOUT}
        assert studio.client.post("/api/edit", json=edit).status_code == 404


def test_upload_errors_include_file_name(studio):
    oversized_png = encode_image(Image.new("1", (8000, 8000)))
    assert (
        upload_file(studio, "oversized.png", oversized_png).json()["error"]
        == "oversized.png is 8000 x 8000. The limit is 50 megapixels."
    )
    assert upload_file(studio, "empty.json", b"{}").json()["error"].startswith("empty.json describes no scene")
    assert upload_file(studio, "notes.txt", b"words").json()["error"].startswith("notes.txt cannot be read as an image")


def test_upload_applies_exif_orientation_and_strips_gps(studio):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.Base.GPSInfo] = {ExifTags.GPS.GPSLatitudeRef: "N"}
    result = upload_file(studio, "photo.jpg", encode_image(Image.new("RGB", (60, 30)), "JPEG", exif=exif)).json()
    with Image.open(studio.output_directory / result["image"]["name"]) as saved_image:
        assert (saved_image.size, dict(saved_image.getexif()), result["layout"]["aspect"]) == ((30, 60), {}, 0.5)


def test_edit_rejects_background_change_and_drops_stale_prompt(studio):
    before = LAYOUT | {"prompt": "a red truck on grass"}
    body = {"image": encode_base64(encode_image(Image.new("RGB", (64, 32)))), "before": before, "steps": 1}
    rejected = studio.client.post("/api/edit", json=body | {"layout": before | {"background": "on snow"}})
    assert rejected.status_code == 422 and "background" in rejected.json()["error"]
    edited = decode_response_image(studio.client.post("/api/edit", json=body | {"layout": before | {"objects": []}}))
    layout = Layout.parse(json.loads(edited.info["poseadapter"])["layout"])
    assert (layout.full_prompt, layout.aspect) == ("on grass", 2)


def test_queue_limit_and_job_cancellation(studio, forward_blocker, monkeypatch):
    monkeypatch.setattr("poseadapter.web.api.jobs.MAX_JOBS", 3)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(post_generate, studio, "running", steps=10)
        assert forward_blocker.reached.wait(120)
        waiting = pool.submit(post_generate, studio, "waiting")
        wait_for_jobs(studio, 2)
        assert "in the queue already" in post_generate(studio, "waiting").json()["error"]
        assert post_generate(studio, layout={"objects": [{"caption": "a unicorn"}]}).status_code == 422
        last = pool.submit(post_generate, studio, seed=5)
        wait_for_jobs(studio, 3)
        assert (post_generate(studio).status_code, post_generate(studio).headers["retry-after"]) == (429, "1")
        assert studio.client.get("/api/jobs/running").json() == {"state": "running", "progress": pytest.approx(0.1)}
        assert studio.client.get("/api/jobs/waiting").json() == {"state": "waiting", "progress": 0}
        for name, request in ("waiting", waiting), ("running", running):
            assert studio.client.delete(f"/api/jobs/{name}").status_code == 204
            assert request.result().status_code == 409
        forward_blocker.release.set()
    assert forward_blocker.call_count == 2 + 2 and len(list(studio.output_directory.iterdir())) == 1
    assert (
        decode_response_image(last.result()).tobytes()
        == draw(studio.pipe, Layout.parse(LAYOUT), Settings(5, 2)).tobytes()
    )
    assert studio.client.get("/api/jobs/running").status_code == 404


def test_client_disconnect_cancels_job(studio, forward_blocker):
    body, url = json.dumps({"layout": LAYOUT}), httpx.URL(studio.url)
    head = "POST /api/generate HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        assert forward_blocker.reached.wait(120)
    wait_for_jobs(studio, 0)
    forward_blocker.release.set()
    studio.service.generation_executor.submit(int).result()
    assert forward_blocker.call_count == 2 and not studio.output_directory.exists()


@pytest.mark.parametrize("status", [200, 503])
def test_requests_block_until_model_load_or_shutdown(start_studio, demo_pipeline, status):
    studio = start_studio(demo_pipeline, loaded=False)
    with ThreadPoolExecutor() as pool:
        pending_request = pool.submit(post_generate, studio)
        wait_for_jobs(studio, 1)
        assert studio.client.get("/api/model").json()["ready"] is False
        studio.service.start(demo_pipeline) if status == 200 else studio.service.close()
    assert pending_request.result().status_code == status


def test_slow_plan_does_not_block_generation(studio, mock_llm):
    with ThreadPoolExecutor() as pool:
        plan = pool.submit(studio.client.post, "/api/plan", json={"instruction": "a duck"})
        assert mock_llm.called.wait(120)
        assert post_generate(studio).status_code == 200
        mock_llm.release.set()
    assert plan.result().json()["objects"][0]["azimuth"] == 90


def test_detect_returns_caption_and_box(studio):
    photo = "data:image/png;base64," + encode_base64(encode_image(render(Layout.parse(LAYOUT), 128)))
    (detected,) = studio.client.post("/api/detect", json={"image": photo}).json()["objects"]
    assert detected["caption"] == "a red truck" and compute_box_iou(detected["box"], TRUCK["box"]) > 0.6


@pytest.mark.parametrize("adapter", [True, False], ids=["adapter", "stock"])
@pytest.mark.parametrize("family", ["sd3", "flux2", "z-image"])
def test_image_endpoints_support_each_family(start_studio, make_pipe, family, adapter):
    pipe = make_pipe(family=family)
    if not adapter:
        pipe.unload_pose_adapter()
    studio, layout = start_studio(pipe), LAYOUT | {"width": 64, "height": 32}
    scene = {"layout": layout, "steps": 2, "guidance_scale": 2, "negative_prompt": "blur"}
    if not adapter:
        scene["guide_strength"] = 0.5
    control = studio.client.post("/api/check", json=scene).json()["control"]
    assert control == ("the adapter" if adapter else "regional attention and a guide image")
    first = post_generate(studio, **scene)
    rotated_layout = layout | {"objects": [TRUCK | {"azimuth": 225}]}
    assert (
        decode_response_image(first).tobytes()
        != decode_response_image(post_generate(studio, **scene | {"layout": rotated_layout})).tobytes()
    )

    edit = scene | {"image": first.headers["content-location"], "before": layout, "layout": rotated_layout, "margin": 0}
    changed = (
        np.asarray(decode_response_image(studio.client.post("/api/edit", json=edit)))
        != np.asarray(decode_response_image(first))
    ).any(2)
    assert changed[10:25, 7:44].any() and not changed[:, 46:].any()
    assert decode_response_image(studio.client.post("/api/turntable", json=scene | {"frames": 2})).n_frames == 2
    guide = decode_response_image(studio.client.post("/api/guide", json={"layout": layout}))
    assert guide.size == (512, 256) and compute_box_iou(np.divide(guide.getbbox(), guide.size * 2), TRUCK["box"]) > 0.5


def test_depth_reordering_moves_past_next_overlapping_object():
    boxes = [0.1, 0.1, 0.5, 0.5], [0.7, 0.1, 0.9, 0.6], [0.3, 0.3, 0.6, 0.9]
    layout = Layout.parse({"objects": [{"caption": "a dog", "box": box} for box in boxes]})
    assert compute_reordered_depths(layout, 0, nearer=True) == [1, 3, 2]
    assert compute_reordered_depths(layout, 2, nearer=False) == [2, 1, 3]
    assert compute_reordered_depths(layout, 1, nearer=False) == [2, 3, 1]
    reordered_layout = layout.replace(
        objects=[x.replace(depth=d) for x, d in zip(layout.objects, (1, 3, 2), strict=True)]
    )
    assert sorted(map(list, find_affected_boxes(layout, reordered_layout))) == [boxes[0], boxes[2]]  # excludes boxes[1]
    assert compute_reordered_depths(layout, 2, nearer=True) == [None] * 3
    metric_layout = layout.replace(
        objects=[x.replace(depth=d) for x, d in zip(layout.objects, (30, 12.5, 4), strict=True)]
    )
    assert compute_reordered_depths(metric_layout, 0, nearer=True) == [4, 30, 12.5]
