"""The keys that every augmentation has: the effects that follow its crop, mixup, cutmix and repeated augmentation."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field, field_validator

from kilonet.config.section import Count, InactiveKey, NonNegative, PositiveFraction, Probability, Section
from kilonet.graph.ops import MixupParams
from kilonet.graph.rng import Purpose, derive, uniforms
from kilonet.graph.tensor import HostArray
from kilonet.images.effects import Effects, Noise
from kilonet.images.preprocessing import Decoding, ImageShape
from kilonet.images.transforms import CropWithEffects, TrainingCrop
from kilonet.user_code.references import is_object_label, split_reference


class Augment(Section):
    """The base of a recipe's `augment` section. A subclass adds its own crop, and samples mixup's parameters."""

    # Whether its crop can give images that are not square, or do not have three channels.
    supports_any_shape: ClassVar[bool] = False
    # Its keys that act on RGB images only, each with the values at which it changes nothing.
    colour_keys: ClassVar[dict[str, tuple[object, ...]]] = {}

    name: str
    flip: bool = True
    vflip: bool = False
    rotate: Annotated[NonNegative, Field(le=180)] = 0.0
    custom: str | None = None  # the loader applies it, so that making a crop runs none of the user's code
    rand_magnitude: Annotated[NonNegative, Field(le=10)] = 0.0
    rand_operations: Annotated[Count, Field(le=32)] = 2
    rand_deviation: NonNegative = 0.5
    rand_probability: PositiveFraction = 0.5
    trivial: bool = False
    color_jitter: tuple[NonNegative, NonNegative, NonNegative, Annotated[NonNegative, Field(le=0.5)]] = (0, 0, 0, 0)
    lighting: NonNegative = 0.0
    erase: Probability = 0.0
    erase_mode: Literal["const", "pixel"] = "const"
    mixup: NonNegative = 0.0
    cutmix: NonNegative = 0.0
    mix_probability: Probability = 1.0
    repeats: Count = 1

    @field_validator("color_jitter", mode="before")
    @classmethod
    def _one_number_for_all_but_hue(cls, value: Any) -> Any:
        return (value, value, value, 0) if isinstance(value, int | float) else value

    @field_validator("custom")
    @classmethod
    def _names_a_function(cls, value: str | None) -> str | None:
        if value is not None and not split_reference(value) and not is_object_label(value):
            raise ValueError("should be FILE.py:NAME, which is a Python file and a function that it defines")
        return value

    @property
    def has_effects(self) -> bool:
        return any((self.rotate, self.rand_magnitude, self.trivial, *self.color_jitter, self.lighting, self.erase))

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)

    def inactive_keys(self) -> Iterator[InactiveKey]:
        if not self.rand_magnitude:
            for key in ("rand_operations", "rand_deviation", "rand_probability"):
                yield InactiveKey(key, ("rand_magnitude",), "augment.rand_magnitude above 0")
        if not self.erase:
            yield InactiveKey("erase_mode", ("erase",), "augment.erase above 0")
        if not self.mixes:
            yield InactiveKey("mix_probability", ("mixup", "cutmix"), "augment.mixup or augment.cutmix above 0")

    def crop(
        self,
        shape: ImageShape,
        final_size: int,
        mean: tuple[float, ...],
        std: tuple[float, ...],
        bicubic: bool,
        decoding: Decoding,
    ) -> TrainingCrop:
        """The whole training transform for images of that shape, in a run whose images grow to `final_size`."""
        crop = self._plain_crop(shape, final_size, bicubic, decoding)
        if not self.has_effects:
            return crop
        colour = tuple(min(max(round(255 * value), 0), 255) for value in mean)
        effects = Effects(
            mean=colour,
            bicubic=bicubic,
            rotate=self.rotate,
            rand_magnitude=self.rand_magnitude,
            rand_operations=self.rand_operations,
            rand_deviation=self.rand_deviation,
            rand_probability=self.rand_probability,
            trivial=self.trivial,
            jitter=self.color_jitter,
            lighting=self.lighting,
            erase=self.erase,
            noise=Noise(mean, std) if self.erase_mode == "pixel" else None,
        )
        return CropWithEffects(crop, effects)

    def mixup_params(self, keys: HostArray, height: int, width: int) -> HostArray:
        """Samples one row of MixupParams for each image of a micro-batch, from the images' rng keys."""
        mixup_keys = derive(~keys, Purpose.MIX).tolist()
        apply_random, kind_random = uniforms(mixup_keys[0], 2)
        mixup_params = [MixupParams()]
        if self.mixes and apply_random < self.mix_probability:
            is_cutmix = self.cutmix > 0 and (not self.mixup or kind_random < 0.5)
            mixup_params = self._sample_mixup_params(mixup_keys, is_cutmix, height, width)
        return np.broadcast_to(np.array(mixup_params, np.float32), (len(keys), len(MixupParams._fields)))

    def _plain_crop(self, shape: ImageShape, final_size: int, bicubic: bool, decoding: Decoding) -> TrainingCrop:
        """The crop and flips, without the effects."""
        raise NotImplementedError

    def _sample_mixup_params(self, keys: list[int], is_cutmix: bool, height: int, width: int) -> list[MixupParams]:
        """Samples one MixupParams for all the images, or one for each.

        The first two random numbers of a key have already been used.
        """
        raise NotImplementedError
