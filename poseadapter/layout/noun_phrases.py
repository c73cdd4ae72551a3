"""Find the noun phrase that an English caption starts with."""

import re
from collections.abc import Container

ARTICLES = {"a", "an", "the", "its", "his", "her", "their"}
_PHRASE_TERMINATORS = {
    *("about", "above", "across", "against", "along", "among", "around", "as", "at", "atop", "behind", "below"),
    *("beneath", "beside", "between", "by", "during", "for", "from", "in", "inside", "into", "like", "near", "next"),
    *("of", "on", "onto", "outside", "over", "through", "to", "toward", "towards", "under", "with", "without"),
    *("that", "which", "who", "whose", "where", "while", "is", "has", "made", "seen", "wearing", "holding"),
}
# These end the phrase only after a noun: "a black and white cat" continues, and "a cat and kitten" does not.
_POST_NOUN_TERMINATOR = re.compile(
    r"[,.;:(!]|and|or|up|down|out|off|away|asleep|alone|full|ready|built|worn|lit|shown|left|right|mid-\w+|\w{3,}ly"
    r"|(sit|stand|run|walk|lie|sleep|rest|look|face|jump|play|drive|ride|eat|swim|sail|wait|hold|wear|graze)s|flies"
    r"|(?!(building|painting|drawing|ring|earring|wing|swing|string|crossing|duckling|bedding|bed|shed|sled|moped"
    r"|feed|seed)$)\w+(ing|ed)"
)
_DEPICTION_NOUNS = {
    "photo",
    "photograph",
    "image",
    "picture",
    "view",
    "shot",
    "close-up",
    "closeup",
    "render",
    "model",
    "statue",
}


def split_at_head_noun(text: str, nouns: Container[str]) -> tuple[list[str], list[str]]:
    """Split `text` into the words up to and including the head noun, and the remaining words.

    A verb or a conjunction ends the noun phrase only after one of the known `nouns`.
    """
    words = re.findall(r"\w+(?:[-'\u2019]\w+)*|[,.;:(!]", text.lower().replace("_", " "))
    phrase: list[str] = []
    for index, word in enumerate(words):
        if word == "of" and phrase and phrase[-1] in _DEPICTION_NOUNS:
            phrase = []
        elif phrase and (
            word in _PHRASE_TERMINATORS
            or word in ARTICLES
            or (phrase[-1].rpartition("-")[2] in nouns and _POST_NOUN_TERMINATOR.fullmatch(word))
        ):
            return phrase, words[index:]
        elif word not in ARTICLES and word[0].isalnum():
            phrase.append(word)
    return phrase, []
