"""Select an object's proxy and its colour. An automatic proxy must match the object's kind, posture and box."""

import math
import re
from functools import cache, lru_cache

import numpy as np

from poseadapter.layout import LayoutObject, MeshFile
from poseadapter.layout.geometry import Angles, compute_rotation_matrix
from poseadapter.layout.meshes import NO_PROXY
from poseadapter.layout.noun_phrases import split_at_head_noun
from poseadapter.rendering.nouns import COLOUR_WORDS, NOUNS, extract_colour, find_proxy_name
from poseadapter.rendering.palette import NEUTRAL_GREY, TOY_DEFAULT_COLOURS
from poseadapter.rendering.proxies import PROXIES, REAL_COUNTERPARTS
from poseadapter.rendering.solids import Array

MAX_PROXY_STRETCH = 1.25

# For each proxy, the nouns that denote its shape and the modifiers that preserve it. Other words may change the shape.
_MATCHING_WORDS = {
    "person": (
        "person man woman lady gentleman guy human pedestrian teenager worker chef doctor nurse soldier farmer officer "
        "policeman policewoman businessman businesswoman detective student teacher tourist mannequin",
        "police construction office business bald bearded blond blonde slim thin",
    ),
    "horse": ("horse stallion mare", "bay chestnut wild race"),
    "dog": ("dog retriever labrador husky collie dalmatian hound german_shepherd", "labrador border siberian stray"),
    "cat": ("cat tabby", "tabby calico house stray"),
    "bird": ("bird sparrow robin finch songbird", "house"),
    "fish": ("fish goldfish carp trout salmon", "tropical rainbow"),
    "car": ("car automobile sedan saloon coupe taxi", "sports family police electric luxury"),
    "van": ("van ambulance", "delivery cargo electric"),
    "truck": ("truck lorry", "delivery cargo box"),
    "bus": ("bus", "city electric"),
    "train": ("train tram streetcar railcar", "passenger commuter electric"),
    "bicycle": ("bicycle bike", "road mountain city electric"),
    "motorcycle": ("motorcycle motorbike motor_bike", "police electric"),
    "plane": ("plane airplane aeroplane airliner jetliner", "passenger commercial jet"),
    "chair": ("chair", "dining kitchen"),
    "sofa": ("sofa couch settee loveseat", "velvet fabric"),
    "bench": ("bench", "park garden"),
    "bed": ("bed", "double"),
    "laptop": ("laptop laptop_computer notebook_computer macbook", "open gaming"),
    "screen": ("tv television monitor tvmonitor tv_set television_set", "computer flat-screen"),
    "camera": ("camera dslr", "dslr slr digital film mirrorless"),
    "shoe": ("shoe sneaker", "running tennis sports canvas"),
    "house": ("house cottage bungalow", "brick stone country"),
}
_PROXY_BY_NOUN = {noun: proxy for proxy, (nouns, _) in _MATCHING_WORDS.items() for noun in nouns.split()}
_SHAPE_PRESERVING_MODIFIER = re.compile(
    r"one|single|and|very|dark|light|bright|pale|deep|big|large|small|little|tall|old|elderly|young|adult|new|modern"
    r"|vintage|classic|antique|retro|shiny|glossy|matte|metallic|sleek|clean|dirty|dusty|muddy|rusty|wet|plain|cute"
    r"|elegant|handsome|pretty|happy|sad|friendly|majestic|fluffy|striped|spotted|metal|steel|plastic|leather|oak"
    r"|painted|polished|parked|standing|smiling|\w+(ful|ous|ish|ese|ian|can)|\w+-(haired|eyed|skinned|colou?red)"
)
_CREATURES = ("person", "horse", "dog", "cat", "bird", "fish")
# Every creature's proxy is at rest and upright. Any participle that is not listed here may be another posture.
_OTHER_POSTURE = re.compile(
    r"\b(?!(standing|wearing|looking|facing|smiling|morning|evening|spring|building|lighting|clothing|earring)\b)"
    r"\w{2,}ing\b|\b(seated|asleep|curled|crouched|bent|sprawled|slumped|outstretched|raised|spread|crossed|flight"
    r"|(sit|lie|sleep|rest|kneel|run|walk|jump|leap|ride|drive|dance|play|swim|graze|eat|lean|wave|climb)s|flies"
    r"|mid-\w+|horseback|hind legs|(his|her|its|their) (back|side|knees)|portrait|close-?up|headshot|selfie|waist"
    r"|upper body|half-length|shoulders|(on|in|astride) (an?|the|his|her|its) (\w+ ){0,2}?(\w*chair|sofa|couch|bench"
    r"|bed|stool|throne|hammock|basket|horse|camel|\w*cycle|\w*bike|scooter|\w*board|car|boat|kayak|canoe))\b"
)
_OTHER_STATE = re.compile(
    r"\b(closed|folded|wrecked|crashed|crushed|collapsed|dismantled|ruins|interior|close-?up|detail|trailer|sidecar)\b"
)


