"""The layout schema (caption, box and angles per object, or a 3D scene), shared by every other package."""

from poseadapter.layout.camera_spec import CameraSpec
from poseadapter.layout.files import ImageFile
from poseadapter.layout.meshes import MeshFile
from poseadapter.layout.objects import LayoutObject
from poseadapter.layout.problems import LayoutError, Problem
from poseadapter.layout.schema import MAX_OBJECTS, Layout, LayoutLike

__all__ = [
    "MAX_OBJECTS",
    "CameraSpec",
    "ImageFile",
    "Layout",
    "LayoutError",
    "LayoutLike",
    "LayoutObject",
    "MeshFile",
    "Problem",
]
