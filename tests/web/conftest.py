import base64
import io
import json
import threading
import uuid
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx
import numpy as np
import pytest
from PIL import Image

from poseadapter import Layout
from poseadapter.planner import PlannerOptions
from poseadapter.sampling import ModelOptions, Settings, draw, load_pipeline
from poseadapter.web.api.service import ModelService
from poseadapter.web.server import serve_in_background
from poseadapter.web.studio.app import create_studio_app


class MockLanguageModel:
    """A mock language model that blocks until `release` is set."""

    name = "scripted"

    def __init__(self):
        self.called, self.release = threading.Event(), threading.Event()

    def generate_reply(self, messages, schema):
        self.called.set()
        self.release.wait(120)
        duck = {"caption": "a yellow duck", "x": 50, "y": 50, "width": 50, "height": 50, "facing": "left"}
        return json.dumps({"objects": [duck], "background": "on sand", "camera": 10})


class StudioServer:
    """A studio served on a background thread. It can be stopped and restarted on the same port."""

    def __init__(self, pipe, output_directory, options):
        self.pipe, self.output_directory, self.options, self.url = pipe, output_directory, options, "http://127.0.0.1:0"
        self._exit_stack = ExitStack()

    def start(self, loaded=True):
        self.service = ModelService(self.options, PlannerOptions())
        app = create_studio_app(self.service, self.output_directory)
        self.url = self._exit_stack.enter_context(serve_in_background(app, urlsplit(self.url).port))
        self.client = self._exit_stack.enter_context(httpx.Client(base_url=self.url, timeout=120, trust_env=False))
        self._exit_stack.callback(self.service.close)
        if loaded:
            self.service.start(self.pipe)
        return self

    def stop(self):
        self._exit_stack.close()


@pytest.fixture(scope="session")
def demo_pipeline():
    pipe = load_pipeline(ModelOptions())
    pipe.set_progress_bar_config(disable=True)
    return pipe


@pytest.fixture
def start_studio(tmp_path):
    servers = []

    def start(pipe, options=None, loaded=True):
        servers.append(StudioServer(pipe, tmp_path / "studio", options or ModelOptions()))
        return servers[-1].start(loaded)

    yield start
    for studio in servers:
        studio.stop()


@pytest.fixture
def studio(start_studio, demo_pipeline):
    """A studio that serves the demo model."""
    return start_studio(demo_pipeline)


@pytest.fixture
def mock_llm(monkeypatch):
    model = MockLanguageModel()
    monkeypatch.setattr("poseadapter.planner.load_llm", lambda options: model)
    yield model
    model.release.set()


@pytest.fixture
def forward_blocker(studio):
    """Block forward pass number `block_at_call`: set `reached`, then wait for `release`."""

    class ForwardBlocker:
        reached, release, call_count, block_at_call = threading.Event(), threading.Event(), 0, 2

    def block_forward(*_):
        ForwardBlocker.call_count += 1
        if ForwardBlocker.call_count == ForwardBlocker.block_at_call:
            ForwardBlocker.reached.set()
            ForwardBlocker.release.wait(120)

    with studio.pipe.transformer.register_forward_pre_hook(block_forward):
        yield ForwardBlocker
        ForwardBlocker.release.set()
        studio.service.generation_executor.submit(int).result()


class StudioTab:
    """A page object for the studio. Coordinates are fractions of the canvas."""

    def __init__(self, page, studio, download_directory):
        self.page, self.studio, self.download_directory, self.requests, self.errors = (
            page,
            studio,
            download_directory,
            [],
            [],
        )
        page.on("request", lambda request: self.requests.append(request.url))
        page.on("pageerror", lambda error: self.errors.append(error))
        page.goto(studio.url)
        page.click("#more summary")

    def wait_until_idle(self):
        """Wait until no request is in flight and the image has loaded."""
        self.page.wait_for_function(
            "() => document.body.ariaBusy === 'false' && document.getElementById('image').complete"
        )

    def to_page_point(self, x, y, selector="#stage"):
        bounds = self.page.locator(selector).first.bounding_box()
        return bounds["x"] + x * bounds["width"], bounds["y"] + y * bounds["height"]

    def drag(self, start, end, selector="#stage"):
        self.drag_pixels(self.to_page_point(*start, selector), self.to_page_point(*end, selector))

    def drag_pixels(self, start, end):
        self.page.mouse.move(*start)
        self.page.mouse.down()
        self.page.mouse.move(*end, steps=2)
        self.page.mouse.up()

    def fill_input(self, name, text):
        self.page.fill(f"#{name}", text)
        self.page.locator(f"#{name}").blur()

    def rotate_first_object(self):
        self.page.locator(".box").first.focus()
        self.page.keyboard.press("Shift+A")

    def read_numbers(self, *names):
        return [float(self.page.input_value(f"#{name}")) for name in names or ("x0", "y0", "x1", "y1")]

    def open_file(self, path):
        self.page.set_input_files("#file", path)
        self.wait_until_idle()

    def get_displayed_path(self):
        self.wait_until_idle()
        return self.studio.output_directory / self.page.get_attribute("#image", "data-name")

    def read_pixels(self, selector="#image"):
        """Return the displayed image, or the one at `selector`, as an array."""
        self.wait_until_idle()
        assert self.page.is_visible(selector), self.page.locator("#status, #objects .problem").all_text_contents()
        script = """async (image) => {
          await image.decode();
          const canvas = document.createElement("canvas");
          [canvas.width, canvas.height] = [image.naturalWidth, image.naturalHeight];
          canvas.getContext("2d").drawImage(image, 0, 0);
          return canvas.toDataURL();
        }"""
        content = base64.b64decode(self.page.locator(selector).evaluate(script).partition(",")[2])
        return np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))

    def download_file(self, button):
        with self.page.expect_download() as download:
            self.page.click(button)
        path = self.download_directory / f"{uuid.uuid4().hex}-{download.value.suggested_filename}"
        download.value.save_as(path)
        return path

    def download_layout(self):
        return Layout.load(self.download_file("#save-layout"))

    def generate_expected_image(self):
        """Return the library's image for the page's saved layout and displayed settings."""
        seed, steps = (self.page.input_value(f"#{name}") for name in ("seed", "steps"))
        return np.asarray(
            draw(self.studio.pipe, self.download_layout(), Settings(int(seed), int(steps) if steps else None))
        )

    def displays_expected_image(self):
        return np.array_equal(self.read_pixels(), self.generate_expected_image())


@pytest.fixture
def open_tab(tmp_path):
    """Open a studio in a page. At teardown, assert that it raised no error and contacted no other server."""
    tabs = []

    def open_tab(page, studio):
        tabs.append(StudioTab(page, studio, tmp_path))
        return tabs[-1]

    yield open_tab
    for tab in tabs:
        assert tab.errors == []
        assert [url for url in tab.requests if not url.startswith((tab.studio.url, "data:", "blob:"))] == []


@pytest.fixture
def tab(page, studio, open_tab):
    """An idle tab on the demo studio, set to two denoising steps."""
    tab = open_tab(page, studio)
    tab.fill_input("steps", "2")
    tab.wait_until_idle()
    return tab
