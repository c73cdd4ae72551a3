"""The six toy meshes. Each is left-right symmetric and recognizable at 20 pixels."""

from collections.abc import Callable

from poseadapter.rendering.solids import (
    Face,
    X,
    Y,
    Z,
    add_mirror_image,
    assign_material,
    make_cuboid,
    make_decal,
    make_loft,
    make_octagon,
    make_prism,
    make_rectangle,
)


def build_truck() -> list[Face]:
    """Build a tall cargo box with dark doors, behind a cab with a big windscreen."""
    cab = make_prism(Y, -0.5, 0.5, [(0.2, 0.62), (0.88, 0.62), (0.66, 1.12), (0.2, 1.12)])
    side = make_decal(Y, 0.5, [(0.32, 0.68), (0.76, 0.68), (0.6, 1.03), (0.32, 1.03)], "light")
    side += make_decal(X, 1.0, make_octagon(0.33, 0.44, 0.12, 0.12), "light")
    for x in (-0.52, 0.52):
        side += make_prism(Y, 0.5, 0.62, make_octagon(x, 0.24, 0.28, 0.28), "dark")
        side += make_decal(Y, 0.62, make_octagon(x, 0.24, 0.1, 0.1), "light")
    return (
        make_cuboid((-0.95, 1.0), (-0.5, 0.5), (0.2, 0.62))
        + make_cuboid((-0.95, 0.2), (-0.56, 0.56), (0.62, 1.38))
        + assign_material(cab, (1.2, 0, 0), "light")
        + make_decal(X, 1.0, make_rectangle(-0.16, 0.16, 0.3, 0.54), "dark")
        + add_mirror_image(side + make_decal(X, -0.95, make_rectangle(0.04, 0.44, 0.7, 1.26), "dark"))
    )


def build_chair() -> list[Face]:
    """Build a chair with two pale cushions in front and a dark plate behind."""
    back = [(-0.5, 0.72), (0.5, 0.72), (0.5, 1.42), (0.32, 1.6), (-0.32, 1.6), (-0.5, 1.42)]
    legs = make_cuboid((0.22, 0.5), (0.22, 0.5), (0, 0.48)) + make_cuboid((-0.5, -0.22), (0.22, 0.5), (0, 0.48))
    return (
        make_cuboid((-0.5, 0.5), (-0.5, 0.5), (0.48, 0.72))
        + make_prism(X, -0.5, -0.22, back)
        + make_cuboid((-0.22, 0.46), (-0.4, 0.4), (0.72, 0.86), "light")
        + make_prism(X, -0.22, -0.14, make_octagon(0, 1.22, 0.31, 0.23, 0.4), "light")
        + make_decal(X, -0.5, make_octagon(0, 1.2, 0.28, 0.16), "dark")
        + add_mirror_image(legs)
    )


def build_duck() -> list[Face]:
    """Build a bath duck with an orange beak, a pale breast and a raised tail."""
    waist = make_octagon(0, 0.42, 0.56, 0.42)
    body = make_loft(
        X,
        {
            -0.68: make_octagon(0, 0.52, 0.36, 0.3),
            -0.35: waist,
            0.45: waist,
            0.74: make_octagon(0, 0.44, 0.32, 0.24),
        },
    )
    cheeks = make_octagon(0.32, 0, 0.4, 0.38)
    crown = make_octagon(0.32, 0, 0.25, 0.23)
    head = make_loft(Z, {0.84: crown, 1.0: cheeks, 1.4: cheeks, 1.56: crown})
    beak = {0.72: make_rectangle(-0.25, 0.25, 0.97, 1.24), 1.08: make_rectangle(-0.2, 0.2, 0.99, 1.14)}
    tail = {-0.68: make_rectangle(-0.26, 0.26, 0.34, 0.82), -1.0: make_rectangle(-0.13, 0.13, 0.8, 1.06)}
    wing = [(-0.5, 0.7), (-0.25, 0.28), (0.2, 0.26), (0.36, 0.46), (0.2, 0.66)]
    side = make_prism(Y, 0.56, 0.65, wing, "trim") + make_decal(Y, 0.38, make_octagon(0.4, 1.27, 0.1, 0.1), "dark")
    return (
        assign_material(body, (1.3, 0, 0), "light")
        + head
        + make_loft(X, beak, "orange")
        + make_loft(X, tail, "trim")
        + add_mirror_image(side)
    )


