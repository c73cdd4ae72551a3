"""The parts of the API that need no model: exports and the reference page."""

import base64
import json
import subprocess
import sys
from typing import get_args

import httpx
import pytest
import trimesh

from poseadapter.planner import PlannerOptions
from poseadapter.rendering.exports import ExportFormat
from poseadapter.sampling import ModelOptions
from poseadapter.web.api.routes import create_api_app
from poseadapter.web.api.service import ModelService
from poseadapter.web.server import serve_in_background

TRUCK = {"caption": "a red truck", "box": [0.1, 0.3, 0.7, 0.8], "azimuth": 45}
CONE_GLB = trimesh.creation.cone(1, 2).export(file_type="glb")


def upload_mesh(client):
    return client.post("/api/uploads", json={"name": "cone.glb", "content": base64.b64encode(CONE_GLB).decode()}).json()


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    service = ModelService(ModelOptions(), PlannerOptions(), has_model=False)
    with (
        serve_in_background(create_api_app(service, tmp_path_factory.mktemp("uploads")), 0) as url,
        httpx.Client(base_url=url, timeout=120, trust_env=False) as client,
    ):
        yield client


@pytest.mark.parametrize("export_format", get_args(ExportFormat))
def test_export_equals_command(client, cli, tmp_path, export_format):
    mesh = upload_mesh(client)
    objects = [{"caption": "fog"}, TRUCK | {"mesh": mesh}, {"caption": "a dog", "box": [0.5, 0.5, 0.9, 0.9]}]
    layout = {"objects": objects, "background": "on grass", "aspect": 4}
    (tmp_path / "cone.glb").write_bytes(CONE_GLB)
    (tmp_path / "scene.json").write_text(json.dumps(layout))
    command = cli(
        "layout",
        "export",
        tmp_path / "scene.json",
        "--format",
        export_format,
        "--resolution",
        64,
        "--out",
        tmp_path / "out",
    )

    result = client.post("/api/export", json={"layout": layout, "format": export_format, "resolution": 64}).json()
    contents = [base64.b64decode(file["content"]) for file in result["files"]]
    if export_format == "layout":
        assert json.loads(contents[0])["objects"][1]["mesh"] == mesh | {"front": "+z", "up": "+y"}
    else:
        assert contents == [(tmp_path / path).read_bytes() for path in command.stdout.splitlines()]
        assert result["notes"] and all(note in command.stderr for note in result["notes"])
    assert [file["object"] for file in result["files"]] == ([None, 1, 2] if export_format == "masks" else [None])
    assert (result["size"], result["captions"]) == ([128, 32], ["fog", "a red truck", "a dog"])
    assert result["prompt"] == "fog, a red truck, a dog, on grass"


def test_invalid_export_reports_cause(client):
    for fields, cause in [
        ({"format": "normals"}, "'cnocs'"),
        ({"resolution": 5000}, "from 16 to 4096"),
        ({"layout": {"width": 8192, "height": 8192}}, "8192 x 8192"),
    ]:
        response = client.post("/api/export", json={"layout": {"objects": [TRUCK]}, "format": "depth"} | fields)
        assert response.status_code == 422 and cause in response.json()["error"]


def test_model_endpoints_name_no_model_option(client, cli):
    scene = {"layout": {"objects": [TRUCK]}}
    for endpoint, body in {
        "generate": scene,
        "check": scene,
        "turntable": scene,
        "plan": {"instruction": "a dog"},
    }.items():
        response = client.post(f"/api/{endpoint}", json=body)
        assert response.status_code == 501 and "--no-model" in response.json()["error"]
    assert client.post("/api/guide", json=scene).status_code == 200
    assert client.get("/api/model").json().items() >= {"model": None, "ready": False, "jobs": 0}.items()
    assert "cannot be combined" in cli("serve", "--no-model", "--model", "demo", "--port", 0).stderr


def test_reference_page_lists_api_and_loads_only_local_files(client, page):
    requested_urls, console_messages = [], []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.on("console", lambda message: console_messages.append(message.text))
    page.goto(base_url := str(client.base_url))
    openapi = client.get("/openapi.json").json()
    assert page.locator("section:has(.badge) h2").all_inner_texts() == [
        f"{method.upper()}\n{path}" for path, methods in openapi["paths"].items() for method in methods
    ]
    row = page.locator("#generate_api_generate_post tr", has_text="Denoising steps")
    assert row.inner_text().split("\t") == ["steps", "integer, ≥ 1, ≤ 1000", "Denoising steps."]
    broken_links = "links => links.map(link => link.hash).filter(hash => !document.getElementById(hash.slice(1)))"
    assert page.eval_on_selector_all("a[href^='#']", broken_links) == []
    assert page.evaluate("getComputedStyle(document.querySelector('nav')).position") == "sticky"
    assert console_messages == [] and all(url.startswith(base_url) for url in requested_urls)


@pytest.mark.slow
def test_no_model_server_imports_no_torch_and_deletes_uploads(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    script = (
        "import atexit, runpy, sys; atexit.register(lambda: print('torch' in sys.modules)); "
        "runpy.run_module('poseadapter', run_name='__main__')"
    )
    command = [sys.executable, "-c", script, "serve", "--no-model", "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            with httpx.Client(base_url=server.stdout.readline().strip(), timeout=120, trust_env=False) as client:
                body = {"layout": {"objects": [TRUCK | {"mesh": upload_mesh(client)}]}, "resolution": 64}
                client.post("/api/export", json=body | {"format": "guide"}).raise_for_status()
            assert len(list(tmp_path.rglob("cone.glb"))) == 1
            server.terminate()
            assert server.communicate(timeout=120)[0] == "False\n"
        finally:
            server.kill()
    assert server.returncode == 0 and list(tmp_path.iterdir()) == []
