"""The node definitions. Saved workflows store widget values by position, so add new inputs last."""

import base64
import logging
from typing import Any

import torch
from comfy.model_management import throw_exception_if_processing_interrupted
from comfy.utils import ProgressBar
from comfy_api.latest import io

from .client import DEFAULT_PORT, Client, ServerError
from .images import decode_png, encode_png
from .layouts import ANY_ORIENTATION, Attachment, LayoutInput, convert_boxes, parse_layout_json

logger = logging.getLogger(__name__)

CATEGORY = "PoseAdapter"
MODEL_DEFAULT = -1  # A numeric widget cannot be empty.
PROGRESS_TOTAL = 100
REGIONS_OPTIONS = {"default": None, "on": True, "off": False}
EXAMPLE_LAYOUT = """{
  "background": "on grass",
  "objects": [
    {"caption": "a red truck", "box": [0.1, 0.3, 0.9, 0.8], "azimuth": 45}
  ]
}"""

LayoutType = io.Custom("POSEADAPTER_LAYOUT")


def _create_port_input() -> io.Int.Input:
    tooltip = "The port of `poseadapter serve` on this machine, or of an SSH tunnel to it."
    return io.Int.Input("port", default=DEFAULT_PORT, min=1, max=65535, tooltip=tooltip)


def _create_setting_input(widget_type: Any, name: str, tooltip: str, **options: Any) -> Any:
    tooltip += f" {MODEL_DEFAULT} selects the model's default."
    return widget_type.Input(name, default=MODEL_DEFAULT, min=MODEL_DEFAULT, optional=True, tooltip=tooltip, **options)


def _log_notes(notes: list[str]) -> str:
    """Log each distinct one of `notes`, and return them as lines."""
    distinct_notes = dict.fromkeys(notes)
    for note in distinct_notes:
        logger.warning("PoseAdapter: %s", note)
    return "\n".join(distinct_notes)


class LayoutNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="PoseAdapterLayout",
            display_name="PoseAdapter Layout",
            category=CATEGORY,
            description="A layout, written as the JSON of a layout file.",
            inputs=[io.String.Input("json", multiline=True, default=EXAMPLE_LAYOUT, dynamic_prompts=False)],
            outputs=[LayoutType.Output("layout")],
        )

    @classmethod
    def execute(cls, json: str) -> io.NodeOutput:
        return io.NodeOutput(parse_layout_json(json))


class LayoutFromBoxesNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        canvas = {"default": 1024, "min": 1, "max": 16384, "tooltip": "It must equal that of the boxes' canvas."}
        return io.Schema(
            node_id="PoseAdapterLayoutFromBoxes",
            display_name="PoseAdapter Layout from Boxes",
            category=CATEGORY,
            description="A layout from bounding boxes and angles. Each box's description is its caption.",
            inputs=[
                io.MultiType.Input(
                    "boxes",
                    [io.Array, io.BoundingBox],
                    tooltip="The `elements` of Create Bounding Boxes, or any bounding boxes. Later ones are nearer.",
                ),
                io.Int.Input("width", **canvas),
                io.Int.Input("height", **canvas),
                io.String.Input("background", default="", tooltip='The setting, such as "on grass".'),
                io.String.Input(
                    "angles",
                    multiline=True,
                    default="",
                    placeholder="One line per box: azimuth, polar, rotation",
                    tooltip='One line per box, such as "45", "front-left, 15" or '
                    f'"{ANY_ORIENTATION}". An azimuth of 0 faces the viewer, and 90 faces image-left.',
                ),
                io.String.Input(
                    "captions",
                    multiline=True,
                    default="",
                    placeholder="One line per box, to replace the boxes' descriptions",
                ),
            ],
            outputs=[LayoutType.Output("layout")],
        )

    @classmethod
    def execute(cls, boxes: Any, width: int, height: int, background: str, angles: str, captions: str) -> io.NodeOutput:
        return io.NodeOutput(convert_boxes(boxes, (width, height), background, angles, captions))


class AttachNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        mesh_types = [io.File3DAny, io.File3DGLB, io.File3DGLTF, io.File3DOBJ, io.File3DPLY, io.File3DSTL]
        return io.Schema(
            node_id="PoseAdapterAttach",
            display_name="PoseAdapter Attach Photo or Mesh",
            category=CATEGORY,
            description="Set the reference photo or the mesh of one object.",
            inputs=[
                LayoutType.Input("layout"),
                io.Int.Input("object_number", default=1, min=1, max=64, tooltip="The first object is 1."),
                io.Image.Input("photo", optional=True, tooltip="A reference photo. It needs a FLUX.2 klein model."),
                io.MultiType.Input(
                    "mesh", mesh_types, optional=True, tooltip="One self-contained file, such as a GLB."
                ),
            ],
            outputs=[LayoutType.Output("layout")],
        )

    @classmethod
    def execute(
        cls, layout: LayoutInput, object_number: int, photo: torch.Tensor | None = None, mesh: Any = None
    ) -> io.NodeOutput:
        index, stem = object_number - 1, f"object-{object_number}"
        if photo is not None:
            layout = layout.attach_file(Attachment(index, "image", f"{stem}.png", encode_png(photo, "photo")))
        if mesh is not None:
            layout = layout.attach_file(Attachment(index, "mesh", f"{stem}.{mesh.format}", mesh.get_bytes()))
        return io.NodeOutput(layout)


class GenerateNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        fraction = {"max": 1, "step": 0.01, "advanced": True}
        return io.Schema(
            node_id="PoseAdapterGenerate",
            display_name="PoseAdapter Generate",
            category=CATEGORY,
            description="Generate an image of a layout, with the model of `poseadapter serve`.",
            inputs=[
                LayoutType.Input("layout"),
                _create_port_input(),
                io.Int.Input("seed", default=0, min=0, max=2**63 - 1, control_after_generate=True),
                io.Image.Input("guide", optional=True, tooltip="A guide image, which replaces the rendered one."),
                _create_setting_input(io.Int, "steps", "Denoising steps.", max=1000),
                _create_setting_input(io.Float, "guidance_scale", "The CFG scale.", max=100, step=0.1),
                io.String.Input("negative_prompt", default="", optional=True),
                io.Float.Input("adapter_scale", default=1.0, min=-10, max=10, step=0.05, optional=True, advanced=True),
                _create_setting_input(io.Float, "guide_strength", "The fraction of steps with the guide.", **fraction),
                _create_setting_input(
                    io.Float, "controlnet_end", "The fraction of steps with a ControlNet.", **fraction
                ),
                io.Combo.Input("regions", options=list(REGIONS_OPTIONS), optional=True, advanced=True),
                _create_setting_input(
                    io.Int, "max_sequence_length", "The limit on text tokens.", max=2**15, advanced=True
                ),
            ],
            outputs=[io.Image.Output("image"), io.String.Output("notes", tooltip="The server's warnings.")],
        )

    @classmethod
    def fingerprint_inputs(cls, port: int | None = None, **_: Any) -> str | float:
        """Invalidate ComfyUI's cached image if the server has restarted, possibly with another model."""
        try:
            return Client(port).request_json("/api/model")["instance"] if port else float("nan")
        except ServerError:
            return float("nan")

    @classmethod
    def execute(
        cls,
        layout: LayoutInput,
        port: int,
        guide: torch.Tensor | None = None,
        negative_prompt: str = "",
        adapter_scale: float = 1.0,
        regions: str = "default",
        **numeric_settings: float,
    ) -> io.NodeOutput:
        client = Client(port, throw_exception_if_processing_interrupted)
        body = {name: value for name, value in numeric_settings.items() if value != MODEL_DEFAULT} | {
            "layout": layout.upload_attachments(client),
            "guide": None if guide is None else client.upload_file("guide.png", encode_png(guide, "guide")),
            "negative_prompt": negative_prompt or None,
            "adapter_scale": adapter_scale,
            "regions": REGIONS_OPTIONS[regions],
        }
        notes = _log_notes(client.request_json("/api/check", body)["notes"])
        progress_bar = ProgressBar(PROGRESS_TOTAL)
        png = client.generate_image(body, lambda value: progress_bar.update_absolute(round(value * PROGRESS_TOTAL)))
        return io.NodeOutput(decode_png(png), notes)


class ExportNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="PoseAdapterExport",
            display_name="PoseAdapter Export",
            category=CATEGORY,
            description="Render a layout's control images for other samplers. The server needs no model.",
            inputs=[
                LayoutType.Input("layout"),
                _create_port_input(),
                io.Int.Input(
                    "resolution",
                    default=1024,
                    min=16,
                    max=4096,
                    step=16,
                    tooltip="The side of a square of the same area, unless the layout has a size.",
                ),
            ],
            outputs=[
                io.Image.Output("cnocs", tooltip="The CNOCS map of the objects' cuboids."),
                io.Image.Output("depth", tooltip="The depth map. Near is bright."),
                io.Image.Output("guide", tooltip="The posed proxies and meshes."),
                io.Mask.Output("masks", is_output_list=True, tooltip="One per object. With no box, it is the image."),
                io.String.Output("captions", is_output_list=True, tooltip="One per object, in the order of `masks`."),
                io.Mask.Output("background_mask"),
                io.String.Output("prompt"),
                io.Int.Output("width"),
                io.Int.Output("height"),
                io.String.Output("notes", tooltip="The server's warnings."),
            ],
        )

    @classmethod
    def execute(cls, layout: LayoutInput, port: int, resolution: int) -> io.NodeOutput:
        client = Client(port, throw_exception_if_processing_interrupted)
        body = {"layout": layout.upload_attachments(client), "resolution": resolution}
        exports = [
            client.request_json("/api/export", body | {"format": name}) for name in ("cnocs", "depth", "guide", "masks")
        ]
        *image_exports, mask_export = exports
        masks = {file["object"]: decode_png(base64.b64decode(file["content"]), "L") for file in mask_export["files"]}
        background_mask, captions = masks[None], mask_export["captions"]
        return io.NodeOutput(
            *(decode_png(base64.b64decode(export["files"][0]["content"])) for export in image_exports),
            [masks[index] if index in masks else torch.ones_like(background_mask) for index in range(len(captions))],
            captions,
            background_mask,
            mask_export["prompt"],
            *mask_export["size"],
            _log_notes([note for export in exports for note in export["notes"]]),
        )


class CombineRegionsNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="PoseAdapterCombineRegions",
            display_name="PoseAdapter Combine Regions",
            category=CATEGORY,
            description="Combine a list of masked conditionings, so that a sampler runs once and not once per object.",
            is_input_list=True,
            inputs=[io.Conditioning.Input("regions"), io.Conditioning.Input("scene")],
            outputs=[io.Conditioning.Output("conditioning")],
        )

    @classmethod
    def execute(cls, regions: list[list[Any]], scene: list[list[Any]]) -> io.NodeOutput:
        return io.NodeOutput([entry for conditioning in (*regions, *scene) for entry in conditioning])


NODES: list[type[io.ComfyNode]] = [
    LayoutNode,
    LayoutFromBoxesNode,
    AttachNode,
    GenerateNode,
    ExportNode,
    CombineRegionsNode,
]
