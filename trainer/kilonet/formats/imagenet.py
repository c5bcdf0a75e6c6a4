"""ImageNet's classes, and when two names mean one class."""

import re
import unicodedata
from functools import cache

from kilonet.config.catalog import IMAGENET_CLASS_LIST

WNID = re.compile(r"n\d{8}(?!\S)")


@cache
def imagenet_names() -> tuple[str, ...]:
    """Such as 'n01440764 tench, Tinca tinca', in PyTorch's order."""
    return tuple(line for line in IMAGENET_CLASS_LIST.read_text("utf-8").splitlines() if not line.startswith("#"))


@cache
def _by_wnid() -> dict[str, str]:
    return {plain_name(name): name for name in imagenet_names()}


def described(name: str) -> str:
    """With its words, if it is one of ImageNet's wnids alone."""
    return _by_wnid().get(name, name)


def briefly(name: str) -> str:
    """One of ImageNet's as 'tench (n01440764)', which still says something when it is cut short."""
    if (words := _by_wnid().get(plain_name(name))) is None or described(name) != words:
        return name
    wnid, _, synonyms = words.partition(" ")
    return f"{synonyms.partition(',')[0]} ({wnid})"


def plain_name(name: str) -> str:
    """Without the words after a wnid, in one letter case, and with accents as Linux spells them and macOS does not."""
    wnid = WNID.match(name)
    return wnid[0] if wnid else unicodedata.normalize("NFC", name).casefold()
