import os
import shutil
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]

# Parallel workers and their subprocesses would otherwise each start a thread per core.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

# The hub's client overflows on a timeout of more than 24 days, if it has to wait for a connection.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", "0")) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"


@pytest.fixture(scope="session", autouse=True)
def isolate_location_index(tmp_path_factory):
    """Keep the index of file locations out of the user's cache directory."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("POSEADAPTER_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def shared():
    """The directory of real samples and reference files next to the checkout. Skips the test if it is absent."""
    directory = ROOT.parent / "shared"
    if not directory.is_dir():
        pytest.skip("needs ../shared")
    return directory


@pytest.fixture(scope="session")
def make_pipe():
    """A factory of tiny random pipelines, by default SD3.5 with three text encoders, with a non-zero adapter."""
    import torch

    from poseadapter.bench.models import build_random_adapter, build_random_pipeline

    def build_pipeline(dtype=torch.float32, t5=True, adapter=None, family="sd3", **transformer_options):
        pipe = build_random_pipeline("tiny", dtype, t5, family=family, **transformer_options)
        config = {"resolution": 64, "max_sequence_length": 16 if family == "sd3" else 48, "scene_layers": 2} | (
            adapter or {}
        )
        pipe.load_pose_adapter(build_random_adapter(pipe.transformer, **config))
        pipe.set_progress_bar_config(disable=True)
        return pipe

    return build_pipeline


@pytest.fixture
def tiny_pipe(make_pipe):
    return make_pipe()


@pytest.fixture(scope="session")
def tiny_backbone(tmp_path_factory, make_pipe):
    """The directory of the `tiny_pipe` backbone, saved by the stock pipeline."""
    from diffusers import StableDiffusion3Pipeline

    directory = tmp_path_factory.mktemp("models") / "tiny-sd3"
    components = {name: component for name, component in make_pipe().components.items() if name != "pose_adapter"}
    StableDiffusion3Pipeline(**components).save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def miniature(tmp_path_factory, cli):
    """A function from a family to its `poseadapter miniature` directory. Tests share it and must not modify it."""

    @cache
    def write_miniature(family="sd3"):
        directory = tmp_path_factory.mktemp("models") / f"mini-{family}"
        assert cli("miniature", "--family", family, "--out", directory).exit_code == 0
        return directory

    return write_miniature


@pytest.fixture(scope="session")
def demo_pipe():
    from poseadapter import PoseAdapterPipeline

    pipe = PoseAdapterPipeline.demo()
    pipe.set_progress_bar_config(disable=True)
    return pipe


@pytest.fixture(scope="session")
def cli():
    """A function that runs `poseadapter ...` in this process. An unhandled exception propagates to the test."""
    from typer.testing import CliRunner

    from poseadapter.cli.app import app

    return lambda *arguments: CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


@pytest.fixture(scope="module")
def browser():
    executable = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if executable is None:
        pytest.skip("needs Chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=["--disable-gpu", "--disable-quic"])
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    context = browser.new_context(viewport={"width": 1366, "height": 900})
    context.set_default_timeout(90_000)
    yield context.new_page()
    context.close()


@pytest.fixture
def decide():
    """A function that submits a reviewer's `verdict` on the object at `object_index` in the row at `index`."""
    from poseadapter.data.identity import get_object_id

    def submit_decision(review, index, object_index, verdict="accept", **changes):
        return review.decide_object(
            review.get_image_key(index), get_object_id(review.get_objects(index)[object_index]), verdict, changes
        )

    return submit_decision


@pytest.fixture(scope="session")
def slow_network():
    """A function that adds 120 ms of latency to each request of a page, as an SSH tunnel does."""

    def add_latency(page):
        conditions = {"offline": False, "latency": 120, "downloadThroughput": -1, "uploadThroughput": -1}
        session = page.context.new_cdp_session(page)
        session.send("Network.enable")
        session.send("Network.emulateNetworkConditions", conditions)

    return add_latency
