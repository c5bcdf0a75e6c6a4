"""What every augmentation has: the effects that follow its crop, mixing and repeats."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field, field_validator

from kilonet.config.section import Chance, Count, Inactive, NonNegative, Section
from kilonet.graph.ops import MixupParams
from kilonet.graph.rng import Purpose, derive, uniforms
from kilonet.graph.tensor import HostArray
from kilonet.images.effects import Effects
from kilonet.images.preprocessing import Decoding, ImageShape
from kilonet.images.transforms import CropWithEffects, TrainingCrop


class Augment(Section):
    # Whether its crop can give images that are not square, or do not have three channels.
    supports_any_shape: ClassVar[bool] = False
    # Its keys that act on RGB images only, each with the values at which it changes nothing.
    colour_keys: ClassVar[dict[str, tuple[object, ...]]] = {}

    name: str
    flip: bool = True
    rand_magnitude: Annotated[NonNegative, Field(le=10)] = 0.0
    rand_operations: Annotated[Count, Field(le=32)] = 2
    rand_deviation: NonNegative = 0.5
    trivial: bool = False
    color_jitter: tuple[NonNegative, NonNegative, NonNegative, Annotated[NonNegative, Field(le=0.5)]] = (0, 0, 0, 0)
    erase: Chance = 0.0
    mixup: NonNegative = 0.0
    cutmix: NonNegative = 0.0
    mix_probability: Chance = 1.0
    repeats: Count = 1

    @field_validator("color_jitter", mode="before")
    @classmethod
    def _one_number_for_all_but_hue(cls, given: Any) -> Any:
        return (given, given, given, 0) if isinstance(given, int | float) else given

    @property
    def has_effects(self) -> bool:
        return bool(self.rand_magnitude or self.trivial or any(self.color_jitter) or self.erase)

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)

    def inactive_keys(self) -> Iterator[Inactive]:
        if not self.rand_magnitude:
            for key in ("rand_operations", "rand_deviation"):
                yield Inactive(key, ("rand_magnitude",), "augment.rand_magnitude above 0")
        if not self.mixes:
            yield Inactive("mix_probability", ("mixup", "cutmix"), "augment.mixup or augment.cutmix above 0")

    def crop(
        self, shape: ImageShape, final_size: int, mean: tuple[float, ...], bicubic: bool, decoding: Decoding
    ) -> TrainingCrop:
        """For images of that shape, in a run whose images grow to `final_size`."""
        crop = self._plain_crop(shape, final_size, bicubic, decoding)
        if not self.has_effects:
            return crop
        colour = tuple(min(max(round(255 * share), 0), 255) for share in mean)
        rand = self.rand_magnitude, self.rand_operations, self.rand_deviation
        return CropWithEffects(crop, Effects(colour, bicubic, *rand, self.trivial, self.color_jitter, self.erase))

    def mixup_params(self, keys: HostArray, height: int, width: int) -> HostArray:
        """How a micro-batch is mixed, from its images' keys."""
        own_keys = derive(~keys, Purpose.MIX).tolist()
        whether, which = uniforms(own_keys[0], 2)
        mixup_params = [MixupParams()]
        if self.mixes and whether < self.mix_probability:
            mixup_params = self._mixed(own_keys, self.cutmix > 0 and (not self.mixup or which < 0.5), height, width)
        return np.broadcast_to(np.array(mixup_params, np.float32), (len(keys), len(MixupParams._fields)))

    def _plain_crop(self, shape: ImageShape, final_size: int, bicubic: bool, decoding: Decoding) -> TrainingCrop:
        raise NotImplementedError

    def _mixed(self, keys: list[int], cuts: bool, height: int, width: int) -> list[MixupParams]:
        """One blend for all the images, or one for each. A key's first two numbers have been used."""
        raise NotImplementedError
