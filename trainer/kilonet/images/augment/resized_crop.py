"""The augmentation of torchvision and timm."""

from typing import Annotated, Literal

from pydantic import AfterValidator

from kilonet.config.section import Positive, PositiveFraction, ascending
from kilonet.graph.ops import MixupParams
from kilonet.graph.rng import uniforms
from kilonet.images.augment.base import Augment
from kilonet.images.augment.mixup import beta, centred_box
from kilonet.images.preprocessing import Decoding, ImageShape
from kilonet.images.transforms import RandomCrop


class ResizedCrop(Augment):
    """torchvision's RandomResizedCrop and flips, with one mixup or cutmix for a whole micro-batch."""

    name: Literal["resized_crop"] = "resized_crop"
    crop_scale: Annotated[tuple[PositiveFraction, PositiveFraction], AfterValidator(ascending)] = (0.08, 1.0)
    crop_ratio: Annotated[tuple[Positive, Positive], AfterValidator(ascending)] = (3 / 4, 4 / 3)
    reduced_decoding: bool = True

    def _plain_crop(self, shape: ImageShape, final_size: int, bicubic: bool, decoding: Decoding) -> RandomCrop:
        return RandomCrop(
            shape[0], self.crop_scale, self.crop_ratio, self.flip, self.reduced_decoding, bicubic, decoding, self.vflip
        )

    def _sample_mixup_params(self, keys: list[int], is_cutmix: bool, height: int, width: int) -> list[MixupParams]:
        random, centre_y, centre_x = uniforms(keys[0], 5)[2:]
        lam = beta(self.cutmix if is_cutmix else self.mixup, random)
        return [centred_box(lam, centre_y, centre_x, height, width) if is_cutmix else MixupParams(lam, lam)]
