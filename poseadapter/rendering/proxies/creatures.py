"""Proxies of people and animals."""

from poseadapter.rendering.solids import (
    Face,
    X,
    Y,
    Z,
    add_mirror_image,
    assign_material,
    make_bar,
    make_cuboid,
    make_decal,
    make_ellipsoid,
    make_loft,
    make_octagon,
    make_prism,
    make_rectangle,
)


def build_person() -> list[Face]:
    """Build a standing person, with a face in front, hair behind, and the toes forward."""
    hips, chest = make_octagon(0, 0, 0.11, 0.17), make_octagon(0, 0, 0.13, 0.21)
    head = assign_material(make_ellipsoid((0.02, 0, 1.65), (0.12, 0.105, 0.14), "clay"), (-2.4, 0, 2), "hair")
    side = (
        make_loft(Z, {0.08: make_octagon(0, 0.105, 0.06, 0.055), 0.9: make_octagon(0, 0.088, 0.1, 0.085)}, "trim")
        + make_prism(Y, 0.05, 0.16, [(-0.07, 0), (0.2, 0), (0.2, 0.04), (0.05, 0.1), (-0.07, 0.1)], "dark")
        + make_loft(Z, {0.92: make_octagon(0.05, 0.28, 0.045, 0.04), 1.43: make_octagon(0, 0.245, 0.065, 0.05)})
        + make_cuboid((0.01, 0.1), (0.255, 0.305), (0.8, 0.92), "clay")
        + make_decal(X, 0.14, make_rectangle(0.02, 0.055, 1.66, 1.69), "dark")
    )
    return (
        make_loft(Z, {0.9: hips, 1.36: chest, 1.47: make_octagon(0, 0, 0.08, 0.17)})
        + make_cuboid((-0.04, 0.05), (-0.045, 0.045), (1.47, 1.53), "clay")
        + head
        + make_cuboid((0.14, 0.17), (-0.015, 0.015), (1.615, 1.655), "clay")
        + make_decal(X, 0.14, make_rectangle(-0.035, 0.035, 1.588, 1.602), "hair")
        + add_mirror_image(side)
    )


def build_animal() -> list[Face]:
    """Build a heavy four-legged animal, such as a cow, a sheep or a bear, with its head held level."""
    barrel, end = make_octagon(0, 0.95, 0.34, 0.36), make_octagon(0, 0.98, 0.25, 0.27)
    skull, muzzle = make_octagon(0, 1.25, 0.2, 0.22), make_octagon(0, 1.12, 0.13, 0.13)
    side = (
        _build_leg(0.42, 0.2, 0.7, 0.1)
        + _build_leg(-0.62, 0.2, 0.7, 0.1)
        + make_cuboid((0.74, 0.81), (0.17, 0.34), (1.34, 1.48), "trim")
        + make_ellipsoid((1.03, 0.16, 1.31), (0.04, 0.04, 0.04), "dark")
    )
    return (
        make_loft(X, {-0.85: end, -0.65: barrel, 0.45: barrel, 0.7: make_octagon(0, 1.1, 0.2, 0.24)})
        + make_loft(X, {0.68: skull, 0.98: skull, 1.2: muzzle})
        + make_prism(X, 1.2, 1.29, muzzle, "dark")
        + make_bar((-0.85, 1.18), (-0.97, 0.6), 0.035, (-0.035, 0.035), "trim")
        + add_mirror_image(side)
    )