def select_proxy(item: LayoutObject, toys: bool = False, aspect: float | None = 1.0) -> str | MeshFile | None:
    """Return the key of `PROXIES` or the mesh file that represents `item`, or None. No file is opened.

    The object's `mesh` is always used. If `toys` is true, for a toy model, so is the proxy that its noun names.
    Otherwise a proxy must have the caption's kind and posture, and fill the box within `MAX_PROXY_STRETCH` in an image
    whose width over height is `aspect`. An `aspect` of None skips the comparison with the box. For a 3D object,
    the limit applies to each axis of its cuboid, relative to a uniform scale.
    """
    if item.box is None or item.angles is None or item.mesh == NO_PROXY:
        return None
    if isinstance(item.mesh, MeshFile):
        return item.mesh
    if toys:
        return item.mesh or find_proxy_name(item.category or "") or find_proxy_name(item.caption)
    if (name := item.mesh or find_matching_proxy_name(item.caption, item.category)) is None:
        return None
    proxy = REAL_COUNTERPARTS.get(name, name)
    if item.mesh or aspect is None:
        return proxy
    if item.position and (size := item.size or item.category_size):
        log_scales = np.log(size / np.ptp(get_proxy_vertices(proxy), axis=0))
        log_stretch = np.abs(log_scales - log_scales.mean()).max()
    else:
        left, top, right, bottom = item.box
        log_stretch = math.log(aspect * (right - left) / (bottom - top) / compute_proxy_aspect(proxy, item.angles))
    return proxy if abs(log_stretch) <= math.log(MAX_PROXY_STRETCH) else None


def select_proxy_colour(caption: str, proxy: str | None, toys: bool = False) -> str:
    """Return the colour name in `caption`, or else neutral grey. If `toys` is true, each toy has its own default."""
    return extract_colour(caption) or (TOY_DEFAULT_COLOURS.get(proxy or "", "silver") if toys else NEUTRAL_GREY)


@lru_cache(maxsize=1024)
def find_matching_proxy_name(caption: str, category: str | None = None) -> str | None:
    """Return the name of the proxy that has the kind and posture of `caption`, or None.

    `category` gives the kind only if the head noun of `caption` is unknown, as in "a red Ferrari".
    """
    name = _match_noun_phrase(caption if find_proxy_name(caption) or not category else category)
    mismatch = _OTHER_POSTURE if name in _CREATURES else _OTHER_STATE
    return None if mismatch.search(caption.lower()) else name


def compute_proxy_aspect(proxy: str, angles: Angles) -> float:
    """Return the width over height of the orthographic projection of the built-in `proxy` at `angles`."""
    width, height = np.ptp(get_proxy_vertices(proxy) @ np.asarray(compute_rotation_matrix(*angles))[1:].T, axis=0)
    return float(width / height)


@cache
def get_proxy_vertices(proxy: str) -> Array:
    """Return the (V, 3) vertices of the built-in `proxy`, in the object frame."""
    return np.concatenate([face.points for face in PROXIES[proxy]()])


def _match_noun_phrase(text: str) -> str | None:
    """Return the proxy for the head noun of `text`, if every modifier of that noun preserves the proxy's shape."""
    words = split_at_head_noun(text, NOUNS)[0]
    noun_length = 2 if "_".join(words[-2:]) in _PROXY_BY_NOUN else 1
    if (name := _PROXY_BY_NOUN.get("_".join(words[-noun_length:]))) is None:
        return None
    is_match = all(
        word in _MATCHING_WORDS[name][1].split()
        or word.rpartition("-")[2] in COLOUR_WORDS
        or _SHAPE_PRESERVING_MODIFIER.fullmatch(word)
        for word in words[:-noun_length]
    )
    return name if is_match else None
