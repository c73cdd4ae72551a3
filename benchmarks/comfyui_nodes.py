"""The wall time of the ComfyUI nodes, against the requests that they send to `poseadapter serve`.

    python -m benchmarks.comfyui_nodes PORT [--repeats 3]

PORT is that of a ComfyUI on this machine, with `comfyui/` installed. The server has the test bed and its ControlNet.
"Nodes" is ComfyUI's own time for a workflow, and each figure is the minimum of the repeats. It needs idle cores.
"""

import argparse
import json
import random
import time
from contextlib import chdir
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import httpx

from benchmarks import interface_inputs as inputs
from benchmarks.interface_cases import CONTROLNET, upload_file
from benchmarks.interfaces import measure_seconds, post_request, run_server


def time_workflow(comfyui, layout, nodes):
    """Return the seconds of the layout node and `nodes`, which maps each id to a class name and its inputs."""
    nodes = nodes | {
        "layout": ("PoseAdapterLayout", {"json": json.dumps(layout)}),
        "output": ("PreviewAny", {"source": ["last", 0]}),
    }
    prompt = {key: {"class_type": class_name, "inputs": values} for key, (class_name, values) in nodes.items()}
    prompt_id = comfyui.post("/prompt", json={"prompt": prompt}).raise_for_status().json()["prompt_id"]
    while not (history := comfyui.get(f"/history/{prompt_id}").json()):
        time.sleep(0.5)
    events = dict(history[prompt_id]["status"]["messages"])
    if "execution_error" in events:
        raise RuntimeError(events["execution_error"]["exception_message"])
    return (events["execution_success"]["timestamp"] - events["execution_start"]["timestamp"]) / 1000


def iter_cases(comfyui, url, size):
    """Yield each case's name, its image size, a function from a layout to the equivalent requests, and its nodes."""
    post, common_inputs = partial(post_request, url), {"layout": ["layout", 0], "port": urlsplit(url).port}
    export_inputs = common_inputs | {"resolution": 1024}
    inputs.write_photo("photo.jpg", size.photo_size)
    upload = comfyui.post("/upload/image", files={"image": ("photo.jpg", Path("photo.jpg").read_bytes())}).json()

    def request_exports(layout):
        for name in "cnocs", "depth", "guide", "masks":
            post("export", layout=layout, format=name)

    def request_exports_with_photo(layout):
        request_exports(inputs.update_first_object(layout, image=upload_file(post, "photo.jpg")))

    generate_nodes = {"last": ("PoseAdapterGenerate", common_inputs | {"seed": 0})}
    yield "Generate", size.image_size, lambda layout: post("generate", layout=layout), generate_nodes
    yield "Export", size.export_size, request_exports, {"last": ("PoseAdapterExport", export_inputs)}
    photo_nodes = {
        "photo": ("LoadImage", {"image": upload["name"]}),
        "attach": ("PoseAdapterAttach", {"layout": ["layout", 0], "object_number": 1, "photo": ["photo", 0]}),
        "last": ("PoseAdapterExport", export_inputs | {"layout": ["attach", 0]}),
    }
    yield "Attach a photo, and export", size.export_size, request_exports_with_photo, photo_nodes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("port", type=int)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print("| Workflow | Input | Requests | Nodes |\n| --- | --- | ---: | ---: |")
    with (
        run_server(CONTROLNET) as (_, url),
        httpx.Client(base_url=f"http://127.0.0.1:{options.port}", trust_env=False) as comfyui,
        TemporaryDirectory() as temporary_directory,
        chdir(temporary_directory),
    ):
        for size_name, size in inputs.INPUT_SIZES.items():
            for name, image_size, request, nodes in iter_cases(comfyui, url, size):
                scene, timings = inputs.build_3d_layout(size.object_count, image_size), []
                for _ in range(options.repeats):
                    # Each layout is new, since ComfyUI caches the outputs of nodes.
                    layout = inputs.update_first_object(scene, heading=random.uniform(0, 360))
                    request_seconds = measure_seconds(partial(request, layout), time.perf_counter)
                    timings.append((request_seconds, time_workflow(comfyui, layout, nodes)))
                cells = (f"{min(column):.2f}" for column in zip(*timings, strict=True))
                print(f"| {name} | {size_name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
