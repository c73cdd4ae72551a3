"""Extract the head noun and the colour from an English caption."""

import re
from functools import lru_cache

from poseadapter.layout.noun_phrases import ARTICLES, split_at_head_noun
from poseadapter.rendering.palette import PROXY_COLOURS

# The nouns whose most similar shape is each proxy. An underscore represents a space.
_SIMILAR_NOUNS = {
    "person": (
        "man woman boy girl child kid toddler teenager lady gentleman guy human pedestrian worker chef doctor nurse "
        "soldier astronaut knight wizard witch king queen prince princess dancer player farmer firefighter officer "
        "policeman policewoman businessman businesswoman student teacher tourist hiker runner skier robot mannequin "
        "detective"
    ),
    "animal": (
        "cow bull ox calf sheep lamb goat pig boar bear panda elephant rhino rhinoceros hippo hippopotamus buffalo "
        "bison yak"
    ),
    "horse": "pony stallion mare foal donkey mule zebra deer stag elk antelope camel llama giraffe unicorn",
    "dog": (
        "puppy wolf fox retriever labrador terrier poodle beagle bulldog corgi husky pug spaniel collie dachshund "
        "dalmatian hound german_shepherd"
    ),
    "cat": "kitten tabby lion lioness tiger leopard cheetah panther lynx",
    "bird": (
        "sparrow robin pigeon dove crow raven parrot finch gull seagull eagle hawk owl chicken hen rooster songbird"
    ),
    "duck": "duckling goose swan mallard",
    "fish": "goldfish clownfish shark dolphin whale trout salmon tuna carp koi",
    "car": "automobile sedan saloon hatchback coupe convertible taxi suv jeep limousine supercar racecar",
    "van": "minivan minibus ambulance camper campervan",
    "truck": "lorry firetruck fire_engine",
    "bus": "trolleybus",
    "train": "tram streetcar locomotive railcar train_car cable_car",
    "bicycle": "bike",
    "motorcycle": "motorbike moped scooter dirt_bike motor_bike",
    "plane": "airplane aeroplane aircraft airliner jet biplane jetliner",
    "boat": "ship tugboat yacht ferry motorboat speedboat trawler",
    "chair": "armchair throne",
    "sofa": "couch settee loveseat",
    "bench": "pew",
    "bed": "",
    "laptop": "laptop_computer notebook_computer macbook",
    "screen": "tv television monitor tvmonitor tv_set television_set",
    "camera": "dslr",
    "shoe": "sneaker boot loafer",
    "house": "cottage cabin farmhouse bungalow hut",
}
_COMPOUNDS_WITHOUT_PROXY = (
    "hot_dog corn_dog teddy_bear gummy_bear flower_bed river_bed truck_bed sea_lion sea_horse water_jet hand_truck "
    "window_screen folding_screen car_boot"
)
NOUNS: dict[str, str | None] = dict.fromkeys(_COMPOUNDS_WITHOUT_PROXY.split()) | {
    noun: proxy for proxy, nouns in _SIMILAR_NOUNS.items() for noun in (proxy, *nouns.split())
}

COLOUR_WORDS = {"gray": "grey", "golden": "gold", "violet": "purple", "crimson": "red", "ginger": "orange"}
COLOUR_WORDS |= {"wooden": "brown", "cream": "beige", "turquoise": "teal"} | {name: name for name in PROXY_COLOURS}


@lru_cache(maxsize=1024)
def extract_head_noun(text: str) -> str:
    """Return the head noun of `text`: "bed" in "a dog bed", "man" in "a man on a horse", "hot dog" in "a hot dog"."""
    words = split_at_head_noun(text, NOUNS)[0]
    words = [*words[:-1], *words[-1].split("-")] if words else [""]
    return " ".join(words[-2:]) if "_".join(words[-2:]) in NOUNS else words[-1]


def find_proxy_name(text: str) -> str | None:
    """Return the name of the proxy most similar to the head noun of `text` ("cat" for "a lion"), or None."""
    return NOUNS.get(extract_head_noun(text).replace(" ", "_"))


def with_article(noun: str) -> str:
    """Prefix `noun` with "a" or "an", unless it starts with an article."""
    if noun.lower().partition(" ")[0] in ARTICLES:
        return noun
    return f"an {noun}" if re.match("(?!uni|eu|ute)[aeiou]|suv$", noun.lower()) else f"a {noun}"


def extract_colour(caption: str) -> str | None:
    """Return the name of the object's colour in `caption` (for a person, the clothing colour), or None."""
    phrase, rest = split_at_head_noun(caption, NOUNS)
    if find_proxy_name(caption) == "person":  # "A black man in a white shirt" is dressed in white.
        phrase = [word for word in phrase if word not in ("black", "white", "brown")]
        phrase += rest[:4] if rest[:1] in (["in"], ["wearing"], ["dressed"]) else []
    phrase += rest[:3] if rest[:1] in (["painted"], ["coloured"], ["colored"]) else []
    parts = (part for word in phrase for part in re.sub(r"-colou?red$", "", word).split("-")[-1:])
    return next((COLOUR_WORDS[part] for part in parts if part in COLOUR_WORDS), None)
