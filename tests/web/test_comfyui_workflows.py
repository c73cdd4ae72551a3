"""The example workflows in a real ComfyUI, through its page.

Install `comfyui/` in a ComfyUI, start that with `--listen 127.0.0.1 --offline`, and set COMFYUI_PORT to its port.
"""

import io
import json
import os
import time
from pathlib import Path

import httpx
import numpy as np
import pytest
from PIL import Image

from poseadapter import Layout
from poseadapter.sampling import Settings, draw

ROOT = Path(__file__).parents[2]
COMFYUI_PORT = os.environ.get("COMFYUI_PORT")
BOXES_LAYOUT = {
    "background": "on grass",
    "objects": [
        {"caption": "a blue chair", "box": [0.6, 0.15, 0.94, 0.68], "azimuth": 315, "polar": 15, "depth": 2},
        {"caption": "a red truck", "box": [0.05, 0.45, 0.62, 0.92], "azimuth": 45, "polar": 15, "depth": 1},
    ],
}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not COMFYUI_PORT, reason="needs a running ComfyUI: set COMFYUI_PORT"),
]


def wait_until(get_value):
    deadline = time.monotonic() + 240
    while not (value := get_value()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return value


class ComfyPage:
    """A page object for ComfyUI."""

    def __init__(self, page, client):
        self.page, self.client = page, client
        page.goto(str(client.base_url), timeout=240_000)
        page.wait_for_function(
            "() => window.app?.graph && window.app.extensionManager?.workflow.activeWorkflow", timeout=240_000
        )

    def load_workflow(self, name, studio):
        """Open the example `name`, point it at `studio`, and return its prompt in the API's format."""
        script = """async ([workflow, port]) => {
          await app.loadGraphData(workflow);
          for (const widget of app.graph.nodes.flatMap((node) => node.widgets ?? [])) {
            if (widget.name === "port") widget.value = port;
          }
          return (await app.graphToPrompt()).output;
        }"""
        workflow = json.loads((ROOT / "comfyui" / "example_workflows" / f"{name}.json").read_bytes())
        return self.page.evaluate(script, [workflow, httpx.URL(studio.url).port])

    def queue_prompt(self, prompt):
        return self.client.post(
            "/api/prompt", json={"prompt": prompt, "client_id": self.page.evaluate("app.api.clientId")}
        ).json()

    def wait_for_result(self, prompt_id):
        return wait_until(lambda: self.client.get(f"/api/history/{prompt_id}").json())[prompt_id]

    def run_prompt(self, prompt):
        """Return the images of each output node of `prompt`, by title."""
        result = self.wait_for_result(self.queue_prompt(prompt)["prompt_id"])
        assert result["status"]["status_str"] == "success", result["status"]
        return {
            prompt[node_id]["_meta"]["title"]: [
                Image.open(io.BytesIO(self.client.get("/api/view", params=image).content)).convert("RGB").tobytes()
                for image in output.get("images", [])
            ]
            for node_id, output in result["outputs"].items()
        }


@pytest.fixture(scope="module")
def comfy_page(browser):
    with (
        httpx.Client(base_url=f"http://127.0.0.1:{COMFYUI_PORT}", timeout=120, trust_env=False) as client,
        browser.new_context(viewport={"width": 1700, "height": 1000}) as context,
    ):
        yield ComfyPage(context.new_page(), client)


def get_inputs(prompt, class_type):
    return next(node["inputs"] for node in prompt.values() if node["class_type"] == class_type)


def read_output_images(result):
    return [Image.open(path).convert("RGB").tobytes() for path in result.stdout.splitlines()]


@pytest.mark.parametrize("name", ["generate-from-json", "generate-from-boxes"])
def test_generated_image_equals_sample_command(comfy_page, studio, cli, tmp_path, name):
    layout_path = ROOT / "examples" / "truck-and-chair.json"
    if name == "generate-from-boxes":
        (layout_path := tmp_path / "boxes.json").write_text(json.dumps(BOXES_LAYOUT))
    images = comfy_page.run_prompt(comfy_page.load_workflow(name, studio))
    assert images["Save Image"] == read_output_images(cli("sample", layout_path, "--seed", 7, "--out", tmp_path))


def test_photo_and_guide_equal_local_files(comfy_page, start_studio, make_pipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    studio = start_studio(make_pipe(family="flux2"))
    Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)).save("photo.png")
    upload = comfy_page.client.post("/upload/image", files={"image": ("photo.png", Path("photo.png").read_bytes())})
    prompt = comfy_page.load_workflow("generate-from-json", studio)
    inputs = get_inputs(prompt, "PoseAdapterGenerate")
    attach_inputs = {"layout": inputs["layout"], "object_number": 1, "photo": ["photo", 0]}
    prompt["photo"] = {"class_type": "LoadImage", "inputs": {"image": upload.json()["name"]}}
    prompt["attach"] = {"class_type": "PoseAdapterAttach", "inputs": attach_inputs}
    settings = {"seed": 7, "steps": 1, "guidance_scale": 1}
    inputs |= settings | {"layout": ["attach", 0], "guide": ["photo", 0]}
    layout = json.loads(get_inputs(prompt, "PoseAdapterLayout")["json"])
    layout["objects"][0]["image"] = "photo.png"
    expected = draw(studio.pipe, Layout.parse(layout), Settings(**settings, guide="photo.png"))
    assert comfy_page.run_prompt(prompt)["Save Image"] == [expected.tobytes()]


