"""The built-in proxies: plain, left-right symmetric shapes whose fronts differ from their backs."""

from collections.abc import Callable

from poseadapter.rendering.proxies import creatures, household, vehicles
from poseadapter.rendering.solids import Face
from poseadapter.rendering.toys import TOYS

PROXIES: dict[str, Callable[[], list[Face]]] = TOYS | {
    builder.__name__.removeprefix("build_"): builder
    for builder in (*creatures.BUILDERS, *vehicles.BUILDERS, *household.BUILDERS)
}
# The shape that each of these `mesh` names has on a model that is not a toy model.
REAL_COUNTERPARTS = {name: f"real_{name}" for name in ("dog", "chair", "truck", "plane")}
