"""ImageNet's class names, and the rules for when two names mean the same class.

A wnid is a class's WordNet ID, such as n01440764.
"""

import re
import unicodedata
from collections import Counter
from functools import cache

from kilonet.config.catalog import IMAGENET_CLASS_LIST

WNID = re.compile(r"n\d{8}(?!\S)")


@cache
def imagenet_names() -> tuple[str, ...]:
    """The 1,000 class names in PyTorch's order, such as 'n01440764 tench, Tinca tinca'."""
    return tuple(line for line in IMAGENET_CLASS_LIST.read_text("utf-8").splitlines() if not line.startswith("#"))


@cache
def _by_wnid() -> dict[str, str]:
    return {canonical_name(name): name for name in imagenet_names()}


def with_description(name: str) -> str:
    """Adds ImageNet's description to a bare wnid. Any other name is returned unchanged."""
    return _by_wnid().get(name, name)


def short_name(name: str) -> str:
    """Shortens an ImageNet class to the form 'tench (n01440764)', which is still readable when it is truncated."""
    if (words := _by_wnid().get(canonical_name(name))) is None or with_description(name) != words:
        return name
    wnid, _, synonyms = words.partition(" ")
    return f"{synonyms.partition(',')[0]} ({wnid})"


def canonical_name(name: str) -> str:
    """The form in which class names are compared: a bare wnid, a number without leading zeros, or casefolded NFC."""
    if wnid := WNID.match(name):
        return wnid[0]
    if name.isdecimal():
        return name.lstrip("0") or "0"
    return nfc_normalized(name).casefold()


def nfc_normalized(name: str) -> str:
    """The name in Unicode's NFC form. Accents in file names are usually composed on Linux, and not on macOS."""
    return unicodedata.normalize("NFC", name)


def to_wnid(name: str, numbers_are_indices: bool) -> str:
    """The wnid of a class that is named by ImageNet's description, or by its index in PyTorch's order.

    For any other name it returns `plain_name(name)`.
    """
    plain, names = canonical_name(name), imagenet_names()
    if numbers_are_indices and plain.isdecimal() and len(plain) < 4:
        return canonical_name(names[int(plain)])
    return _by_words().get(plain, plain)


@cache
def _by_words() -> dict[str, str]:
    """The wnid of each description, except those that two classes share, as the two cranes do."""
    pairs = [(canonical_name(name.partition(" ")[2]), canonical_name(name)) for name in imagenet_names()]
    counts = Counter(words for words, _ in pairs)
    return {words: wnid for words, wnid in pairs if counts[words] == 1}
