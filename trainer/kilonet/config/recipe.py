"""Every key of a recipe."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from kilonet.images.preprocessing import Preprocessing
from kilonet.images.transforms import RandomCrop
from kilonet.section import Count, NonNegative, Positive, Section, Share, Whole

MAX_IMAGE_SIZE = 4096
DEFAULT_MICRO_BATCH = 32
VALIDATION_CROP_FRACTION = 0.875

Precision = Literal["auto", "bf16", "fp32"]
ImageSize = Annotated[Count, Field(le=MAX_IMAGE_SIZE)]
UpToOne = Annotated[Positive, Field(le=1)]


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
    name: Literal["constant", "step", "polynomial", "cosine"] = "cosine"
    warmup_epochs: NonNegative = 0.0
    milestones: tuple[Positive, ...] = (30.0, 60.0, 80.0)
    factor: Positive = 0.1
    power: Positive = 2.0


class Augment(Section):
    crop_scale: Annotated[tuple[UpToOne, UpToOne], AfterValidator(_ascending)] = (0.08, 1.0)
    crop_ratio: Annotated[tuple[Positive, Positive], AfterValidator(_ascending)] = (3 / 4, 4 / 3)
    flip: bool = True
    reduced_decoding: bool = True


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
    val_resize: ImageSize | None = None
    epochs: Count = 90
    batch: Count = 256
    micro_batch: Count = DEFAULT_MICRO_BATCH
    seed: Annotated[Whole, Field(ge=0, lt=2**63)] = 0
    label_smoothing: Share = 0.0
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
        return self

    def steps_per_epoch(self, samples: int) -> int:
        """The remainder under one batch is left out."""
        return samples // self.batch

    @property
    def micro_batches(self) -> int:
        return self.batch // self.micro_batch

    @property
    def inference_precision(self) -> Precision:
        """Weights trained in bf16 are float32 all the same, so a GPU without bf16 can use them."""
        return "fp32" if self.precision == "fp32" else "auto"

    @property
    def training_crop(self) -> RandomCrop:
        augment = self.augment
        return RandomCrop(
            self.image_size, augment.crop_scale, augment.crop_ratio, augment.flip, augment.reduced_decoding
        )

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(self.image_size, self.val_resize or int(self.image_size / VALIDATION_CROP_FRACTION))
