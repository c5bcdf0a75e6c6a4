"""The sections of a recipe."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from kilonet.section import Count, NonNegative, Number, Positive, Section, Share, Whole

UpToOne = Annotated[Positive, Field(le=1)]
Chance = Annotated[NonNegative, Field(le=1)]
Factor = Annotated[Number, Field(ge=0.001, le=1000)]


def ascending(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("should give the lower bound first")
    return bounds


class Optimizer(Section):
    name: Literal["sgd", "lars", "adamw", "lamb"] = "sgd"
    lr: NonNegative = 0.1
    base_batch: Count | None = None
    momentum: Share = 0.9
    nesterov: bool = False
    weight_decay: NonNegative = 1e-4
    decay_all: bool = False
    clip_norm: Positive | None = None
    trust: Positive = 0.001
    betas: tuple[Share, Share] = (0.9, 0.999)
    epsilon: Positive | None = None


class Schedule(Section):
    name: Literal["constant", "step", "polynomial", "cosine", "triangular", "darknet"] = "cosine"
    warmup_epochs: NonNegative = 0.0
    warmup_start: Chance | None = None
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
    crop_scale: Annotated[tuple[UpToOne, UpToOne], AfterValidator(ascending)] = (0.08, 1.0)
    crop_ratio: Annotated[tuple[Positive, Positive], AfterValidator(ascending)] = (3 / 4, 4 / 3)
    flip: bool = True
    reduced_decoding: bool = True
    min_crop: Count | None = None
    max_crop: Count | None = None
    angle: Number = 0.0
    aspect: Factor = 1.0
    hue: Annotated[Number, Field(ge=-1, le=1)] = 0.0
    saturation: Factor = 1.0
    exposure: Factor = 1.0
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
