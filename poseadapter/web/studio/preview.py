"""The preview of the image that controls generation."""

from PIL import Image

from poseadapter.io.images import encode_png, open_image
from poseadapter.rendering.exports import export_layout
from poseadapter.rendering.guide import render_clay
from poseadapter.web.api.schemas import SceneRequest
from poseadapter.web.api.service import GUIDE_SIDE, ModelService


def render_control_preview(service: ModelService, request: SceneRequest) -> bytes | None:
    """Return the guide, CNOCS map, clay render or proxies that condition `request` as a PNG, or None if none does."""
    settings = request.to_settings()
    control = settings.resolve_control(service.pipe, request.layout)
    layout = control.complete_layout(request.layout, settings.seed or 0)
    width, height = service.pipe.get_output_size(layout)
    scale = GUIDE_SIDE / max(width, height)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    if control.has_guide_image and settings.guide:
        return encode_png(open_image(settings.guide).resize(size, Image.Resampling.LANCZOS))
    if control.uses_controlnet(layout):
        return export_layout(layout, "cnocs", GUIDE_SIDE, toys=control.is_toy_model).files["cnocs.png"]
    if control.uses_clay_render(layout):
        return encode_png(render_clay(layout, size, control.is_toy_model))
    guide_layout = control.get_guide_layout(layout)
    return service.render_guide_preview(guide_layout) if guide_layout else None
