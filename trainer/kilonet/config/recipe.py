"""A recipe's keys, and what follows from them."""

import math
from bisect import bisect_right
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from kilonet.config.sections import Augment, Fusion, Optimizer, Schedule, UpToOne, ascending
from kilonet.images.darknet import Distortion
from kilonet.images.effects import Effects
from kilonet.images.preprocessing import IMAGENET_MEAN, IMAGENET_STD, ImageShape, Interpolation, Preprocessing
from kilonet.images.transforms import Altered, RandomCrop, TrainingCrop
from kilonet.layers.base import Reference
from kilonet.section import Count, NonNegative, Number, Positive, Section, Share, Whole

MAX_IMAGE_SIZE = 4096
DEFAULT_MICRO_BATCH = 32
VALIDATION_CROP_FRACTION = 0.875

Precision = Literal["auto", "bf16", "fp32"]
ImageSize = Annotated[Count, Field(le=MAX_IMAGE_SIZE)]


class Recipe(Section):
    model: str | list[Any]
    image_size: ImageSize = 224
    image_width: ImageSize | None = None
    channels: Annotated[Count, Field(le=3)] = 3
    start_size: ImageSize | None = None
    grow_epochs: Annotated[tuple[NonNegative, NonNegative], AfterValidator(ascending)] | None = None
    grow_step: Count = 32
    val_size: ImageSize | None = None
    val_resize: ImageSize | None = None
    val_flip: bool = False
    interpolation: Interpolation = "bilinear"
    mean: tuple[Number, Number, Number] = IMAGENET_MEAN
    std: tuple[Positive, Positive, Positive] = IMAGENET_STD
    holdout: Share = 0.0
    epochs: Count = 90
    max_batches: Count | None = None
    batch: Count = 256
    micro_batch: Count = DEFAULT_MICRO_BATCH
    seed: Annotated[Whole, Field(ge=0, lt=2**63)] = 0
    label_smoothing: Share = 0.0
    loss: Literal["model", "bce"] = "model"
    bce_threshold: Share | None = None
    stochastic_depth: Share = 0.0
    blurpool: bool = False
    zero_init: bool = True
    ema_decay: Share = 0.0
    freeze: Reference | None = None
    statistics_momentum: UpToOne | Literal["darknet"] = 0.1
    optimizer: Optimizer = Optimizer()
    schedule: Schedule = Schedule()
    augment: Augment = Augment()
    precision: Precision = "auto"
    reduce: Literal["exact", "fp32", "bf16"] = "exact"
    fusion: Fusion = Fusion()
    max_bad_share: Share = 0.01
    log_every: Count = 20
    validate_every: Count = 1
    checkpoint_every: Count | None = None
    checkpoint_minutes: Positive | None = 10.0
    keep_checkpoints: Annotated[Count, Field(ge=2)] = 3

    @model_validator(mode="before")
    @classmethod
    def _small_batch_is_one_micro_batch(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("batch") in range(1, DEFAULT_MICRO_BATCH):
            return {"micro_batch": given["batch"]} | given
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.batch % self.micro_batch:
            raise ValueError(f"micro_batch ({self.micro_batch}) must divide batch ({self.batch})")
        if self.val_resize is not None and self.val_resize < (self.val_size or self.image_size):
            least = f"val_size ({self.val_size})" if self.val_size else f"image_size ({self.image_size})"
            raise ValueError(f"val_resize ({self.val_resize}) must be at least {least}")
        if self.image_width not in (None, self.image_size) and (self.start_size or self.val_size):
            raise ValueError("start_size and val_size are for square images")
        if self.channels != 3 and self.augment.has_effects:
            raise ValueError("RandAugment, TrivialAugment, colour jitter and erasing need 3 channels")
        is_square_rgb = self.image_width in (None, self.image_size) and self.channels == 3
        if not (is_square_rgb or self.interpolation == self.augment.name == "darknet"):
            raise ValueError("image_width and channels need interpolation: darknet and augment.name: darknet")
        return self

    def steps_per_epoch(self, samples: int) -> int:
        """The remainder under one batch is left out."""
        return samples // self.batch

    def total_steps(self, steps_per_epoch: int) -> int:
        return self.max_batches or self.epochs * steps_per_epoch

    def warmup_steps(self, steps_per_epoch: int) -> int:
        return round(min(self.schedule.warmup_epochs, 2.0**62) * steps_per_epoch)

    @property
    def peak_lr(self) -> float:
        """By the linear rule (Goyal et al. 2017), if there is a base batch."""
        optimizer = self.optimizer
        return optimizer.lr * self.batch / optimizer.base_batch if optimizer.base_batch else optimizer.lr

    def size_in(self, epoch: int) -> int:
        """Of training's images, in an epoch counted from 0."""
        first, last = self.grow_epochs or (0, self.epochs - 1)
        if self.start_size is None or epoch >= last:
            return self.image_size
        growth = (self.image_size - self.start_size) * (epoch - first) / (last - first) if epoch > first else 0
        return min(
            self.start_size + self.grow_step * max(math.floor(growth / self.grow_step + 0.5), 0), self.image_size
        )

    def steps_by_size(self, steps: range, steps_per_epoch: int) -> dict[int, range]:
        """Those updates, which count from 1, in runs of one image size."""

        def size_at(step: int) -> int:
            return self.size_in((step - 1) // steps_per_epoch)

        runs = {}
        while steps:
            size = size_at(steps[0])
            length = bisect_right(steps, size, key=size_at)
            runs[size], steps = steps[:length], steps[length:]
        return runs

    def validates_after(self, step: int, steps_per_epoch: int) -> bool:
        return step % (self.validate_every * steps_per_epoch) == 0 or step == self.total_steps(steps_per_epoch)

    @property
    def momentum_of_statistics(self) -> float:
        """Darknet moves them by 1% in each pass."""
        return 1 - 0.99**self.micro_batches if self.statistics_momentum == "darknet" else self.statistics_momentum

    @property
    def micro_batches(self) -> int:
        return self.batch // self.micro_batch

    @property
    def inference_precision(self) -> Precision:
        """Weights trained in bf16 are float32 all the same, so a GPU without bf16 can use them."""
        return "fp32" if self.precision == "fp32" else "auto"

    def training_shape(self, size: int | None = None) -> ImageShape:
        """By default the last and largest."""
        height = size or self.image_size
        return height, height if self.start_size else self.image_width or height, self.channels

    @property
    def training_sides(self) -> str:
        return " x ".join(map(str, dict.fromkeys(self.training_shape()[:2]))) + " px"

    @property
    def training_crop(self) -> TrainingCrop:
        return self.crop_at(self.image_size)

    def crop_at(self, size: int) -> TrainingCrop:
        augment, is_bicubic = self.augment, self.interpolation == "bicubic"
        crop: RandomCrop | Distortion
        if augment.name == "darknet":
            width = self.training_shape()[1]
            least, most = (
                side * size // self.image_size or 1
                for side in (augment.min_crop or width, augment.max_crop or 2 * width)
            )
            colours = augment.hue, augment.saturation, augment.exposure
            crop = Distortion(
                self.training_shape(size), least, most, augment.angle, augment.aspect, *colours, augment.flip
            )
        else:
            boxes = augment.crop_scale, augment.crop_ratio
            crop = RandomCrop(size, *boxes, augment.flip, augment.reduced_decoding, is_bicubic)
        if not augment.has_effects:
            return crop
        mean = tuple(min(max(round(255 * share), 0), 255) for share in self.mean)
        rand = augment.rand_magnitude, augment.rand_operations, augment.rand_deviation
        return Altered(crop, Effects(mean, is_bicubic, *rand, augment.trivial, augment.color_jitter, augment.erase))

    @property
    def preprocessing(self) -> Preprocessing:
        size, width = (
            self.val_size or self.image_size,
            None if self.image_width == self.image_size else self.image_width,
        )
        resize = size if self.interpolation == "darknet" else self.val_resize or int(size / VALIDATION_CROP_FRACTION)
        return Preprocessing(size, resize, self.mean, self.std, self.interpolation, width, self.channels, self.val_flip)

    @property
    def image_bytes(self) -> int:
        """The most that the loader gives for one image."""
        return max(math.prod(self.training_shape()), self.preprocessing.image_bytes)
