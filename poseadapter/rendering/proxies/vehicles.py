"""Proxies of vehicles. Each has pale headlights in front and dark lights behind."""

from poseadapter.rendering.solids import (
    Face,
    X,
    Y,
    Z,
    add_mirror_image,
    assign_material,
    make_bar,
    make_circle,
    make_cuboid,
    make_decal,
    make_ellipsoid,
    make_loft,
    make_octagon,
    make_prism,
    make_rectangle,
    make_ring,
)


def build_car() -> list[Face]:
    """Build a saloon with a long bonnet and a short boot."""
    body = [(-2.1, 0.25), (2.1, 0.25), (2.1, 0.72), (1.0, 0.92), (-1.95, 0.95), (-2.1, 0.85)]
    roof = make_rectangle(-1.05, 0.25, -0.64, 0.64)
    side = (
        _build_wheel(1.32, 0.34, 0.9)
        + _build_wheel(-1.28, 0.34, 0.9)
        + _build_lights(2.1, -2.1, (0.45, 0.8), (0.53, 0.7))
    )
    side += make_bar((-0.38, 0.92), (-0.38, 1.4), 0.05, (0.6, 0.76))
    return (
        make_prism(Y, -0.86, 0.86, body)
        + make_loft(Z, {0.92: make_rectangle(-1.6, 1.0, -0.8, 0.8), 1.38: roof}, "glass")
        + make_prism(Z, 1.38, 1.44, roof)
        + make_decal(X, 2.1, make_rectangle(-0.36, 0.36, 0.42, 0.66), "dark")
        + add_mirror_image(side)
    )


def build_van() -> list[Face]:
    """Build a van: a tall body behind a short bonnet, with two doors at the back."""
    lower = [(-2.3, 0.3), (2.3, 0.3), (2.3, 0.95), (1.65, 1.2), (-2.3, 1.2)]
    upper = [(-2.3, 1.2), (1.65, 1.2), (1.05, 2.0), (-2.3, 2.0)]
    side = (
        _build_wheel(1.45, 0.38, 0.98)
        + _build_wheel(-1.35, 0.38, 0.98)
        + _build_lights(2.3, -2.3, (0.58, 0.9), (0.68, 0.92))
    )
    side += make_decal(Y, 0.94, [(0.3, 1.26), (1.45, 1.26), (1.0, 1.86), (0.3, 1.86)], "glass")
    return (
        make_prism(Y, -0.94, 0.94, lower)
        + assign_material(make_prism(Y, -0.94, 0.94, upper), (1.5, 0, 0), "glass")
        + make_decal(X, 2.3, make_rectangle(-0.45, 0.45, 0.5, 0.88), "dark")
        + make_decal(X, -2.3, make_rectangle(-0.025, 0.025, 0.4, 1.9), "dark")
        + add_mirror_image(side)
    )


def build_real_truck() -> list[Face]:
    """Build a box truck, 7.5 m long: a cab over the front axle, and a taller cargo body with two doors at the back."""
    cab = [(1.95, 1.6), (3.75, 1.6), (3.5, 2.6), (1.95, 2.6)]
    side = (
        _build_wheel(2.7, 0.48, 1.14)
        + _build_wheel(-1.9, 0.48, 1.14)
        + _build_lights(3.75, -3.75, (0.65, 1.0), (0.7, 0.98))
        + make_decal(Y, 1.08, [(2.5, 1.68), (3.55, 1.68), (3.36, 2.42), (2.5, 2.42)], "glass")
    )
    return (
        make_cuboid((1.95, 3.75), (-1.08, 1.08), (0.5, 1.6))
        + assign_material(make_prism(Y, -1.08, 1.08, cab), (1.2, 0, 0), "glass")
        + make_cuboid((-3.75, 1.8), (-1.22, 1.22), (1.05, 3.3))
        + make_cuboid((-3.75, 1.95), (-1.0, 1.0), (0.65, 1.05), "trim")
        + make_decal(X, 3.75, make_rectangle(-0.55, 0.55, 0.75, 1.35), "dark")
        + make_decal(X, -3.75, make_rectangle(-0.03, 0.03, 1.15, 3.2), "dark")
        + add_mirror_image(side)
    )


