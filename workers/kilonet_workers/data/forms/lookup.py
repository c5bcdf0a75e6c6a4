"""Finds the image that a table's row refers to, given only the end of its path, with or without its suffix."""

from collections.abc import Iterable
from typing import Generic, TypeVar

from kilonet.formats.imagenet import nfc_normalized
from kilonet_workers.data.forms.names import image_stem

Item = TypeVar("Item")


def stem_of(path: str) -> str:
    """An image's name without its folders and suffix, in lower case and Unicode NFC."""
    return nfc_normalized(image_stem(path.rpartition("/")[2])).lower()


def ends_with(path: str, end: str) -> bool:
    """Whether `end` is the last components of `path`, ignoring letter case and any missing suffix."""
    path, end = nfc_normalized(path).lower(), f"/{nfc_normalized(end).lower().lstrip('/')}"
    return path.endswith(end) or image_stem(path).endswith(end)


class ImageLookup(Generic[Item]):
    """An index of (path, item) pairs that is searched by the end of the path.

    It is keyed by the last folder as well as by the name, since every class may have its own 0.jpg.
    """

    def __init__(self, images: Iterable[tuple[str, Item]]) -> None:
        self._images: dict[str, list[tuple[str, Item]]] = {}
        for image in images:
            for key in {stem_of(image[0]), _key_of(image[0])}:
                self._images.setdefault(key, []).append(image)

    def matches(self, end: str, limit: int = 8) -> list[Item]:
        """The items of up to `limit` images whose paths end with `end`. Exact spellings win over the others."""
        found = []
        for image in self._images.get(_key_of(end), ()):
            if ends_with(image[0], end):
                found.append(image)
                if len(found) == limit:
                    break
        exact = [image for image in found if end in image[0]]
        return [item for _, item in exact or found]


def _key_of(path: str) -> str:
    folder = path.rpartition("/")[0].rpartition("/")[2]
    return f"{nfc_normalized(folder).lower()}/{stem_of(path)}" if folder else stem_of(path)
