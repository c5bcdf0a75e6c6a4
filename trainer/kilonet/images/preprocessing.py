"""How a model's images are prepared. It is stored with the weights, and needs neither Pillow nor pydantic."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

Interpolation = Literal["bilinear", "bicubic", "darknet"]
# "viewer" applies EXIF's orientation and puts transparency on white. "unscaled" is "torchvision", except that it
# scales images of more than 8 bits a sample by their file's full range.
Decoding = Literal["viewer", "torchvision", "unscaled"]
ImageShape = tuple[int, int, int]  # H,W,C


class Resizing(NamedTuple):
    """How validation brings an image to the network's size under one `interpolation`."""

    # Whether it cuts the largest central box and resizes that. It then needs no `resize`, and gives any shape.
    crops_first: bool = False
    gives_bytes: bool = True  # or else normalised float32, because the resized pixels are not rounded


RESIZING: dict[Interpolation, Resizing] = {
    "bilinear": Resizing(),
    "bicubic": Resizing(),
    "darknet": Resizing(crops_first=True, gives_bytes=False),
}


@dataclass(frozen=True)
class Preprocessing:
    """How images are prepared for validation and prediction.

    The shorter side is resized to `resize`, the central square of `image_size` is cut, and values in [0, 1] are
    normalised by `mean` and `std`. If the interpolation `crops_first`, the largest central box of the network's shape
    is cut instead, and then resized to `image_size` by `width`.
    """

    image_size: int
    resize: int
    mean: tuple[float, float, float] = IMAGENET_MEAN
    std: tuple[float, float, float] = IMAGENET_STD
    interpolation: Interpolation = "bilinear"
    width: int | None = None  # if it is not image_size
    channels: int = 3
    flip: bool = False  # whether scores are averaged over the image and its mirror image
    stretch: bool = False  # whether the central box is a square that is stretched to the network's shape
    decoding: Decoding = "viewer"

    @property
    def shape(self) -> ImageShape:
        return self.image_size, self.width or self.image_size, self.channels

    @property
    def resizing(self) -> Resizing:
        return RESIZING[self.interpolation]

    @property
    def gives_bytes(self) -> bool:
        """Whether validation's images are uint8, which the device normalises, rather than normalised float32."""
        return self.resizing.gives_bytes

    @property
    def sides(self) -> str:
        """The size for messages, such as "224 px" or "14 x 16 px"."""
        return f"{self.image_size} x {self.width} px" if self.width else f"{self.image_size} px"

    def scale_and_shift(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The normalisation of each channel as `byte * scale + shift`."""
        scale = tuple(1 / (255 * std) for std in self.std)
        shift = tuple(-mean / std for mean, std in zip(self.mean, self.std, strict=True))
        return scale, shift
