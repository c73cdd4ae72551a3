"""Each feature as a command, a Python call and an HTTP request that do the same work."""

import base64
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, get_args

import trimesh

from benchmarks import interface_inputs as inputs
from poseadapter import Layout, compare, editing, evaluate, train, turntable
from poseadapter.backbones.quantization import check_quantization
from poseadapter.drawing import draw_scene
from poseadapter.errors import PoseAdapterError
from poseadapter.io.images import encode_png
from poseadapter.rendering.exports import ExportFormat, export_layout

TOYS = {"model": str(inputs.TESTBED)}
CONTROLNET = TOYS | {"controlnet": str(inputs.TESTBED.with_name("testbed-controlnet"))}
KLEIN, OPEN_VOCABULARY = "klein", "open-vocabulary"
GGUF, FLOAT8, LORA = "q4.gguf", "float8.safetensors", "lora.safetensors"


class InterfaceCase(NamedTuple):
    """One feature. None means that the interface does not offer it."""

    name: str
    model_options: dict[str, str] | None  # None if it needs no model
    command: Sequence[object]  # without the model's options
    call: Callable[..., object] | None = None  # it takes the pipeline
    request: Callable[..., object] | None = None  # it takes a function of an endpoint's name and the body's fields


def save_layout(path, layout):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(json.dumps(layout))
    return path


def encode_file(path):
    return base64.b64encode(Path(path).read_bytes()).decode()


def upload_file(post, path):
    return json.loads(post("uploads", name=path, content=encode_file(path)))


def create_sampling_case(name, model_options, layout, *arguments, **settings):
    path = save_layout(f"{name}.json", layout)
    return InterfaceCase(
        name,
        model_options,
        ["sample", path, *arguments],
        lambda pipe: pipe(layout=path, **settings),
        lambda post: post("generate", layout=layout, **settings),
    )


def create_file_case(name, model_options, layout, key, path):
    """Return a sampling case whose first object has the file at `path` as its `key`."""
    return create_sampling_case(name, model_options, inputs.update_first_object(layout, **{key: path}))._replace(
        request=lambda post: post(
            "generate", layout=inputs.update_first_object(layout, **{key: upload_file(post, path)})
        )
    )


def create_training_case(name, size, *overrides):
    overrides = ["experiment=debug", f"train.steps={size.step_count}", *overrides]
    directory = name.replace(" ", "-")
    return InterfaceCase(
        name,
        None,
        ["train", *overrides, f"output_dir={directory}/command"],
        lambda _: train([*overrides, f"output_dir={directory}/call"]),
    )


