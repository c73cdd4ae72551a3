"""Which kinds of control a layout receives, and their limitations."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from poseadapter.backbones.limits import reject_photos
from poseadapter.errors import PoseAdapterError
from poseadapter.layout import Layout, LayoutObject
from poseadapter.model import PoseAdapterModel
from poseadapter.rendering.cuboid_fitting import fill_missing_azimuths
from poseadapter.rendering.guide import describe_orientation
from poseadapter.rendering.proxy_selection import select_proxy


@dataclass(frozen=True)
class ControlMode:
    """The kinds of control in use. With none of them, the model receives only the prompt."""

    adapter: PoseAdapterModel | None = None
    adapter_scale: float = 0.0
    controlnet: bool = False
    object_passes: bool = False  # whether the ControlNet also runs for each object alone
    regions: bool = False
    guide_strength: float = 0.0
    only_meshes: bool = False  # whether only an object that names a mesh causes a rendered guide
    has_guide_image: bool = False  # whether the user's image replaces the rendered guide
    uses_references: bool = False  # whether the guide is a reference image, rather than a constraint on the latents
    user_reference_count: int = 0  # the number of reference images that precede the guide
    is_toy_model: bool = False  # whether the model has a closed vocabulary, which lacks direction words
    aspect: float = 1.0  # the image's width over its height, which determines whether a proxy fits its box

    @classmethod
    def resolve(
        cls,
        adapter: PoseAdapterModel | None,
        adapter_scale: float,
        regions: bool | None,
        guide_strength: float | None,
        default_guide_strength: float,
        is_toy_model: bool,
        *,
        has_controlnet: bool = False,
        has_guide_image: bool = False,
        uses_references: bool = False,
    ) -> Self:
        """Resolve the defaults: an adapter, or else a ControlNet, or else regional attention and a guide.

        A guide image replaces the ControlNet. Latents are constrained to automatic proxies only on a toy model, or with
        an explicit `guide_strength`: a proxy is a guess at the shape of a real object.
        """
        if not math.isfinite(adapter_scale):
            raise PoseAdapterError(f"Expected a finite adapter scale, got {adapter_scale}.")
        if guide_strength is not None and not 0 <= guide_strength <= 1:
            raise PoseAdapterError(
                f"Expected a guide strength from 0 to 1 (a fraction of the steps), got {guide_strength}."
            )
        if adapter_scale == 0:
            return cls()
        if adapter is None and adapter_scale != 1:
            raise PoseAdapterError(
                f"With no adapter, the adapter scale must be 1, or 0 for the bare model, got {adapter_scale}. To "
                "constrain objects more or less, change the guide strength or the ControlNet's cut-off."
            )
        if adapter is not None and has_controlnet:
            raise PoseAdapterError(
                "Expected an adapter or a ControlNet, got both. Omit --adapter or --controlnet (in Python, call "
                "unload_pose_adapter() or load_controlnet(None))."
            )
        strength = default_guide_strength if guide_strength is None else guide_strength
        has_guide_image = has_guide_image and strength > 0
        controlnet = has_controlnet and not has_guide_image
        separates_objects = adapter is None if regions is None else regions
        has_default_guide = adapter is None and not controlnet and (is_toy_model or uses_references)
        return cls(
            adapter=adapter,
            adapter_scale=adapter_scale,
            controlnet=controlnet,
            object_passes=controlnet and separates_objects,
            regions=not controlnet and separates_objects,
            guide_strength=strength,
            only_meshes=guide_strength is None and not has_default_guide,
            has_guide_image=has_guide_image,
            uses_references=uses_references,
            is_toy_model=is_toy_model,
        )

    def with_guide_image(self, guide_strength: float) -> Self:
        """Return the mode that finishes a ControlNet's draft, which is its guide image."""
        return replace(
            self,
            controlnet=False,
            object_passes=False,
            regions=self.object_passes,
            guide_strength=guide_strength,
            has_guide_image=True,
        )

    def check_photos_supported(self, layout: Layout) -> None:
        """Raise if an object of `layout` has a photo that this mode cannot use. A ControlNet's draft ignores photos."""
        if self.adapter_scale != 0 and not self.uses_references and not self.controlnet:
            reject_photos(layout)

    def uses_controlnet(self, layout: Layout) -> bool:
        """Return whether the ControlNet conditions `layout`, which requires at least one cuboid."""
        return self.controlnet and any(item.box for item in layout.objects)

    def uses_clay_render(self, layout: Layout) -> bool:
        """Return whether a clay render of `layout` is a reference image."""
        if not self.uses_references or self.has_guide_image or self.guide_strength == 0:
            return False
        return any(item.box and (not self.only_meshes or self.is_in_guide(item)) for item in layout.objects)

    def complete_layout(self, layout: Layout, seed: int) -> Layout:
        """Return `layout` with an azimuth from `seed` for each object that has none and is rendered as a cuboid."""
        lacks_azimuth = any(item.box and item.azimuth is None for item in layout.objects)
        has_cuboids = self.uses_controlnet(layout) or self.uses_clay_render(layout)
        return fill_missing_azimuths(layout, seed) if lacks_azimuth and has_cuboids else layout

    def is_in_guide(self, item: LayoutObject) -> bool:
        """Return whether the rendered guide shows a proxy or a mesh for `item`."""
        is_requested = self.guide_strength > 0 and (item.mesh is not None or not self.only_meshes)
        return (
            is_requested and not self.has_guide_image and select_proxy(item, self.is_toy_model, self.aspect) is not None
        )

    def get_guide_layout(self, layout: Layout) -> Layout | None:
        """Return the part of `layout` to render as the guide, or None if the guide would be empty."""
        if not any(map(self.is_in_guide, layout.objects)):
            return None
        objects = [item if self.is_in_guide(item) else item.replace(mesh="none") for item in layout.objects]
        return layout.replace(objects=objects)

    def get_region_caption(self, item: LayoutObject) -> str:
        """Return the caption of `item`, with direction words if nothing else controls its orientation."""
        if self.is_toy_model or not self._lacks_orientation_control(item):
            return item.caption
        return f"{item.caption.rstrip(' .,')}, {describe_orientation(item)}"

    def get_prompt(self, layout: Layout) -> str:
        """Return the default prompt of `layout`. With a ControlNet, it holds the direction words of unboxed objects."""
        if not self.controlnet or not any(map(self._lacks_orientation_control, layout.objects)):
            return layout.full_prompt
        objects = [item.replace(caption=self.get_region_caption(item)) for item in layout.objects]
        return layout.replace(objects=objects).full_prompt

    def _lacks_orientation_control(self, item: LayoutObject) -> bool:
        is_controlled = self.adapter is not None or self.has_guide_image or (self.controlnet and item.box is not None)
        return item.angles is not None and not is_controlled and not self.is_in_guide(item)

    def describe(self, layout: Layout) -> str:
        """Describe the control that `layout` receives, in a few words."""
        has_object_passes = self.object_passes and len(layout.objects) > 1
        kinds = {
            "the adapter": self.adapter is not None and bool(layout.objects),
            "the ControlNet" + " with a pass per object" * has_object_passes: self.uses_controlnet(layout),
            "regional attention": self.regions and bool(layout.objects),
            "a guide image": self.has_guide_image
            or self.uses_clay_render(layout)
            or any(map(self.is_in_guide, layout.objects)),
        }
        return " and ".join(name for name, is_used in kinds.items() if is_used) or "the prompt alone"

    def iter_notes(self, layout: Layout) -> Iterator[str]:
        """Yield a message for each part of `layout` that this mode cannot control."""
        yield from layout.list_depth_notes()
        if self.controlnet and any(item.image for item in layout.objects):
            yield 'The ControlNet ignores "image". To use the photos, pass this draft to FLUX.2 klein as --guide.'
        if self.adapter is not None:
            follows_depth = self.adapter.follows_depth or self.regions or self.get_guide_layout(layout)
            if not follows_depth and any(item.depth is not None and not item.position for item in layout.objects):
                yield 'This adapter cannot use "depth". One trained with model=field can.'
            return
        captions = [f'"{item.caption:.60}"' for item in layout.objects if self._lacks_orientation_control(item)]
        if captions and (self.regions or self.controlnet):
            effect = "is not controlled" if self.is_toy_model else "is given only in words, which is weak"
            remedy = (
                'Give it a "box".'
                if self.controlnet
                else 'Give it a box and a "mesh", pass a draft from SD3.5 Medium as --guide, or use an adapter.'
            )
            yield f"The direction of {', '.join(captions)} {effect}. {remedy}"
