"""Shade a rasterized scene: in the proxies' colours for a guide, or as grey clay on a ground."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageDraw, ImageFilter

from poseadapter.layout.camera import compute_view_matrix
from poseadapter.layout.cuboids import FACE_INDICES, UNIT_CORNERS, clip_polygon
from poseadapter.rendering.perspective import Raster, Surface
from poseadapter.rendering.proxy_selection import select_proxy_colour
from poseadapter.rendering.renderer import compute_face_albedo, compute_shading
from poseadapter.rendering.scene import Scene
from poseadapter.rendering.solids import Array
from poseadapter.rendering.triangles import CHUNK_SIZE

# Grey levels of the clay render.
_SKY_LEVEL, _HORIZON_LEVEL, _GROUND_LEVEL, _SHADOW_CONTRAST = 232, 212, 190, 50
_CLAY_AMBIENT, _CLAY_DIFFUSE = 118, 62
_CLAY_LIGHT = np.array([-0.45, -0.75, -0.48])  # camera frame: from the upper left, so that adjacent faces differ
_DECAL_CONTRAST = 0.85  # keeps windows and eyes visible, since they distinguish the front from the back
_SHADOW_MASK_SIDE = 256


def shade_proxies(raster: Raster, background: tuple[int, int, int], toys: bool, cuboids: bool) -> Image.Image:
    """Return an RGBA image of the proxies on a transparent `background`. `cuboids` includes objects without one."""
    palette = np.full((sum(len(surface.corners) for surface in raster.surfaces) + 1, 4), (*background, 0), np.uint8)
    mesh_colours = {}
    for surface in raster.surfaces:
        if (proxy := surface.source.proxy) is None and not cuboids:
            continue
        cuboid = surface.source.cuboid
        colour = select_proxy_colour(surface.source.item.caption, proxy if isinstance(proxy, str) else None, toys)
        shading = compute_shading(
            surface.normals @ cuboid.rotation, compute_view_matrix(cuboid.centre) @ cuboid.rotation
        )[:, None]
        if surface.shape.materials is None:
            mesh_colours[surface] = (surface.shape.mesh.fill_colours(colour) * shading[..., None]).astype(np.float32)
        else:
            lit, unlit = compute_face_albedo(surface.shape.materials, colour)
            entries = palette[surface.first_face : surface.first_face + len(surface.corners)]
            entries[:, :3], entries[:, 3] = unlit + lit * shading, 255
    pixels = palette.view(np.uint32)[raster.faces, 0].view(np.uint8).reshape(*raster.faces.shape, 4)
    for surface, corner_colours in mesh_colours.items():
        _draw_mesh(pixels, raster, surface, corner_colours)
    return Image.fromarray(pixels)


def _draw_mesh(pixels: NDArray[np.uint8], raster: Raster, surface: Surface, colours: NDArray[np.float32]) -> None:
    """Write the visible pixels of a mesh file, interpolating its corners' `colours` and its textures in perspective."""
    window, corners = surface.window, surface.corners
    faces = raster.faces[window] - surface.first_face
    visible_rows, visible_columns = np.nonzero((faces >= 0) & (faces < len(corners)))
    # A corner's barycentric weight is proportional to the triple product of the ray and the other two corners.
    edge_normals = np.cross(np.roll(corners, -1, axis=1), np.roll(corners, -2, axis=1))
    for start in range(0, len(visible_rows), CHUNK_SIZE):
        rows, columns = visible_rows[start : start + CHUNK_SIZE], visible_columns[start : start + CHUNK_SIZE]
        rays = np.column_stack([raster.ray_x[window[1]][columns], raster.ray_y[window[0]][rows], np.ones(len(rows))])
        pixel_faces = faces[rows, columns].astype(np.int64)
        weights = np.einsum("nck,nk->nc", edge_normals[pixel_faces], rays)
        weights = (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
        rgb = surface.shape.mesh.interpolate_colours(colours, pixel_faces, weights)
        pixels[window][rows, columns, :3], pixels[window][rows, columns, 3] = np.clip(rgb + 0.5, 0, 255), 255


def shade_clay(raster: Raster) -> Image.Image:
    """Return an RGB image in which every object is grey, with its shadow on a lighter ground."""
    levels = np.concatenate([*map(_compute_clay_levels, raster.surfaces), [0]]).astype(np.uint8)
    x, y, z = (raster.scene.ground / (np.linalg.norm(raster.scene.ground) or 1)).astype(np.float32)
    declination = x * raster.ray_x + y * raster.ray_y + z  # positive below the horizon
    ground = _HORIZON_LEVEL + (_GROUND_LEVEL - _HORIZON_LEVEL) * (5 * declination).clip(0, 1)
    backdrop = Image.fromarray(np.where(declination > 0, ground, _SKY_LEVEL).astype(np.uint8))
    image = ImageChops.subtract(backdrop, _draw_shadows(raster.scene, backdrop.size))
    image.paste(Image.fromarray(levels[raster.faces]), mask=Image.fromarray(raster.faces >= 0))
    return image.convert("RGB")


def _compute_clay_levels(surface: Surface) -> Array:
    levels = _CLAY_AMBIENT + _CLAY_DIFFUSE * surface.normals @ _CLAY_LIGHT
    if surface.shape.materials:
        levels *= np.where(np.isin(surface.shape.materials, ("body", "trim")), 1, _DECAL_CONTRAST)
    return levels


def _draw_shadows(scene: Scene, size: tuple[int, int]) -> Image.Image:
    """Return the blurred footprints of the cuboids on the ground, as grey levels to subtract."""
    mask = Image.new("L", [max(1, side * _SHADOW_MASK_SIDE // max(size)) for side in size])
    for entry in scene.objects if scene.ground.any() else []:
        corners = entry.cuboid.transform_points(UNIT_CORNERS)
        if entry.item.position is None and (corners @ scene.ground).max() < 1 - 1e-6:
            continue  # the distance of a 2.5D object above the ground is unknown
        corners += np.outer(1 - corners @ scene.ground, scene.ground) / (scene.ground @ scene.ground)
        for face in corners[FACE_INDICES]:
            if len(polygon := clip_polygon(face, scene.camera.frustum_planes)) > 2:
                points = scene.camera.project_points(polygon) * mask.size - 0.5
                ImageDraw.Draw(mask).polygon(points.ravel().tolist(), _SHADOW_CONTRAST)
    return mask.filter(ImageFilter.GaussianBlur(2)).resize(size, Image.Resampling.BILINEAR)
