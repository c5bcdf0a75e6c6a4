"""Darknet's augmentation, with the mixing of AlexeyAB's fork."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from kilonet.config.section import Count, Number
from kilonet.darknet.recipe.crops import Distortion
from kilonet.graph.ops import MixupParams
from kilonet.graph.rng import uniforms
from kilonet.images.augment.base import Augment
from kilonet.images.augment.mixup import box
from kilonet.images.preprocessing import Decoding, ImageShape

Factor = Annotated[Number, Field(ge=0.001, le=1000)]

# Of cutmix's box, as shares of the image's.
_LEAST_SIDE, _MOST_SIDE = 0.3, 0.8


class DarknetAugment(Augment):
    supports_any_shape: ClassVar = True
    colour_keys: ClassVar = {"hue": (), "saturation": (1,)}
    multiplier_keys: ClassVar = ("aspect", "saturation", "exposure")

    name: Literal["darknet"] = "darknet"
    min_crop: Count | None = None
    max_crop: Count | None = None
    angle: Number = 0.0
    aspect: Factor = 1.0
    hue: Annotated[Number, Field(ge=-1, le=1)] = 0.0
    saturation: Factor = 1.0
    exposure: Factor = 1.0

    def _plain_crop(self, shape: ImageShape, final_size: int, bicubic: bool, decoding: Decoding) -> Distortion:
        least, most = (side and (side * shape[0] // final_size or 1) for side in (self.min_crop, self.max_crop))
        colours = self.hue, self.saturation, self.exposure
        return Distortion(shape, least, most, self.angle, self.aspect, *colours, self.flip, decoding)

    def _mixed(self, keys: list[int], cuts: bool, height: int, width: int) -> list[MixupParams]:
        return [_box(uniforms(key, 6)[2:], height, width) for key in keys] if cuts else [MixupParams(0.5, 0.5)]


def _box(draws: list[float], height: int, width: int) -> MixupParams:
    rows, columns = (
        int(extent * (_LEAST_SIDE + (_MOST_SIDE - _LEAST_SIDE) * draw))
        for extent, draw in zip((height, width), draws[:2], strict=True)
    )
    top, left = int(draws[2] * (height - rows)), int(draws[3] * (width - columns))
    return box(top, left, top + rows, left + columns, height * width)