def build_real_plane() -> list[Face]:
    """Build a twin-engined airliner, 38 m long, with swept wings and its landing gear retracted."""
    cabin = make_octagon(0, 0, 2.0, 2.0)
    fuselage = {
        -19.0: make_octagon(0, 1.2, 0.4, 0.4),
        -9.0: cabin,
        14.0: cabin,
        17.0: make_octagon(0, -0.4, 1.35, 1.35),
        19.0: make_octagon(0, -0.8, 0.4, 0.4),
    }
    side = (
        make_prism(Z, -1.2, -0.6, [(5.5, 1.5), (-1.5, 1.5), (-4.6, 17.0), (-3.0, 17.0)])
        + make_prism(Z, 0.9, 1.3, [(-14.0, 0.3), (-18.0, 0.3), (-19.0, 6.2), (-17.6, 6.2)], "trim")
        + make_prism(X, 2.5, 7.0, make_octagon(5.8, -2.2, 1.1, 1.1), "trim")
        + make_decal(X, 7.0, make_octagon(5.8, -2.2, 0.9, 0.9), "dark")
        + make_decal(Y, 2.0, make_rectangle(-8.5, 13.0, 0.2, 0.6), "glass")
    )
    return (
        make_loft(X, fuselage)
        + make_bar((15.2, 1.55), (16.6, 1.08), 0.1, (-0.9, 0.9), "glass")
        + make_prism(Y, -0.25, 0.25, [(-11.0, 1.6), (-17.2, 1.4), (-18.6, 8.0), (-16.6, 8.0)], "trim")
        + add_mirror_image(side)
    )


def build_bus() -> list[Face]:
    """Build a bus with a row of windows, a tall windscreen and a blank back."""
    side = (
        _build_wheel(3.0, 0.52, 1.3)
        + _build_wheel(-2.6, 0.52, 1.3)
        + _build_lights(5.0, -5.0, (0.7, 1.12), (0.7, 1.02))
    )
    side += _build_windows(1.25, -4.5, 6, 1.35, (1.6, 2.55)) + make_decal(
        Y, 1.25, make_rectangle(3.8, 4.8, 0.55, 2.55), "glass"
    )
    return (
        make_prism(X, -5.0, 5.0, make_octagon(0, 1.7, 1.25, 1.35, 0.14))
        + make_decal(X, 5.0, make_rectangle(-1.12, 1.12, 1.25, 2.55), "glass")
        + make_decal(X, 5.0, make_rectangle(-0.75, 0.75, 2.65, 2.9), "light")
        + make_decal(X, -5.0, make_rectangle(-0.55, 0.55, 0.7, 1.3), "trim")
        + add_mirror_image(side)
    )


def build_train() -> list[Face]:
    """Build a railcar with a sloping nose and a flat back."""
    lower = [(-6.0, 0.6), (6.0, 0.6), (6.0, 1.5), (5.6, 2.0), (-6.0, 2.0)]
    upper = [(-6.0, 2.0), (5.6, 2.0), (4.4, 3.2), (-6.0, 3.2)]
    side = _build_windows(1.35, -5.5, 6, 1.6, (2.1, 2.85)) + _build_lights(6.0, -6.0, (0.6, 1.15), (1.0, 1.4))
    for x in (-4.6, -3.4, 3.0, 4.2):
        side += make_prism(Y, 1.0, 1.25, make_octagon(x, 0.42, 0.42, 0.42), "dark")
    return (
        make_prism(Y, -1.35, 1.35, lower)
        + assign_material(make_prism(Y, -1.35, 1.35, upper), (1.6, 0, 0), "glass")
        + make_cuboid((-5.6, 3.8), (-0.9, 0.9), (3.2, 3.45), "trim")
        + make_decal(X, -6.0, make_rectangle(-0.4, 0.4, 0.8, 1.95), "trim")
        + add_mirror_image(side)
    )


