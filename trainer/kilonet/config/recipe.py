"""Every key of a recipe."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from kilonet.images.darknet import Distortion
from kilonet.images.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Interpolation, Preprocessing
from kilonet.images.transforms import RandomCrop, TrainingCrop
from kilonet.layers.base import Reference
from kilonet.section import Count, NonNegative, Number, Positive, Section, Share, Whole

MAX_IMAGE_SIZE = 4096
DEFAULT_MICRO_BATCH = 32
VALIDATION_CROP_FRACTION = 0.875

Precision = Literal["auto", "bf16", "fp32"]
ImageSize = Annotated[Count, Field(le=MAX_IMAGE_SIZE)]
UpToOne = Annotated[Positive, Field(le=1)]
Factor = Annotated[Number, Field(ge=0.001, le=1000)]


def _ascending(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("should give the lower bound first")
    return bounds


class Optimizer(Section):
    name: Literal["sgd"] = "sgd"
    lr: NonNegative = 0.1
    momentum: Share = 0.9
    nesterov: bool = False
    weight_decay: NonNegative = 1e-4


class Schedule(Section):
    name: Literal["constant", "step", "polynomial", "cosine", "darknet"] = "cosine"
    warmup_epochs: NonNegative = 0.0
    milestones: tuple[Positive, ...] = (30.0, 60.0, 80.0)
    factor: Positive = 0.1
    power: NonNegative = 2.0
    policy: Literal["constant", "step", "steps", "poly", "exp", "sigmoid", "random", "sgdr"] = "constant"
    burn_in: Annotated[Whole, Field(ge=0)] = 0
    step: Count = 1
    scale: NonNegative = 1.0
    steps: tuple[Whole, ...] = ()
    scales: tuple[NonNegative, ...] = ()
    gamma: NonNegative = 1.0
    cycle: Count | None = None
    cycle_factor: Count = 2
    min_lr: NonNegative = 1e-5

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.steps) != len(self.scales):
            raise ValueError(f"has {len(self.scales)} scales for {len(self.steps)} steps")
        return self


class Augment(Section):
    name: Literal["resized_crop", "darknet"] = "resized_crop"
    crop_scale: Annotated[tuple[UpToOne, UpToOne], AfterValidator(_ascending)] = (0.08, 1.0)
    crop_ratio: Annotated[tuple[Positive, Positive], AfterValidator(_ascending)] = (3 / 4, 4 / 3)
    flip: bool = True
    reduced_decoding: bool = True
    min_crop: Count | None = None
    max_crop: Count | None = None
    angle: Number = 0.0
    aspect: Factor = 1.0
    hue: Annotated[Number, Field(ge=-1, le=1)] = 0.0
    saturation: Factor = 1.0
    exposure: Factor = 1.0


class Fusion(Section):
    """The passes of graph/fusion. A bare flag sets them all."""

    activations: bool = True
    masks: bool = True
    backward_sums: bool = True
    pooling: bool = True
    shortcuts: bool = True
    prologues: bool = True
    statistics: bool = True
    stem: bool = True

    @model_validator(mode="before")
    @classmethod
    def _one_flag_for_all(cls, given: Any) -> Any:
        return dict.fromkeys(cls.model_fields, given) if isinstance(given, bool) else given

    @property
    def enabled(self) -> frozenset[str]:
        return frozenset(name for name, is_on in self if is_on)


class Recipe(Section):
    model: str | list[Any]
    image_size: ImageSize = 224
    image_width: ImageSize | None = None
    channels: Annotated[Count, Field(le=3)] = 3
    val_resize: ImageSize | None = None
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
        if self.val_resize is not None and self.val_resize < self.image_size:
            raise ValueError(f"val_resize ({self.val_resize}) must be at least image_size ({self.image_size})")
        is_square_rgb = self.image_width in (None, self.image_size) and self.channels == 3
        if not (is_square_rgb or self.interpolation == self.augment.name == "darknet"):
            raise ValueError("image_width and channels need interpolation: darknet and augment.name: darknet")
        return self

    def steps_per_epoch(self, samples: int) -> int:
        """The remainder under one batch is left out."""
        return samples // self.batch

    def total_steps(self, steps_per_epoch: int) -> int:
        return self.max_batches or self.epochs * steps_per_epoch

    def validates_after(self, step: int, steps_per_epoch: int) -> bool:
        return step % steps_per_epoch == 0 or step == self.total_steps(steps_per_epoch)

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

    @property
    def training_crop(self) -> TrainingCrop:
        augment, shape = self.augment, self.preprocessing.shape
        if augment.name == "darknet":
            crops = augment.min_crop or shape[1], augment.max_crop or 2 * shape[1]
            colours = augment.hue, augment.saturation, augment.exposure
            return Distortion(shape, *crops, augment.angle, augment.aspect, *colours, augment.flip)
        boxes, is_bicubic = (augment.crop_scale, augment.crop_ratio), self.interpolation == "bicubic"
        return RandomCrop(self.image_size, *boxes, augment.flip, augment.reduced_decoding, is_bicubic)

    @property
    def preprocessing(self) -> Preprocessing:
        size, width = self.image_size, None if self.image_width == self.image_size else self.image_width
        resize = size if self.interpolation == "darknet" else self.val_resize or int(size / VALIDATION_CROP_FRACTION)
        return Preprocessing(size, resize, self.mean, self.std, self.interpolation, width, self.channels)