def test_exported_images_equal_export_command(comfy_page, start_studio, cli, tmp_path):
    prompt = comfy_page.load_workflow("export-control-images", start_studio(None, loaded=False))
    (layout_path := tmp_path / "scene.json").write_text(get_inputs(prompt, "PoseAdapterLayout")["json"])
    images = comfy_page.run_prompt(prompt)
    for title in "CNOCS", "Depth", "Guide", "Masks":
        options = "--format", title.lower(), "--resolution", 512, "--out", tmp_path / title
        expected = read_output_images(cli("layout", "export", layout_path, *options))
        assert images[title] == (expected[1:] if title == "Masks" else expected) != []  # the first is the background


@pytest.mark.parametrize("name", ["z-image-depth", "regional-prompts"])
def test_real_model_workflow_lacks_only_model_files(comfy_page, studio, name):
    prompt = comfy_page.load_workflow(name, studio)
    for node in prompt.values():  # so that a ComfyUI that has the models does not run them
        node["inputs"] |= {
            key: f"missing-{value}" for key, value in node["inputs"].items() if str(value).endswith(".safetensors")
        }
    errors = [error for node in comfy_page.queue_prompt(prompt)["node_errors"].values() for error in node["errors"]]
    assert errors and all(error["extra_info"]["received_value"].endswith(".safetensors") for error in errors)


def test_interrupt_cancels_server_job_after_progress(comfy_page, studio, forward_blocker):
    prompt = comfy_page.load_workflow("generate-from-json", studio)
    get_inputs(prompt, "PoseAdapterGenerate")["steps"] = 10
    comfy_page.page.evaluate("app.api.addEventListener('progress', (event) => (window.progress = event.detail.value))")
    prompt_id = comfy_page.queue_prompt(prompt)["prompt_id"]
    comfy_page.page.wait_for_function("() => window.progress === 10", timeout=120_000)
    comfy_page.client.post("/api/interrupt", json={"prompt_id": prompt_id})
    assert comfy_page.wait_for_result(prompt_id)["status"]["messages"][-1][0] == "execution_interrupted"
    wait_until(lambda: studio.client.get("/api/model").json()["jobs"] == 0)
    assert forward_blocker.call_count == 2


def test_node_error_shows_server_message(comfy_page, studio):
    prompt = comfy_page.load_workflow("generate-from-json", studio)
    get_inputs(prompt, "PoseAdapterLayout")["json"] = '{"objects": [{"caption": "a unicorn"}]}'
    _, error = comfy_page.wait_for_result(comfy_page.queue_prompt(prompt)["prompt_id"])["status"]["messages"][-1]
    assert error["node_type"] == "PoseAdapterGenerate" and "unicorn" in error["exception_message"]