def build_horse() -> list[Face]:
    """Build a long-legged animal with a raised neck, and a dark mane and tail."""
    barrel, end = make_octagon(0, 1.2, 0.27, 0.3), make_octagon(0, 1.24, 0.19, 0.2)
    neck = [(0.3, 1.45), (0.72, 1.2), (1.0, 1.85), (0.8, 2.02)]
    head = [(0.8, 2.02), (0.88, 1.76), (1.26, 1.56), (1.37, 1.7), (1.0, 2.05)]
    side = (
        _build_leg(0.48, 0.16, 1.0, 0.075)
        + _build_leg(-0.62, 0.16, 1.0, 0.085)
        + make_prism(Y, 0.05, 0.11, [(0.83, 2.02), (0.94, 2.03), (0.87, 2.2)], "trim")
        + make_decal(Y, 0.12, make_octagon(1.04, 1.9, 0.035, 0.035), "dark")
    )
    return (
        make_loft(X, {-0.85: end, -0.65: barrel, 0.52: barrel, 0.72: end})
        + make_prism(Y, -0.11, 0.11, neck)
        + make_prism(Y, -0.12, 0.12, head)
        + make_bar((1.06, 2.0), (1.33, 1.74), 0.012, (-0.04, 0.04), "light")
        + make_bar((0.28, 1.5), (0.78, 2.04), 0.05, (-0.04, 0.04), "dark")
        + make_prism(Y, -0.06, 0.06, [(-0.82, 1.42), (-1.02, 1.3), (-1.12, 0.6), (-0.95, 0.68)], "dark")
        + add_mirror_image(side)
    )


def build_real_dog() -> list[Face]:
    """Build a standing dog of a retriever's proportions, with a deep chest, a long muzzle and hanging ears."""
    body = {
        -0.4: make_octagon(0, 0.48, 0.08, 0.08),
        -0.3: make_octagon(0, 0.47, 0.11, 0.11),
        0.2: make_octagon(0, 0.44, 0.13, 0.16),
        0.33: make_octagon(0, 0.46, 0.08, 0.1),
    }
    muzzle = {0.48: make_octagon(0, 0.68, 0.05, 0.05), 0.61: make_octagon(0, 0.675, 0.036, 0.036)}
    side = (
        make_loft(Z, {0.04: make_octagon(0.2, 0.08, 0.028, 0.026), 0.4: make_octagon(0.19, 0.08, 0.055, 0.04)})
        + make_loft(Z, {0.2: make_octagon(-0.37, 0.08, 0.03, 0.028), 0.46: make_octagon(-0.29, 0.08, 0.09, 0.045)})
        + make_prism(Z, 0.04, 0.2, make_octagon(-0.37, 0.08, 0.028, 0.026))
        + make_cuboid((0.17, 0.26), (0.05, 0.11), (0, 0.04), "trim")
        + make_cuboid((-0.4, -0.31), (0.05, 0.11), (0, 0.04), "trim")
        + make_prism(Y, 0.08, 0.105, make_octagon(0.38, 0.69, 0.042, 0.08), "trim")
        + make_ellipsoid((0.495, 0.045, 0.745), (0.014, 0.016, 0.015), "dark")
    )
    return (
        make_loft(X, body)
        + make_bar((0.21, 0.5), (0.38, 0.7), 0.075, (-0.065, 0.065))
        + make_ellipsoid((0.41, 0, 0.715), (0.095, 0.085, 0.085))
        + make_loft(X, muzzle)
        + make_cuboid((0.61, 0.63), (-0.024, 0.024), (0.675, 0.712), "dark")
        + make_bar((-0.38, 0.53), (-0.52, 0.33), 0.028, (-0.025, 0.025), "trim")
        + add_mirror_image(side)
    )


def build_cat() -> list[Face]:
    """Build a slim animal with a round face, pointed ears and its tail up."""
    barrel, end = make_octagon(0, 0.6, 0.2, 0.21), make_octagon(0, 0.62, 0.13, 0.14)
    side = (
        _build_leg(0.34, 0.11, 0.46, 0.065, "light")
        + _build_leg(-0.48, 0.11, 0.46, 0.075, "light")
        + make_prism(X, 0.54, 0.62, [(0.04, 1.06), (0.21, 1.0), (0.18, 1.25)], "trim")
        + make_ellipsoid((0.78, 0.09, 0.94), (0.03, 0.04, 0.04), "dark")
    )
    return (
        assign_material(make_loft(X, {-0.66: end, -0.5: barrel, 0.38: barrel, 0.54: end}), (1.3, 0, 0), "light")
        + make_ellipsoid((0.58, 0, 0.9), (0.21, 0.22, 0.19))
        + make_cuboid((0.76, 0.84), (-0.07, 0.07), (0.78, 0.87), "light")
        + make_bar((-0.6, 0.68), (-0.88, 0.88), 0.045, (-0.045, 0.045), "trim")
        + make_bar((-0.87, 0.85), (-0.9, 1.24), 0.045, (-0.045, 0.045), "trim")
        + add_mirror_image(side)
    )


