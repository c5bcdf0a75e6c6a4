"""The recipe: every key of a training run, with its type and default, and the values derived from the keys."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from kilonet.config.choices import KINDS, NAMED_STATISTICS_DECAYS, AnyAugment, AnySchedule, validation_crop
from kilonet.config.extensions import (
    BUILT_IN_LOSSES,
    ClassWeights,
    Distill,
    LossName,
    References,
    Trackers,
    ValidationSets,
)
from kilonet.config.section import (
    Count,
    Fraction,
    InactiveKey,
    Integer,
    NonNegative,
    Number,
    Positive,
    PositiveFraction,
    Section,
    ascending,
)
from kilonet.formats.migrations import RECIPE_VERSION, VERSION_KEY
from kilonet.graph.parameters import FlatLayout
from kilonet.graph.tensor import HostArray
from kilonet.images.augment.resized_crop import ResizedCrop
from kilonet.images.preprocessing import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    RESIZING,
    Decoding,
    ImageShape,
    Interpolation,
    Preprocessing,
)
from kilonet.images.transforms import Crop, TrainingCrop
from kilonet.network.layer_decay import parameter_depths
from kilonet.network.network import Network, Reference
from kilonet.optim import schedules
from kilonet.optim.optimizers import SGD, AnyOptimizer
from kilonet.optim.update import AVERAGE, UpdateOps

MAX_IMAGE_SIZE = 4096
DEFAULT_MICRO_BATCH = 32
VALIDATION_CROP_FRACTION = 0.875
# Binary places of a gradient in fixed point. The finer still leaves float16's range, which mixed precision trains in.
_COARSE_GRADIENT_BITS, _FINE_GRADIENT_BITS = 40, 46

Precision = Literal["auto", "bf16", "fp32"]
ImageSize = Annotated[Count, Field(le=MAX_IMAGE_SIZE)]

SECTIONS = (*KINDS, "distill", "fusion", "model_args", "val_sets")


def _for_each_colour(value: Any) -> Any:
    """Expands a number or a short list to three values, by repeating the last."""
    values = list(value) if isinstance(value, list | tuple) else [value]
    return values + values[-1:] * (3 - len(values))


def _not_a_decimal(value: Any) -> Any:
    """YAML reads the module names 1.1 and 1.10 as one number."""
    if isinstance(value, float):
        raise ValueError("should be in quotes if it is a module's name")
    return value


class Fusion(Section):
    """A switch for each pass of graph/passes/fusion. `fusion: true` or `fusion: false` sets them all."""

    activations: bool = True
    masks: bool = True
    backward_sums: bool = True
    pooling: bool = True
    shortcuts: bool = True
    prologues: bool = True
    statistics: bool = True
    stem: bool = True
    tokens: bool = True
    residuals: bool = True
    epilogues: bool = True
    biases: bool = True

    @model_validator(mode="before")
    @classmethod
    def _one_flag_for_all(cls, value: Any) -> Any:
        return dict.fromkeys(cls.model_fields, value) if isinstance(value, bool) else value

    @property
    def enabled(self) -> frozenset[str]:
        return frozenset(name for name, is_on in self if is_on)


class Recipe(Section):
    """The validated, immutable configuration of a training run: its model, images, optimiser and schedule.

    Each field is a key of a recipe's YAML file and of a KEY=VALUE override. It holds no data path and no number of
    ranks. `config.resolving` builds one from its sources, and every checkpoint stores one.
    """

    model: str | list[Any] | dict[str, Any]
    model_args: dict[str, JsonValue] = Field({})
    image_size: ImageSize = 224
    image_width: ImageSize | None = None
    channels: Annotated[Count, Field(le=3)] = 3
    start_size: ImageSize | None = None
    grow_epochs: Annotated[tuple[NonNegative, NonNegative], AfterValidator(ascending)] | None = None
    grow_step: Count = 32
    val_size: ImageSize | None = None
    val_resize: ImageSize | None = None
    val_flip: bool = False
    val_stretch: bool = False
    interpolation: Interpolation = "bilinear"
    decoding: Decoding = "viewer"
    mean: Annotated[tuple[Number, Number, Number], BeforeValidator(_for_each_colour)] = IMAGENET_MEAN
    std: Annotated[tuple[Positive, Positive, Positive], BeforeValidator(_for_each_colour)] = IMAGENET_STD
    holdout: Fraction = 0.0
    sampling: Literal["shuffle", "balanced"] = "shuffle"
    epochs: Count = 90
    max_batches: Count | None = None
    batch: Count = 256
    micro_batch: Count = DEFAULT_MICRO_BATCH
    seed: Annotated[Integer, Field(ge=0, lt=2**63)] = 0
    label_smoothing: Fraction = 0.0
    multi_label: bool = False
    loss: LossName = "model"
    bce_threshold: Fraction | None = None
    class_weights: ClassWeights = None
    distill: Distill = Distill()
    stochastic_depth: Fraction = 0.0
    blurpool: bool = False
    zero_init: bool = True
    ema_decay: Fraction = 0.0
    fit_classifier: bool = False
    freeze: Annotated[Reference | None, BeforeValidator(_not_a_decimal)] = None
    freeze_statistics: bool = False
    statistics_momentum: PositiveFraction | Literal["darknet"] = 0.1
    optimizer: AnyOptimizer = Field(SGD(), discriminator="name")
    schedule: AnySchedule = Field(schedules.CosineSchedule(), discriminator="name")
    augment: AnyAugment = Field(ResizedCrop(), discriminator="name")
    precision: Precision = "auto"
    reduce: Literal["exact", "fp32", "bf16"] = "exact"
    gradient_bits: Annotated[Integer, Field(ge=16, le=60)] | None = None
    fusion: Fusion = Fusion()
    max_bad_share: Fraction = 0.01
    log_every: Count = 20
    validate_every: Count = 1
    val_sets: ValidationSets = Field({})
    checkpoint_every: Count | None = None
    checkpoint_minutes: Positive | None = 10.0
    keep_checkpoints: Annotated[Count, Field(ge=2)] = 3
    callbacks: References = ()
    track: Trackers = ()

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, keys: Any) -> Any:
        """Fills in each section's default `name`, and lowers the default micro-batch to a smaller batch."""
        if not isinstance(keys, dict):
            return keys
        sections = (section for section in KINDS if isinstance(keys.get(section), dict))
        named = {section: {"name": next(iter(KINDS[section]))} | keys[section] for section in sections}
        is_small = keys.get("batch") in range(1, DEFAULT_MICRO_BATCH)
        return ({"micro_batch": keys["batch"]} if is_small else {}) | keys | named

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.batch % self.micro_batch:
            raise ValueError(f"micro_batch ({self.micro_batch}) must divide batch ({self.batch})")
        if self.val_resize is not None and self.val_resize < (self.val_size or self.image_size):
            least = f"val_size ({self.val_size})" if self.val_size else f"image_size ({self.image_size})"
            raise ValueError(f"val_resize ({self.val_resize}) must be at least {least}")
        if not self.is_square and (self.start_size or self.val_size):
            raise ValueError("start_size and val_size are for square images")
        if self.channels != 3 and self.augment.has_effects:
            raise ValueError(
                "rotation, RandAugment, TrivialAugment, colour jitter, lighting and erasing need 3 channels"
            )
        supports_any_shape = RESIZING[self.interpolation].crops_first and self.augment.supports_any_shape
        if not (supports_any_shape or (self.is_square and self.channels == 3)):
            raise ValueError("image_width and channels need interpolation: darknet and augment.name: darknet")
        return self

    def inactive_keys(self) -> Iterator[InactiveKey]:
        """Yields the keys that the values of other keys leave without effect, by their full paths."""
        if self.start_size is None:
            for key in ("grow_epochs", "grow_step"):
                yield InactiveKey(key, ("start_size",), "a start_size to grow from")
        if RESIZING[self.interpolation].crops_first:
            same = (self.preprocessing.image_size,)
            yield InactiveKey("val_resize", ("interpolation",), "interpolation=bilinear or bicubic", same)
        if self.is_square:
            yield InactiveKey("val_stretch", ("image_width",), "an image_width other than image_size", (True,))
        if self.max_batches:
            yield InactiveKey("epochs", ("max_batches",), "max_batches=none")
        if self.loss != "bce":
            yield InactiveKey("bce_threshold", ("loss",), "loss=bce")
        if self.distill.teacher and self.distill.weight == 1:
            for key in ("label_smoothing", "class_weights"):
                yield InactiveKey(key, ("distill.weight",), "a distill.weight below 1")
        if self.reduce != "exact":
            yield InactiveKey("gradient_bits", ("reduce",), "reduce=exact")
        if self.freeze_statistics:
            yield InactiveKey("statistics_momentum", ("freeze_statistics",), "freeze_statistics=false")
        if self.channels != 3:
            for key, neutral_values in self.augment.colour_keys.items():
                yield InactiveKey(f"augment.{key}", ("channels",), "channels=3", neutral_values)
        for section in (*KINDS, "distill"):
            for inactive in getattr(self, section).inactive_keys():
                causes = tuple(f"{section}.{cause}" for cause in inactive.causes)
                yield inactive._replace(key=f"{section}.{inactive.key}", causes=causes)

    def active_keys(self) -> dict[str, Any]:
        """The keys that have an effect, by their full paths, with plain values."""
        keys: dict[str, Any] = {}
        for key, value in self.model_dump(mode="json").items():
            if key in SECTIONS:
                keys |= {f"{key}.{name}": inner for name, inner in value.items()}
            else:
                keys[key] = value[: self.channels] if key in ("mean", "std") else value
        inactive = {entry.key for entry in self.inactive_keys()}
        return {key: value for key, value in keys.items() if key not in inactive}

    def as_stored(self) -> dict[str, Any]:
        """The recipe as a checkpoint and a run's config.yaml hold it: its active keys, and a format version."""
        return {VERSION_KEY: RECIPE_VERSION} | nested(self.active_keys())

    @property
    def is_square(self) -> bool:
        return self.image_width in (None, self.image_size)

    @property
    def has_own_loss(self) -> bool:
        return self.loss not in BUILT_IN_LOSSES

    @property
    def own_code(self) -> dict[str, tuple[str, ...]]:
        """The user's functions and classes that each key names."""
        custom = (self.augment.custom,) if self.augment.custom else ()
        return {"loss": (self.loss,) * self.has_own_loss, "augment.custom": custom, "callbacks": self.callbacks}

    @property
    def needs_weights(self) -> bool:
        """Whether the recipe makes sense only with pretrained weights."""
        return self.fit_classifier or self.freeze_statistics

    def steps_per_epoch(self, samples: int) -> int:
        """The whole batches in a data set. Balanced sampling repeats images, so it always fills at least one."""
        steps = samples // self.batch
        return max(steps, 1) if self.sampling == "balanced" else steps

    def total_steps(self, steps_per_epoch: int) -> int:
        return self.max_batches or self.epochs * steps_per_epoch

    def warmup_steps(self, steps_per_epoch: int) -> int:
        return self.schedule.warmup_steps(steps_per_epoch)

    def learning_rate(self, steps_per_epoch: int, step: int) -> float:
        """The learning rate of update `step`, counted from 1."""
        context = schedules.ScheduleContext(self.peak_lr, steps_per_epoch, self.total_steps(steps_per_epoch), self.seed)
        return self.schedule.lr(context, step)

    @property
    def peak_lr(self) -> float:
        return self.optimizer.peak_lr(self.batch)

    @property
    def state_kinds(self) -> tuple[str, ...]:
        """The kinds of training state that each parameter has: the optimiser's moments, and the EMA if any."""
        return (*self.optimizer.state_kinds, AVERAGE) if self.ema_decay else self.optimizer.state_kinds

    def initial_state(self, kind: str, weights: Mapping[str, HostArray]) -> dict[str, HostArray]:
        """One kind of training state for weights that start afresh. The EMA starts as the weights themselves."""
        if kind == AVERAGE:
            return dict(weights)
        value = np.float32(self.optimizer.initial_state.get(kind, 0))
        return {name: np.broadcast_to(value, values.shape) for name, values in weights.items()}

    def with_gradient_bits(self, classes: int) -> Self:
        """The recipe with `gradient_bits` filled in, as a run stores it."""
        return self.model_copy(update={"gradient_bits": self._gradient_bits(classes)})

    def gradient_scale(self, classes: int) -> float:
        """What a gradient is multiplied by to become fixed point."""
        return 2.0 ** self._gradient_bits(classes)

    def _gradient_bits(self, classes: int) -> int:
        if self.gradient_bits:
            return self.gradient_bits
        if self.loss == "bce" or (self.multi_label and self.loss == "model"):
            # A mean over the classes: the norm of an image's gradient in the logits is below 1 / sqrt(classes).
            return _FINE_GRADIENT_BITS + int(math.log2(classes) / 2)
        return _FINE_GRADIENT_BITS if self.optimizer.is_adaptive else _COARSE_GRADIENT_BITS

    def update_ops(self, layout: FlatLayout, network: Network) -> UpdateOps:
        """Builds the ops of one optimiser step over the network's flat buffers, which have that layout."""
        decay = self.optimizer.layer_decay
        update = UpdateOps(
            layout,
            self.state_kinds,
            exact=self.reduce == "exact",
            gradient_scale=self.gradient_scale(network.classes),
            decay_all=self.optimizer.decay_all,
            layer_scales={name: decay**depth for name, depth in parameter_depths(network).items()} if decay else {},
            statistics_momentum=self.momentum_of_statistics,
            ema_decay=self.ema_decay,
        )
        if self.optimizer.clip_norm:
            update.clip(self.optimizer.clip_norm)
        self.optimizer.emit(update)
        return update

    def size_in(self, epoch: int) -> int:
        """The side of the training images in an epoch, counted from 0, under progressive resizing."""
        first, last = self.grow_epochs or (0, self.epochs - 1)
        if self.start_size is None or epoch >= last:
            return self.image_size
        growth = (self.image_size - self.start_size) * (epoch - first) / (last - first) if epoch > first else 0
        increments = max(math.floor(growth / self.grow_step + 0.5), 0)
        return min(self.start_size + self.grow_step * increments, self.image_size)

    def steps_by_size(self, steps: range, steps_per_epoch: int) -> dict[int, range]:
        """Splits a range of updates, which count from 1, into one range for each image size."""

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
        """Batch norm's momentum, in PyTorch's sense, for a whole update."""
        if self.freeze_statistics:
            return 0.0
        if isinstance(self.statistics_momentum, str):
            return 1 - NAMED_STATISTICS_DECAYS[self.statistics_momentum] ** self.micro_batches
        return self.statistics_momentum

    @property
    def micro_batches(self) -> int:
        return self.batch // self.micro_batch

    def training_shape(self, size: int | None = None) -> ImageShape:
        """The H,W,C shape of training images of that size, which by default is the final and largest."""
        height = size or self.image_size
        width = height if self.start_size else self.image_width or height
        return height, width, self.channels

    @property
    def training_sides(self) -> str:
        """The training size for messages, such as "224 px" or "14 x 16 px"."""
        return " x ".join(map(str, dict.fromkeys(self.training_shape()[:2]))) + " px"

    @property
    def training_crop(self) -> TrainingCrop:
        return self.crop_at(self.image_size)

    def crop_at(self, size: int) -> TrainingCrop:
        """The training crop for images of that size."""
        is_bicubic = self.interpolation == "bicubic"
        return self.augment.crop(
            self.training_shape(size), self.image_size, self.mean, self.std, is_bicubic, self.decoding
        )

    @property
    def preprocessing(self) -> Preprocessing:
        """How images are prepared for validation and prediction."""
        size = self.val_size or self.image_size
        resize = self.val_resize or int(size / VALIDATION_CROP_FRACTION)
        return Preprocessing(
            image_size=size,
            resize=size if RESIZING[self.interpolation].crops_first else resize,
            mean=tuple(_for_each_colour(self.mean[: self.channels])),
            std=tuple(_for_each_colour(self.std[: self.channels])),
            interpolation=self.interpolation,
            width=None if self.is_square else self.image_width,
            channels=self.channels,
            flip=self.val_flip,
            stretch=self.val_stretch and not self.is_square,
            decoding=self.decoding,
        )

    @property
    def crops(self) -> tuple[Crop, Crop]:
        """The largest training crop and the validation crop, for which a run's loader needs room."""
        return self.training_crop, validation_crop(self.preprocessing)


def nested(keys: dict[str, Any]) -> dict[str, Any]:
    """Turns dotted keys into sections: {"optimizer.lr": 1} becomes {"optimizer": {"lr": 1}}."""
    content: dict[str, Any] = {}
    for key, value in keys.items():
        section, _, inner_key = key.partition(".")
        if inner_key:
            content.setdefault(section, {})[inner_key] = value
        else:
            content[key] = value
    return content