def build_plane() -> list[Face]:
    """Build an aeroplane with a pale nose, swept wings and a dark fin."""
    cabin = make_octagon(0, 0.3, 0.4, 0.42)
    body = make_loft(X, {-1.0: make_octagon(0, 0.5, 0.2, 0.22), -0.25: cabin, 0.6: cabin})
    nose = make_loft(
        X, {0.6: cabin, 0.86: make_octagon(0, 0.27, 0.31, 0.32), 1.04: make_octagon(0, 0.24, 0.16, 0.16)}, "light"
    )
    canopy = {0.72: make_rectangle(-0.02, 0.58, -0.16, 0.16), 0.92: make_rectangle(0.08, 0.36, -0.12, 0.12)}
    fin = make_prism(Y, -0.14, 0.14, [(-1.0, 0.72), (-0.36, 0.72), (-0.66, 1.24), (-1.0, 1.24)], "dark")
    wing = make_prism(Z, 0.12, 0.44, [(0.48, 0.4), (-0.25, 0.4), (-0.36, 1.04), (0.12, 1.04)])
    tail = make_prism(Z, 0.52, 0.72, [(-0.6, 0.2), (-1.0, 0.2), (-1.0, 0.56), (-0.76, 0.56)], "trim")
    return body + nose + make_loft(Z, canopy, "light") + fin + add_mirror_image(wing + tail)


def build_boat() -> list[Face]:
    """Build a tug with a pointed bow, a pale wheelhouse and a dark funnel behind it."""
    deck = [(1.1, 0), (0.45, 0.56), (-0.95, 0.56), (-0.95, -0.56), (0.45, -0.56)]
    keel = [(0.74 * x - 0.1, 0.74 * y) for x, y in deck]
    funnel = make_octagon(-0.56, 0, 0.22, 0.22)
    return (
        make_loft(Z, {0.0: keel, 0.42: deck, 0.62: deck})
        + make_cuboid((-0.22, 0.45), (-0.36, 0.36), (0.62, 1.1), "light")
        + make_cuboid((-0.26, 0.52), (-0.42, 0.42), (1.1, 1.24))
        + make_prism(Z, 0.62, 1.42, funnel, "dark")
        + make_decal(X, 0.45, make_rectangle(-0.24, 0.24, 0.82, 1.02), "dark")
        + add_mirror_image(make_decal(Y, 0.36, make_octagon(0.12, 0.88, 0.11, 0.11), "dark"))
    )


def build_dog() -> list[Face]:
    """Build a puppy with a pale muzzle, dark ears and its tail up."""
    muzzle = make_prism(X, 0.8, 1.1, make_octagon(0, 1.1, 0.28, 0.19, 0.4), "light")
    tail = make_prism(Y, -0.12, 0.12, [(-0.8, 0.95), (-0.52, 0.95), (-0.72, 1.4), (-0.96, 1.34)], "trim")
    side = (
        make_cuboid((0.12, 0.45), (0.1, 0.4), (0, 0.42))
        + make_cuboid((-0.8, -0.47), (0.1, 0.4), (0, 0.42))
        + make_prism(Y, 0.42, 0.56, make_octagon(0.34, 1.26, 0.19, 0.33), "dark")
        + make_decal(X, 0.8, make_octagon(0.2, 1.42, 0.08, 0.08), "dark")
    )
    return (
        make_cuboid((-0.8, 0.45), (-0.4, 0.4), (0.42, 0.95))
        + make_prism(X, 0.08, 0.8, make_octagon(0, 1.29, 0.42, 0.34, 0.35))
        + muzzle
        + make_cuboid((1.1, 1.16), (-0.11, 0.11), (1.14, 1.29), "dark")
        + tail
        + add_mirror_image(side)
    )


TOYS: dict[str, Callable[[], list[Face]]] = {
    builder.__name__.removeprefix("build_"): builder
    for builder in (build_truck, build_chair, build_duck, build_plane, build_boat, build_dog)
}
