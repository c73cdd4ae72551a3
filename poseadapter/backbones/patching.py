"""Temporarily replacing attributes of a stock model."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

AttributePatch = tuple[object, str, object]  # an object or a dict, an attribute name, and its temporary value
_MISSING = object()


@contextmanager
def patch_attributes(patches: Iterable[AttributePatch]) -> Iterator[None]:
    """Apply `patches` within the context, bypassing the `__setattr__` of modules and pipelines."""
    originals = []
    for owner, name, value in patches:
        attributes: Any = owner if isinstance(owner, dict) else vars(owner)
        originals.append((attributes, name, attributes.get(name, _MISSING)))
        attributes[name] = value
    try:
        yield
    finally:
        for attributes, name, value in reversed(originals):
            if value is _MISSING:
                del attributes[name]
            else:
                attributes[name] = value
