"""EXIF orientation: how a stored image must be rotated or mirrored to stand upright."""

from contextlib import suppress
from typing import NamedTuple

from PIL import ExifTags, Image

Box = tuple[int, int, int, int]  # left, top, right, bottom


class Orientation(NamedTuple):
    """One of the eight EXIF orientations: the stored image is mirrored along its axes, which are then swapped."""

    transposition: Image.Transpose | None = None
    mirrors_x: bool = False
    mirrors_y: bool = False
    swaps: bool = False

    def upright(self, picture: Image.Image) -> Image.Image:
        return picture if self.transposition is None else picture.transpose(self.transposition)

    def flipped(self) -> "Orientation":
        """This orientation followed by a horizontal flip."""
        return _BY_MOVES[self.mirrors_x ^ (not self.swaps), self.mirrors_y ^ self.swaps, self.swaps]

    def flipped_vertically(self) -> "Orientation":
        """This orientation followed by a vertical flip."""
        return _BY_MOVES[self.mirrors_x ^ self.swaps, self.mirrors_y ^ (not self.swaps), self.swaps]

    def upright_size(self, width: int, height: int) -> tuple[int, int]:
        return (height, width) if self.swaps else (width, height)

    def stored_box(self, box: Box, stored_width: int, stored_height: int) -> Box:
        """Where a box of the upright image lies in the stored one."""
        left, top, right, bottom = (box[1], box[0], box[3], box[2]) if self.swaps else box
        if self.mirrors_x:
            left, right = stored_width - right, stored_width - left
        if self.mirrors_y:
            top, bottom = stored_height - bottom, stored_height - top
        return left, top, right, bottom


AS_STORED = Orientation()
_BY_TAG = {
    2: Orientation(Image.Transpose.FLIP_LEFT_RIGHT, mirrors_x=True),
    3: Orientation(Image.Transpose.ROTATE_180, mirrors_x=True, mirrors_y=True),
    4: Orientation(Image.Transpose.FLIP_TOP_BOTTOM, mirrors_y=True),
    5: Orientation(Image.Transpose.TRANSPOSE, swaps=True),
    6: Orientation(Image.Transpose.ROTATE_270, mirrors_y=True, swaps=True),
    7: Orientation(Image.Transpose.TRANSVERSE, mirrors_x=True, mirrors_y=True, swaps=True),
    8: Orientation(Image.Transpose.ROTATE_90, mirrors_x=True, swaps=True),
}
_BY_MOVES = {(turn.mirrors_x, turn.mirrors_y, turn.swaps): turn for turn in (AS_STORED, *_BY_TAG.values())}


def orientation_of(picture: Image.Image) -> Orientation:
    """The orientation in an image's EXIF. Pillow rotates a TIFF or a HEIC as it decodes, and drops the tag."""
    with suppress(Exception):  # broken EXIF raises many types, and an image viewer ignores it
        return _BY_TAG[picture.getexif()[ExifTags.Base.Orientation]]
    return AS_STORED
