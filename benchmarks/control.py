"""Control with no training, on the test bed: 200 unseen scenes of two toys, or two or three with the ControlNet.

    python benchmarks/control.py [--meshes DIR] [--rows bare,guide] [--scenes 200] [--sheet FILE.png]

DIR contains truck.glb (front -z), chair.glb and boat.gltf from Kenney's kits: shapes that the test bed has never seen.
"""

import argparse
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import numpy as np
import torch
import trimesh

from poseadapter.data.synthetic import KINDS, parse_caption, random_layout
from poseadapter.evaluation.evaluators import Evaluators
from poseadapter.evaluation.rendered import ToyJudge
from poseadapter.evaluation.rendered.segmentation import IMAGE_SIZE, segment_image
from poseadapter.evaluation.scoring import score_image
from poseadapter.evaluation.selection import SEED_STRIDE, compute_layout_score
from poseadapter.sampling import ModelOptions, load_pipeline
from poseadapter.turntable import contact_sheet

BATCH_SIZE = 50
MESHES = {"truck": ("truck.glb", "-z"), "chair": ("chair.glb", "+z"), "boat": ("boat.gltf", "+z")}
EVALUATORS = Evaluators(ToyJudge(), ToyJudge())


def iter_colour_matches(image, layout):
    """Yield, per object, whether its colour is the dominant toy colour in its box and covers at least 10% of it."""
    bodies = segment_image(np.asarray(image.resize((IMAGE_SIZE, IMAGE_SIZE)), np.float32)).body_masks
    for item in layout.objects:
        x0, y0, x1, y1 = (round(IMAGE_SIZE * edge) for edge in item.box)
        fractions = {colour: mask[y0:y1, x0:x1].mean() for colour, mask in bodies.items()}
        dominant_colour = max(fractions, key=fractions.get)
        yield dominant_colour == parse_caption(item.caption)[0] and fractions[dominant_colour] >= 0.1


def with_meshes(layouts, select_mesh):
    return [
        layout.replace(objects=[item.replace(mesh=select_mesh(i, item)) for i, item in enumerate(layout.objects)])
        for layout in layouts
    ]


def generate_images(pipe, layouts, candidate=0, **options):
    images = []
    for start in range(0, len(layouts), BATCH_SIZE):
        batch = layouts[start : start + BATCH_SIZE]
        seeds = [torch.Generator().manual_seed(start + i + candidate * SEED_STRIDE) for i in range(len(batch))]
        images += pipe(layout=batch, generator=seeds, **options).images
    return images


def generate_with_controlnet(pipe, layouts, **options):
    pipe = type(pipe).from_pipe(pipe)
    pipe.set_progress_bar_config(disable=True)
    pipe.load_controlnet(Path(__file__).parent / "testbed-controlnet")
    return generate_images(pipe, layouts, **options)


def generate_best_of_four(pipe, layouts, **options):
    rounds = zip(
        layouts, *(generate_images(pipe, layouts, candidate, **options) for candidate in range(4)), strict=True
    )
    return [
        max(images, key=lambda image: compute_layout_score(image, layout, EVALUATORS)) for layout, *images in rounds
    ]


def format_table_row(name, images, layouts, objects=slice(None)):
    scenes = list(zip(images, layouts, strict=True))
    rows = [row for scene in scenes for row in score_image(*scene, EVALUATORS)["objects"][objects]]
    colour_matches = [is_match for scene in scenes for is_match in list(iter_colour_matches(*scene))[objects]]
    metrics = fmean(colour_matches), *(fmean(row[key] for row in rows) for key in ("found", "iou", "facing"))
    return f"| {name} | " + " | ".join(f"{100 * metric:.1f}" for metric in metrics) + " |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=str(Path(__file__).parent / "testbed"))
    parser.add_argument("--meshes", type=Path)
    parser.add_argument(
        "--rows", default="bare,regions,guide,beside,shapes,colours,best,best-shapes,controlnet,one-pass"
    )
    parser.add_argument("--scenes", type=int, default=200)
    parser.add_argument("--seed", type=int, default=9011)
    parser.add_argument("--sheet", help="save each row's first images here")
    arguments = parser.parse_args()
    pipe = load_pipeline(ModelOptions(arguments.model, dtype="float32"))
    pipe.set_progress_bar_config(disable=True)

    def sample_scenes(kinds):
        return [random_layout(arguments.seed, index, 2, 2, kinds=kinds) for index in range(arguments.scenes)]

    toys, temporary_directory = sample_scenes(KINDS), TemporaryDirectory()
    beside = with_meshes(toys, lambda index, _: "none" if index else None)
    rows = {
        "bare": ("The bare model", generate_images, toys, {"adapter_scale": 0}),
        "regions": ("Regions alone", generate_images, toys, {"guide_strength": 0}),
        "guide": ("Regions, and a guide of the true toys", generate_images, toys, {}),
        "best": ("The same, best of 4", generate_best_of_four, toys, {}),
        "beside": ("An object with no proxy, beside one with a proxy", generate_images, beside, {}),
    }
    if arguments.meshes:
        coloured = {
            kind: {"file": str(arguments.meshes / file), "front": front} for kind, (file, front) in MESHES.items()
        }
        plain = {kind: mesh | {"file": f"{temporary_directory.name}/{kind}.stl"} for kind, mesh in coloured.items()}
        for kind in MESHES:  # an STL file has no colours, so it takes its caption's
            trimesh.load_mesh(coloured[kind]["file"]).export(plain[kind]["file"])
        shapes = with_meshes(sample_scenes(tuple(MESHES)), lambda _, item: plain[item.category])
        colours = with_meshes(shapes, lambda _, item: coloured[item.category])
        rows |= {
            "shapes": ("A guide of other shapes, in the captions' colours", generate_images, shapes, {}),
            "best-shapes": ("The same, best of 4", generate_best_of_four, shapes, {}),
            "colours": ("Those shapes in their own colours", generate_images, colours, {}),
        }
    groups = [random_layout(arguments.seed, index, 2, 3) for index in range(arguments.scenes)]
    rows |= {
        "controlnet": ("The ControlNet, with a pass per object", generate_with_controlnet, groups, {}),
        "one-pass": ("The ControlNet, `--no-regions`", generate_with_controlnet, groups, {"regions": False}),
    }
    print("| Control | Colour in its box | Found | mIoU | Acc22.5 |\n| --- | ---: | ---: | ---: | ---: |")
    sheet_entries = []
    for key, (name, generate, layouts, options) in rows.items():
        if key in arguments.rows.split(","):
            images = generate(pipe, layouts, **options)
            print(format_table_row(name, images, layouts, slice(1, 2) if key == "beside" else slice(None)), flush=True)
            sheet_entries += zip(images[:8], layouts, strict=False)
    if arguments.sheet:
        contact_sheet(*zip(*sheet_entries, strict=True)).save(arguments.sheet)


if __name__ == "__main__":
    main()
