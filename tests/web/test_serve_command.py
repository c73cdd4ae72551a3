"""`poseadapter serve` as a process with concurrent clients."""

import io
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from PIL import Image

from poseadapter import Layout
from poseadapter.sampling import Settings, draw
from poseadapter.web.server import create_app, serve_in_background

CLIENT_COUNT, REQUEST_COUNT = 8, 200


def build_request(seed):
    truck = {"caption": "a red truck", "box": [0.1, 0.2, 0.8, 0.9], "azimuth": 7 * seed % 360}
    return {"layout": {"objects": [truck], "width": 64, "height": 64}, "seed": seed, "steps": 2}


@pytest.mark.parametrize("command", ["serve", "studio"])
def test_port_conflict_is_reported_before_model_loads(cli, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serve_in_background(create_app("Another"), 0) as url:
        result = cli(command, "--port", port := httpx.URL(url).port)
    assert result.exit_code == 1 and f"Port {port} " in result.stderr and "demo" not in result.stderr


@pytest.mark.slow
def test_concurrent_clients_get_correct_images_without_memory_growth(demo_pipeline, tmp_path):
    command = [sys.executable, "-m", "poseadapter", "serve", "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            url, rss_megabytes = server.stdout.readline().strip(), []

            def run_client(seeds):
                with httpx.Client(base_url=url, timeout=300, trust_env=False) as http:
                    return {
                        n: http.post("/api/generate", json=build_request(n)).raise_for_status().content for n in seeds
                    }

            pngs = {}
            with ThreadPoolExecutor(CLIENT_COUNT) as pool:
                for start in range(0, REQUEST_COUNT, 40):
                    for responses in pool.map(
                        run_client, (range(start + n, start + 40, CLIENT_COUNT) for n in range(CLIENT_COUNT))
                    ):
                        pngs |= responses
                    rss_megabytes.append(psutil.Process(server.pid).memory_info().rss / 2**20)
            server.send_signal(signal.SIGTERM)
            assert server.wait(120) == 0
        finally:
            server.kill()
    print("Resident MB after each 40 requests:", [round(value, 1) for value in rss_megabytes])
    assert rss_megabytes[-1] - rss_megabytes[0] < 10
    assert list(tmp_path.iterdir()) == [] and len(pngs) == REQUEST_COUNT
    for seed, content in pngs.items():
        image = Image.open(io.BytesIO(content))
        assert json.loads(image.info["poseadapter"])["settings"]["seed"] == seed
        expected = draw(demo_pipeline, Layout.parse(build_request(seed)["layout"]), Settings(seed, 2))
        assert image.tobytes() == expected.tobytes()