def build_bird() -> list[Face]:
    """Build a perching bird with a pale breast, a beak and a long tail."""
    body = {
        -0.55: make_octagon(0, 0.5, 0.1, 0.08),
        -0.1: make_octagon(0, 0.58, 0.27, 0.29),
        0.22: make_octagon(0, 0.68, 0.27, 0.31),
        0.44: make_octagon(0, 0.76, 0.15, 0.18),
    }
    side = (
        make_prism(Y, 0.25, 0.31, [(-0.6, 0.48), (0, 0.46), (0.24, 0.66), (0.12, 0.86), (-0.15, 0.78)], "trim")
        + make_cuboid((0.0, 0.04), (0.08, 0.12), (0.03, 0.38), "hair")
        + make_cuboid((-0.06, 0.2), (0.07, 0.13), (0, 0.03), "hair")
        + make_ellipsoid((0.45, 0.16, 1.11), (0.04, 0.035, 0.04), "dark")
    )
    return (
        assign_material(make_loft(X, body), (2, 0, -0.6), "light")
        + make_ellipsoid((0.36, 0, 1.06), (0.21, 0.19, 0.19))
        + make_loft(
            X, {0.56: make_rectangle(-0.06, 0.06, 0.99, 1.11), 0.8: make_rectangle(-0.01, 0.01, 1.03, 1.05)}, "hair"
        )
        + make_bar((-0.5, 0.52), (-1.0, 0.36), 0.025, (-0.12, 0.12), "trim")
        + add_mirror_image(side)
    )


def build_fish() -> list[Face]:
    """Build a fish with eyes and a mouth in front, and an upright tail fin."""
    body = {
        -0.7: make_octagon(0, 0, 0.03, 0.08),
        -0.1: make_octagon(0, 0, 0.17, 0.36),
        0.35: make_octagon(0, 0, 0.19, 0.36),
        0.7: make_octagon(0, 0, 0.13, 0.22),
        0.9: make_octagon(0, -0.02, 0.06, 0.07),
    }
    side = make_ellipsoid((0.64, 0.13, 0.08), (0.06, 0.04, 0.06), "dark")
    side += make_prism(Z, -0.14, -0.11, [(0.36, 0.17), (0.16, 0.17), (0.02, 0.4)], "trim")
    return (
        assign_material(assign_material(make_loft(X, body), (0, 0, -1.7), "light"), (1.02, 0, 0), "dark")
        + make_prism(Y, -0.02, 0.02, [(-0.6, 0), (-1.1, 0.36), (-1.1, -0.36)], "trim")
        + make_prism(Y, -0.02, 0.02, [(0.35, 0.34), (-0.1, 0.56), (-0.35, 0.22)], "trim")
        + add_mirror_image(side)
    )


def _build_leg(x: float, y: float, height: float, radius: float, foot: str = "dark") -> list[Face]:
    ankle = make_octagon(x, y, 0.7 * radius, 0.7 * radius)
    leg = make_loft(Z, {0.1: ankle, height: make_octagon(x, y, 1.5 * radius, radius)})
    return leg + make_cuboid(
        (x - 0.7 * radius, x + 1.2 * radius), (y - 0.75 * radius, y + 0.75 * radius), (0, 0.1), foot
    )


BUILDERS = (build_person, build_animal, build_horse, build_cat, build_bird, build_fish, build_real_dog)
