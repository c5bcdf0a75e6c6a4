"""Distributions of initial weights and biases."""

import math
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field

from kilonet.config.section import NonNegative, Number, Positive, Section
from kilonet.errors import InputError
from kilonet.graph.tensor import HostArray

Shape = tuple[int, ...]


class Fans(NamedTuple):
    """A weight's fan-in and fan-out: the inputs that feed one output, and the outputs that one input feeds."""

    fan_in: int
    fan_out: int

    @staticmethod
    def of(file_shape: Shape) -> "Fans":
        outputs, inputs, *kernel = *file_shape, 1, 1
        return Fans(inputs * math.prod(kernel), outputs * math.prod(kernel))


class HeNormal(Section):
    """Kaiming normal initialisation, with a standard deviation of sqrt(2 / fan) (He et al. 2015)."""

    name: Literal["he_normal"] = "he_normal"
    fan: Literal["in", "out"] = "in"

    def sample(self, fans: Fans, generator: np.random.Generator, shape: Shape) -> HostArray:
        std = math.sqrt(2 / (fans.fan_in if self.fan == "in" else fans.fan_out))
        return Normal(std=std).sample(fans, generator, shape)


class Normal(Section):
    name: Literal["normal"] = "normal"
    std: NonNegative
    mean: Number = 0.0

    def sample(self, fans: Fans, generator: np.random.Generator, shape: Shape) -> HostArray:
        return _shifted(generator.standard_normal(shape, np.float32) * np.float32(self.std), self.mean)


class TruncatedNormal(Section):
    """A normal distribution, of which only the values from `low` to `high` are drawn."""

    name: Literal["truncated_normal"] = "truncated_normal"
    std: Positive
    mean: Number = 0.0
    low: Number = -2.0
    high: Number = 2.0

    def sample(self, fans: Fans, generator: np.random.Generator, shape: Shape) -> HostArray:
        from scipy.special import ndtr, ndtri  # a quarter of a second, which most runs need not spend

        low, high = ndtr((np.array([self.low, self.high]) - self.mean) / self.std)
        values = self.mean + self.std * ndtri(low + (high - low) * generator.random(shape))
        return np.array(np.clip(values, self.low, self.high), np.float32)


class Uniform(Section):
    """Uniform within `scale` of the mean. The default scale is gain / sqrt(fan_in), as in PyTorch with a gain of 1."""

    name: Literal["uniform"] = "uniform"
    scale: NonNegative | None = None
    gain: NonNegative = 1.0
    mean: Number = 0.0

    def sample(self, fans: Fans, generator: np.random.Generator, shape: Shape) -> HostArray:
        scale = self.gain / math.sqrt(fans.fan_in) if self.scale is None else self.scale
        return _shifted((2 * generator.random(shape, np.float32) - 1) * np.float32(scale), self.mean)


class Constant(Section):
    name: Literal["constant"] = "constant"
    value: Number = 0.0

    def sample(self, fans: Fans, generator: np.random.Generator, shape: Shape) -> HostArray:
        return np.full(shape, self.value, np.float32)


class Given(Section):
    """An array from a model's Python file. A stored graph leaves it out, as the checkpoint holds the tensor."""

    name: Literal["given"] = "given"
    values: Any = Field(None, exclude=True, repr=False)

    def sample(self, fans: Fans, generator: np.random.Generator, shape: Shape) -> HostArray:
        if np.shape(self.values) != shape or self.values is None:
            raise InputError("its initial values are in the model's Python file; give that file as the model")
        return np.array(self.values, np.float32)


Initializer = Annotated[HeNormal | Normal | TruncatedNormal | Uniform | Constant | Given, Field(discriminator="name")]


def _shifted(values: HostArray, mean: float) -> HostArray:
    return np.asarray(values + np.float32(mean) if mean else values)