def iter_generation_cases(size):
    """Write the inputs of `size` to the working directory, and yield the cases that need a model."""
    layout, scene = (
        build(size.object_count, size.image_size) for build in (inputs.build_layout, inputs.build_3d_layout)
    )
    pair, count = inputs.build_layout(2, size.image_size), size.image_count
    inputs.write_photo("photo.jpg", size.photo_size)
    inputs.write_photo("image.png", size.image_size)
    trimesh.creation.icosphere(size.subdivisions).export("mesh.glb")
    for path, content in ("layout.json", layout), ("scene.json", scene), ("pair.json", pair):
        save_layout(path, content)
    for index in range(count):
        save_layout(f"benchmark/{index}.json", inputs.update_first_object(pair, azimuth=30 * index))
    edited = inputs.update_first_object(layout, azimuth=90)

    yield create_sampling_case("Regional attention", TOYS, layout, "--guide-strength", 0, guide_strength=0)
    yield create_sampling_case("A 3D layout with its guide", TOYS, scene)
    yield create_file_case("A mesh", TOYS, layout, "mesh", "mesh.glb")
    yield InterfaceCase(
        "A guide image",
        TOYS,
        ["sample", "layout.json", "--guide", "photo.jpg"],
        lambda pipe: pipe(layout=layout, guide_image="photo.jpg"),
        lambda post: post("generate", layout=layout, guide=upload_file(post, "photo.jpg")),
    )
    yield InterfaceCase(
        "An orbit",
        TOYS,
        ["turntable", "scene.json", "--orbit", "--frames", count],
        lambda pipe: turntable.gif(list(turntable.draw_frames(pipe, turntable.orbit(Layout.parse(scene), count)))),
    )
    yield create_sampling_case("The ControlNet", CONTROLNET, layout, "--contact-sheet")
    yield create_sampling_case("The ControlNet: one pass", CONTROLNET, layout, "--no-regions", regions=False)
    yield InterfaceCase(
        "The ControlNet: many layouts",
        CONTROLNET,
        ["sample", "benchmark"],
        lambda pipe: pipe(layout=sorted(Path("benchmark").iterdir())),
        lambda post: [post("generate", layout=json.loads(path.read_text())) for path in Path("benchmark").iterdir()],
    )
    yield InterfaceCase(
        "The ControlNet: edit",
        CONTROLNET,
        ["edit", "image.png", "--layout", "layout.json", "--to", save_layout("edited.json", edited)],
        lambda pipe: editing.edit(pipe, "image.png", layout, edited),
        lambda post: post("edit", image=encode_file("image.png"), before=layout, layout=edited),
    )
    yield InterfaceCase(
        "The ControlNet: turntable",
        CONTROLNET,
        ["turntable", "pair.json", "--object", 1, "--frames", count],
        lambda pipe: turntable.gif(list(turntable.draw_frames(pipe, turntable.sweep(Layout.parse(pair), 0, count)))),
        lambda post: post("turntable", layout=pair, frames=count),
    )
    yield InterfaceCase(
        "The ControlNet: evaluate",
        CONTROLNET,
        ["evaluate", "benchmark", "--judge", "rendered", "--out", "command-report"],
        lambda pipe: evaluate(pipe, "benchmark", "call-report", judge="rendered"),
    )
    dataset_command = ["dataset", "generate", "--count", 6 * count, "--attempts", 1]  # it fails if it keeps no image
    yield InterfaceCase(
        "The ControlNet: dataset generate",
        CONTROLNET,
        [*dataset_command, "--categories", "truck,duck", "--out", "generated"],
    )
    yield create_sampling_case("The ControlNet: fast mode", CONTROLNET | {"speedup": 2.5}, layout)
    Path("captions.txt").write_text("a red truck\na blue boat\na yellow chair\na green dog\n")
    # The test bed knows only the toys' proportions, so the evaluator needs a low threshold.
    scene_arguments = ["--captions", "captions.txt", "--background", "on sand", "--threshold", 0.2]
    scene_arguments += ["--max-objects", min(size.object_count, 8), "--judge", "rendered"]
    yield InterfaceCase(
        "The ControlNet: dataset generate in 3D",
        CONTROLNET | {"model": f"../{OPEN_VOCABULARY}"},
        [*dataset_command, *scene_arguments, "--out", "generated-3d"],
    )
    yield create_sampling_case("klein with a clay render", {"model": f"../{KLEIN}"}, layout)
    yield create_file_case("klein with a photo", {"model": f"../{KLEIN}"}, layout, "image", "photo.jpg")
    yield InterfaceCase(
        "klein: evaluate with described layouts",
        {"model": f"../{KLEIN}"},
        ["evaluate", "benchmark", "--describe-layout", "--judge", "rendered", "--out", "described"],
        lambda pipe: evaluate(pipe, "benchmark", describe_layout=True, judge="rendered"),
    )
    variants = {
        "GGUF": {"model": f"../{GGUF}", "base_model": TOYS["model"]},
        "Float8": {"model": f"../{FLOAT8}", "base_model": TOYS["model"]},
        "A LoRA": TOYS | {"lora": f"../{LORA}"},
    }
    with suppress(PoseAdapterError):  # it needs a GPU
        check_quantization("nf4")
        variants["nf4"] = TOYS | {"quantize": "nf4"}
    for name, model_options in variants.items():
        yield create_sampling_case(name, model_options, layout, "--guide-strength", 0, guide_strength=0)
    inputs.write_adapter_subclass("subclass")
    yield create_sampling_case("An adapter", {"model": "demo"}, layout)
    subclass_options = {"model": "demo", "adapter": "subclass", "adapter_class": inputs.ADAPTER_CLASS}
    yield create_sampling_case("An adapter subclass", subclass_options, layout)


def iter_conversion_cases(size):
    """Write the inputs of `size` to the working directory, and yield the cases that need no model."""
    scene = inputs.build_3d_layout(size.object_count, size.export_size)
    save_layout("export.json", scene)
    for index in range(size.layout_count):
        save_layout(f"layouts/{index}.json", inputs.build_3d_layout(1 + index % 4, (512, 512)))
    inputs.write_gltf_scene("scene.glb", size.object_count, size.subdivisions)
    inputs.write_kitti_frames(Path("frames"), size.layout_count)

    for name in get_args(ExportFormat):
        yield InterfaceCase(
            f"Export: {name}",
            None,
            ["layout", "export", "export.json", "--format", name],
            lambda _, name=name: export_layout(Layout.load("export.json"), name),
            lambda post, name=name: post("export", layout=scene, format=name),
        )
    yield InterfaceCase("Export: a directory", None, ["layout", "export", "layouts", "--format", "cnocs"])
    save_layout("overlay.json", inputs.update_first_object(scene, caption="красный грузовик, 赤いトラック"))
    yield InterfaceCase(
        "An overlay with a plan view",
        None,
        ["layout", "show", "overlay.json"],
        lambda _: encode_png(draw_scene(Layout.load("overlay.json"))),
    )
    yield InterfaceCase("glTF import", None, ["layout", "import", "--format", "gltf", "scene.glb", "--out", "imported"])
    yield InterfaceCase(
        "Rendered scenes", None, ["dataset", "synthetic", "--count", size.layout_count, "--out", "toys"]
    )
    for name, arguments in {
        "COCO export with masks": "export toys --format coco --out coco",
        "KITTI import": "kitti frames --out streets",
        "KITTI export": "export streets --format kitti --out kitti",
    }.items():
        yield InterfaceCase(name, None, ["dataset", *arguments.split()])
    yield create_training_case("Training", size)
    yield create_training_case("Training a subclass", size, f"model._target_={inputs.ADAPTER_CLASS}")
    command = ["compare", "command-report", "call-report", "--format", "latex", "--published"]
    yield InterfaceCase("Compare", None, command, lambda _: compare(dict.fromkeys("ab", "call-report"), published=True))
