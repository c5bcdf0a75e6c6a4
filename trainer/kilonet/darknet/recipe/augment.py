"""Darknet's augmentation, with the mixup and cutmix of AlexeyAB's fork."""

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

# The bounds on each side of cutmix's box, as fractions of the image's side.
_MIN_SIDE, _MAX_SIDE = 0.3, 0.8


class DarknetAugment(Augment):
    """The augmentation keys of a cfg's [net] section. `Distortion` applies them."""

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
        def at_this_size(side: int | None) -> int | None:
            return None if side is None else max(side * shape[0] // final_size, 1)

        return Distortion(
            shape,
            min_crop=at_this_size(self.min_crop),
            max_crop=at_this_size(self.max_crop),
            angle=self.angle,
            aspect=self.aspect,
            hue=self.hue,
            saturation=self.saturation,
            exposure=self.exposure,
            flip=self.flip,
            vflip=self.vflip,
            decoding=decoding,
        )

    def _sample_mixup_params(self, keys: list[int], is_cutmix: bool, height: int, width: int) -> list[MixupParams]:
        if is_cutmix:
            return [_cutmix_box(uniforms(key, 6)[2:], height, width) for key in keys]
        return [MixupParams(0.5, 0.5)]


def _cutmix_box(randoms: list[float], height: int, width: int) -> MixupParams:
    rows, columns = (
        int(extent * (_MIN_SIDE + (_MAX_SIDE - _MIN_SIDE) * random))
        for extent, random in zip((height, width), randoms[:2], strict=True)
    )
    top, left = int(randoms[2] * (height - rows)), int(randoms[3] * (width - columns))
    return box(top, left, top + rows, left + columns, height * width)
