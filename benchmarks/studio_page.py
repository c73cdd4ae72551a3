"""Benchmark the studio in Chromium with the demo model.

python benchmarks/studio_page.py speed                startup time, and latency from drag end to image
python benchmarks/studio_page.py speed --against DIR  the same, interleaved with the checkout in DIR
python benchmarks/studio_page.py screenshots          docs/images/studio.png, and more in outputs/screenshots
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
from playwright.sync_api import sync_playwright

ROOT = Path(__file__).resolve().parents[1]
DRAG_COUNT = 7
# Resolves, in milliseconds, at the first frame painted after the next result has loaded.
LATENCY_SCRIPT = """() => {
  window.latency = new Promise((resolve) => {
    addEventListener("pointerup", ({ timeStamp }) => {
      const stop = () => requestAnimationFrame(() => resolve(performance.now() - timeStamp));
      document.querySelector("#stage img").addEventListener("load", stop, { once: true });
    }, { once: true, capture: true });
  });
}"""


@contextmanager
def launch_chromium():
    executable = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-gpu"])


def get_cpu_time(process):
    return sum(process.cpu_times()[:2])


@contextmanager
def start_studio(browser, checkout, timings):
    """Yield the page with its first image, and the server process. Append startup (wall, CPU) seconds to `timings`."""
    with (
        tempfile.TemporaryDirectory() as output_directory,
        browser.new_context(viewport={"width": 1366, "height": 800}) as context,
    ):
        page = context.new_page()
        page.set_default_timeout(300_000)
        command = [sys.executable, "-m", "poseadapter", "studio", "--port", "0", "--out", output_directory]
        environment, start = os.environ | {"PYTHONPATH": str(checkout)}, time.perf_counter()
        with psutil.Popen(command, cwd=checkout, env=environment, stdout=subprocess.PIPE, text=True) as server:
            try:
                page.goto(server.stdout.readline().strip(), wait_until="commit")
                for name, selector in ("Start to a usable page", ".ready .box"), ("Start to an image", "#history img"):
                    page.wait_for_selector(selector)
                    timings[name].append((time.perf_counter() - start, get_cpu_time(server)))
                yield page, server
            finally:
                server.terminate()


def measure_drag(page, selector, dx, dy):
    """Drag `selector` by (`dx`, `dy`) pixels, and return the seconds from mouse release to the new image."""
    box = page.locator(selector).first.bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    page.evaluate(LATENCY_SCRIPT)
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + dx, y + dy, steps=4)
    page.mouse.up()
    return page.evaluate("window.latency") / 1000


def measure_latency(checkouts, round_count):
    timings = {checkout: defaultdict(list) for checkout in checkouts}
    with launch_chromium() as browser:
        for round_index in range(round_count):
            with ExitStack() as exit_stack:
                order = checkouts[:: (-1) ** round_index]
                studios = {
                    directory: exit_stack.enter_context(start_studio(browser, directory, timings[directory]))
                    for directory in order
                }
                for drag_index in range(DRAG_COUNT):
                    for checkout, (page, server) in studios.items():
                        start_cpu_time = get_cpu_time(server)
                        seconds = measure_drag(page, ".box", 40 * (-1) ** drag_index, -6)
                        timings[checkout]["A drag's end to its image"].append(
                            (seconds, get_cpu_time(server) - start_cpu_time)
                        )
    machine = f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}"
    print(f"Medians of {round_count} starts and {round_count * DRAG_COUNT} drags, {machine}")
    for checkout, metrics in timings.items():
        for name, samples in metrics.items():
            wall, cpu = map(statistics.median, zip(*samples, strict=True))
            print(f"{checkout.name}: {name}: {wall:.2f} s wall, {cpu:.2f} s of the server's CPU")


def save_screenshots():
    output_directory = Path("outputs/screenshots")
    with launch_chromium() as browser, start_studio(browser, ROOT, defaultdict(list)) as (page, _):
        for count, example in enumerate(["Face to face", "Fly-past", "Driving away", "Truck and chair"], 2):
            page.select_option("#examples", label=example)
            page.locator("#history img").nth(count - 1).wait_for()
        measure_drag(page, ".box", 6, -6)
        measure_drag(page, "#dial .knob", 2, 5)
        page.mouse.move(0, 0)
        print(readme_image := Path("docs/images/studio.png"))
        page.screenshot(path=readme_image)
        page.select_option("#examples", label="On the ground (3D)")
        page.wait_for_function("() => document.body.ariaBusy === 'false'")
        page.locator("#objects button").first.click()
        page.screenshot(path=output_directory / "3d.png")
        print(output_directory / "3d.png")
        for name, width, height in [("tablet", 820, 1180), ("tablet-wide", 1024, 768), ("phone", 390, 844)]:
            page.set_viewport_size({"width": width, "height": height})
            page.emulate_media(color_scheme="dark" if name == "tablet-wide" else "light")
            page.screenshot(path=output_directory / f"{name}.png", full_page=True)
            print(output_directory / f"{name}.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=["speed", "screenshots"])
    parser.add_argument("--against", type=Path, metavar="DIR")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.task == "speed":
        measure_latency([ROOT, *([arguments.against.resolve()] if arguments.against else [])], arguments.rounds)
    else:
        save_screenshots()