def build_bicycle() -> list[Face]:
    """Build a bicycle with open wheels, handlebars in front and a saddle behind."""
    rear, front, crank, seat, stem = (-0.54, 0.34), (0.56, 0.34), (-0.1, 0.3), (-0.26, 0.84), (0.38, 0.86)
    tubes = [(rear, crank), (rear, seat), (crank, seat), (seat, stem), (crank, stem), (front, (0.33, 1.02))]
    faces = [face for start, end in tubes for face in make_bar(start, end, 0.024, (-0.03, 0.03))]
    return (
        faces
        + make_ring(*rear, 0.34, 0.29, 0.025, "dark")
        + make_ring(*front, 0.34, 0.29, 0.025, "dark")
        + make_prism(Z, 0.88, 0.94, [(-0.42, -0.09), (-0.13, -0.025), (-0.13, 0.025), (-0.42, 0.09)], "dark")
        + make_cuboid((0.3, 0.35), (-0.3, 0.3), (1.0, 1.04), "dark")
        + make_cuboid((0.38, 0.46), (-0.045, 0.045), (0.87, 0.96), "light")
        + make_cuboid((-0.44, -0.4), (-0.04, 0.04), (0.79, 0.87), "tail light")
        + make_cuboid((-0.14, -0.06), (-0.17, 0.17), (0.28, 0.32), "dark")
    )


def build_motorcycle() -> list[Face]:
    """Build a motorcycle with a tank, a seat and a headlight under the handlebars."""
    side = make_bar((0.74, 0.32), (0.44, 1.02), 0.03, (0.08, 0.13), "metal")
    side += make_bar((-0.1, 0.28), (-0.92, 0.42), 0.045, (0.13, 0.22), "metal")
    for x in (-0.7, 0.74):
        side += make_prism(Y, 0, 0.08, make_circle(x, 0.32, 0.32), "dark") + make_decal(
            Y, 0.08, make_circle(x, 0.32, 0.18), "metal"
        )
    return (
        make_cuboid((-0.3, 0.3), (-0.16, 0.16), (0.24, 0.62), "trim")
        + make_ellipsoid((0.15, 0, 0.78), (0.33, 0.2, 0.18))
        + make_prism(Y, -0.15, 0.15, [(-0.98, 0.72), (-0.1, 0.56), (-0.1, 0.76), (-0.98, 0.84)])
        + make_cuboid((-0.76, -0.14), (-0.14, 0.14), (0.78, 0.87), "dark")
        + make_cuboid((0.4, 0.46), (-0.38, 0.38), (1.02, 1.07), "dark")
        + assign_material(make_prism(X, 0.5, 0.68, make_octagon(0, 0.88, 0.12, 0.12)), (1.1, 0, 0), "light")
        + make_decal(X, -0.98, make_rectangle(-0.12, 0.12, 0.73, 0.83), "tail light")
        + add_mirror_image(side)
    )


def _build_wheel(x: float, radius: float, y: float) -> list[Face]:
    tyre = make_prism(Y, y - 0.7 * radius, y, make_circle(x, radius, radius), "dark")
    return tyre + make_decal(Y, y, make_circle(x, radius, 0.55 * radius), "metal")


def _build_lights(front: float, back: float, y: tuple[float, float], z: tuple[float, float]) -> list[Face]:
    return make_decal(X, front, make_rectangle(*y, *z), "light") + make_decal(
        X, back, make_rectangle(*y, *z), "tail light"
    )


def _build_windows(y: float, start: float, count: int, pitch: float, z: tuple[float, float]) -> list[Face]:
    lefts = [start + pitch * index for index in range(count)]
    return [face for x in lefts for face in make_decal(Y, y, make_rectangle(x, x + 0.86 * pitch, *z), "glass")]


BUILDERS = (
    build_car,
    build_van,
    build_bus,
    build_train,
    build_bicycle,
    build_motorcycle,
    build_real_truck,
    build_real_plane,
)
