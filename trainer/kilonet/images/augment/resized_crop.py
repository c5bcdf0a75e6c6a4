"""The augmentation of torchvision and timm."""

from typing import Annotated, Literal

from pydantic import AfterValidator

from kilonet.config.section import Positive, UpToOne, ascending
from kilonet.graph.ops import MixupParams
from kilonet.graph.rng import uniforms
from kilonet.images.augment.base import Augment
from kilonet.images.augment.mixup import beta, centred_box
from kilonet.images.preprocessing import Decoding, ImageShape
from kilonet.images.transforms import RandomCrop


class ResizedCrop(Augment):
    name: Literal["resized_crop"] = "resized_crop"
    crop_scale: Annotated[tuple[UpToOne, UpToOne], AfterValidator(ascending)] = (0.08, 1.0)
    crop_ratio: Annotated[tuple[Positive, Positive], AfterValidator(ascending)] = (3 / 4, 4 / 3)
    reduced_decoding: bool = True

    def _plain_crop(self, shape: ImageShape, final_size: int, bicubic: bool, decoding: Decoding) -> RandomCrop:
        return RandomCrop(
            shape[0], self.crop_scale, self.crop_ratio, self.flip, self.reduced_decoding, bicubic, decoding
        )

    def _mixed(self, keys: list[int], cuts: bool, height: int, width: int) -> list[MixupParams]:
        draw, down, across = uniforms(keys[0], 5)[2:]
        share = beta(self.cutmix if cuts else self.mixup, draw)
        return [centred_box(share, down, across, height, width) if cuts else MixupParams(share, share)]
