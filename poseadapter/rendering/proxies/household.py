"""Proxies of furniture, devices and other household objects."""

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
    make_loft,
    make_octagon,
    make_prism,
    make_rectangle,
)


def build_real_chair() -> list[Face]:
    """Build a dining chair with four thin legs, and a backrest that leans backwards."""
    side = (
        make_cuboid((0.18, 0.22), (0.18, 0.22), (0, 0.43), "trim")
        + make_cuboid((-0.22, -0.18), (0.18, 0.22), (0, 0.43), "trim")
        + make_bar((-0.2, 0.47), (-0.26, 0.9), 0.02, (0.18, 0.22), "trim")
    )
    return (
        make_cuboid((-0.22, 0.24), (-0.225, 0.225), (0.43, 0.47))
        + make_bar((-0.2, 0.64), (-0.235, 0.89), 0.012, (-0.22, 0.22))
        + make_bar((-0.188, 0.67), (-0.215, 0.86), 0.008, (-0.17, 0.17), "light")
        + add_mirror_image(side)
    )


def build_sofa() -> list[Face]:
    """Build a sofa with two seats, two arms and a plain back."""
    side = (
        make_prism(X, -0.45, 0.45, make_octagon(0.92, 0.37, 0.12, 0.27, 0.4))
        + make_prism(X, -0.2, 0.48, make_octagon(0.4, 0.41, 0.39, 0.09, 0.4))
        + make_bar((-0.13, 0.5), (-0.23, 0.92), 0.08, (0.02, 0.78))
        + make_cuboid((0.32, 0.4), (0.86, 0.96), (0, 0.1), "dark")
        + make_cuboid((-0.4, -0.32), (0.86, 0.96), (0, 0.1), "dark")
    )
    frame = make_cuboid((-0.3, 0.43), (-0.8, 0.8), (0.1, 0.32), "trim") + make_cuboid(
        (-0.45, -0.3), (-0.8, 0.8), (0.1, 0.86), "trim"
    )
    return frame + add_mirror_image(side)


def build_bench() -> list[Face]:
    """Build a slatted seat and backrest on a dark frame."""
    faces = []
    for x in (-0.18, -0.02, 0.14):
        faces += make_cuboid((x, x + 0.14), (-0.85, 0.85), (0.42, 0.46))
    for z in (0.56, 0.73):
        faces += make_cuboid((-0.22, -0.18), (-0.85, 0.85), (z, z + 0.13))
    frame = (
        make_cuboid((-0.28, -0.22), (0.68, 0.75), (0, 0.84), "dark")
        + make_cuboid((0.2, 0.26), (0.68, 0.75), (0, 0.6), "dark")
        + make_cuboid((-0.22, 0.28), (0.68, 0.75), (0.6, 0.64), "dark")
    )
    return faces + add_mirror_image(frame)


def build_bed() -> list[Face]:
    """Build a bed whose front is its foot, with pillows and a headboard at the back."""
    side = make_prism(Y, 0.08, 0.7, make_octagon(-0.74, 0.58, 0.2, 0.08), "light")
    side += make_cuboid((0.86, 0.96), (0.66, 0.76), (0, 0.14), "dark")
    return (
        make_cuboid((-1.0, 1.0), (-0.78, 0.78), (0.14, 0.3), "trim")
        + make_cuboid((-1.0, -0.4), (-0.76, 0.76), (0.3, 0.5), "light")
        + make_prism(X, -0.4, 1.02, make_octagon(0, 0.41, 0.81, 0.14, 0.4))
        + make_cuboid((-1.08, -1.0), (-0.8, 0.8), (0, 1.0), "trim")
        + add_mirror_image(side)
    )


def build_laptop() -> list[Face]:
    """Build an open laptop, whose front is where its user sits."""
    return (
        make_cuboid((-0.5, 0.55), (-0.78, 0.78), (0, 0.05))
        + make_decal(Z, 0.05, make_rectangle(-0.4, 0.14, -0.68, 0.68), "dark")
        + make_decal(Z, 0.05, make_rectangle(0.22, 0.48, -0.22, 0.22), "trim")
        + make_bar((-0.5, 0.03), (-0.76, 1.03), 0.02, (-0.78, 0.78))
        + make_bar((-0.505, 0.11), (-0.73, 0.975), 0.012, (-0.72, 0.72), "glass")
    )


