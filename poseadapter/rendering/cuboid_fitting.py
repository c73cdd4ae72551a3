"""Choose each layout object's proportions and shape, and fit its cuboid."""

from functools import lru_cache
from itertools import product
from random import Random

import numpy as np
from numpy.typing import NDArray

from poseadapter.errors import PoseAdapterError
from poseadapter.layout import CameraSpec, Layout, LayoutObject, MeshFile
from poseadapter.layout.camera import Camera
from poseadapter.layout.cuboids import UNIT_CORNERS, Cuboid, fit_cuboid
from poseadapter.layout.geometry import Angles, Box
from poseadapter.layout.projection import compute_camera_pose
from poseadapter.layout.sizes import DEFAULT_SIZE, Size
from poseadapter.rendering.proxy_selection import get_proxy_vertices, select_proxy
from poseadapter.rendering.shapes import normalize_vertices
from poseadapter.rendering.toys import TOYS
lazy from poseadapter.rendering.mesh_files import hash_mesh, load_mesh

_SUPPORT_DIRECTIONS = np.array(list(product(range(-3, 4), repeat=3)), np.float64)


def fill_missing_azimuths(layout: Layout, seed: int) -> Layout:
    """Give each object that has a box and no azimuth a uniformly random one, determined by `seed` and its index."""
    objects = [
        item.replace(azimuth=Random(f"azimuth/{seed}/{index}").randrange(360))
        if item.box is not None and item.azimuth is None
        else item
        for index, item in enumerate(layout.objects)
    ]
    return layout.replace(objects=objects)


def create_camera(layout: Layout, size: tuple[int, int]) -> Camera:
    """Return the intrinsics for rendering `layout` at `size`.

    A 3D layout keeps the aspect ratio at which its boxes were projected, since `size` may have been rounded.
    """
    camera = layout.camera or CameraSpec.parse({})
    return Camera(layout.image_aspect if layout.is_3d else size[0] / size[1], camera.fov, camera.principal_point)


def compute_object_cuboid(layout: Layout, item: LayoutObject, camera: Camera, toys: bool = False) -> Cuboid | None:
    """Return the camera-frame cuboid of `item`: the given one for a 3D object of `layout`, otherwise a fitted one."""
    if item.position and layout.camera:
        return compute_camera_pose(layout.camera, layout.objects).transform_object(item)
    return fit_object_cuboid(item, camera, toys)


def fit_object_cuboid(
    item: LayoutObject, camera: Camera, toys: bool = False, size: Size | None = None
) -> Cuboid | None:
    """Fit the cuboid of `item`, or return None if it has no box. Results are cached.

    The proportions are the first available of `size`, those of a toy or of the object's `mesh`, its category's, its
    automatic proxy's, and a cube's. With a proxy, the proxy fills the box and the cuboid bounds it. Otherwise the
    cuboid's corners fill the box. The toys' shapes are used only if `toys` is true.
    """
    if item.box is None:
        return None
    if item.angles is None:
        raise PoseAdapterError(f'The cuboid of {item.caption!r} needs an orientation. Add an "azimuth" to the object.')
    proxy = select_proxy(item, toys, aspect=None)
    is_toy = isinstance(proxy, str) and proxy in TOYS
    size = size or item.size
    if size is None and not (proxy and (is_toy or item.mesh)):
        size = item.category_size
    return _fit_proxy_cuboid(item.box, item.angles, size, camera, proxy, _hash_proxy(proxy))


def get_shape_points(item: LayoutObject, toys: bool = False) -> NDArray[np.float64]:
    """Return the points that `fit_object_cuboid` fits to the box of `item`, in the cuboid's normalized coordinates."""
    proxy = select_proxy(item, toys, aspect=None)
    return UNIT_CORNERS if proxy is None else _compute_support_points(proxy, _hash_proxy(proxy))[0]


def _hash_proxy(proxy: str | MeshFile | None) -> str | None:
    return hash_mesh(proxy) if isinstance(proxy, MeshFile) else None


@lru_cache(maxsize=1024)
def _fit_proxy_cuboid(
    box: Box, angles: Angles, size: Size | None, camera: Camera, proxy: str | MeshFile | None, digest: str | None
) -> Cuboid:
    shape_points, proxy_size = (UNIT_CORNERS, DEFAULT_SIZE) if proxy is None else _compute_support_points(proxy, digest)
    return fit_cuboid(box, angles, size or proxy_size, camera, shape_points)


@lru_cache(maxsize=64)
def _compute_support_points(proxy: str | MeshFile, digest: str | None) -> tuple[NDArray[np.float64], Size]:
    """Return the outermost vertices of `proxy` in its bounding cuboid's normalized coordinates, and that cuboid's size.

    `digest` is only a cache key: it changes when a mesh file does.
    """
    vertices = load_mesh(proxy).corners.reshape(-1, 3) if isinstance(proxy, MeshFile) else get_proxy_vertices(proxy)
    vertices, size = normalize_vertices(vertices)
    indices = np.unique([(vertices @ direction).argmax() for direction in _SUPPORT_DIRECTIONS])
    return vertices[indices], size