def build_screen() -> list[Face]:
    """Build a television or a monitor, with its stand behind it."""
    return (
        make_cuboid((-0.03, 0.03), (-0.85, 0.85), (0.25, 1.25))
        + make_decal(X, 0.03, make_rectangle(-0.8, 0.8, 0.31, 1.2), "glass")
        + make_loft(
            X, {-0.12: make_rectangle(-0.35, 0.35, 0.5, 0.95), -0.03: make_rectangle(-0.6, 0.6, 0.38, 1.1)}, "trim"
        )
        + make_cuboid((-0.18, -0.12), (-0.08, 0.08), (0.04, 0.7), "metal")
        + make_prism(Z, 0, 0.04, make_octagon(-0.04, 0, 0.22, 0.34), "metal")
    )


def build_camera() -> list[Face]:
    """Build a camera with a lens in front and a display behind."""
    return (
        make_prism(Z, 0, 0.8, make_octagon(0, 0, 0.22, 0.65, 0.4))
        + make_loft(Z, {0.8: make_rectangle(-0.2, 0.22, -0.25, 0.25), 1.0: make_rectangle(-0.16, 0.1, -0.14, 0.14)})
        + make_prism(X, 0.22, 0.64, make_circle(0, 0.4, 0.32), "trim")
        + make_prism(X, 0.64, 0.74, make_circle(0, 0.4, 0.35), "metal")
        + make_decal(X, 0.74, make_circle(0, 0.4, 0.27), "dark")
        + make_decal(X, 0.74, make_circle(0, 0.4, 0.14), "glass")
        + make_decal(X, -0.22, make_rectangle(-0.42, 0.42, 0.12, 0.64), "glass")
        + add_mirror_image(make_prism(Z, 0.8, 0.87, make_octagon(0, 0.45, 0.1, 0.1), "metal"))
    )


def build_shoe() -> list[Face]:
    """Build a trainer with a low toe, laces and a high heel cup."""
    sole = [(-1, -0.18), (-0.85, -0.3), (0.55, -0.37), (0.9, -0.26), (1.04, -0.08)]
    sole += [(x, -y) for x, y in reversed(sole)]
    vamp = {
        -0.2: make_octagon(0, 0.42, 0.3, 0.32),
        0.55: make_octagon(0, 0.27, 0.33, 0.17),
        0.98: make_octagon(0, 0.19, 0.14, 0.09),
    }
    faces = make_prism(Z, 0, 0.14, sole, "light") + make_loft(X, vamp)
    faces += make_loft(Z, {0.14: make_octagon(-0.5, 0, 0.47, 0.29), 0.76: make_octagon(-0.52, 0, 0.38, 0.24)})
    for x in (-0.05, 0.13, 0.31):
        faces += make_cuboid((x, x + 0.07), (-0.16, 0.16), (0.62 - 0.4 * x, 0.68 - 0.4 * x), "light")
    return faces + make_decal(Z, 0.76, make_octagon(-0.52, 0, 0.31, 0.18), "dark")


def build_house() -> list[Face]:
    """Build a house with a door and windows in its front, and a bare back wall."""
    roof = make_prism(Y, -1.1, 1.1, [(-0.85, 1.1), (0.85, 1.1), (0, 1.75)])
    side = make_decal(X, 0.72, make_rectangle(0.4, 0.82, 0.42, 0.86), "glass")
    side += make_decal(Y, 1.0, make_rectangle(-0.22, 0.22, 0.42, 0.86), "glass")
    return (
        make_cuboid((-0.72, 0.72), (-1.0, 1.0), (0, 1.1))
        + assign_material(roof, (0, 0, 2), "hair")
        + make_decal(X, 0.72, make_rectangle(-0.17, 0.17, 0.06, 0.8), "dark")
        + make_cuboid((0.72, 0.95), (-0.3, 0.3), (0, 0.06), "light")
        + make_cuboid((-0.5, -0.28), (-0.12, 0.12), (1.3, 1.9), "trim")
        + add_mirror_image(side)
    )


BUILDERS = (
    build_sofa,
    build_bench,
    build_bed,
    build_laptop,
    build_screen,
    build_camera,
    build_shoe,
    build_house,
    build_real_chair,
)
