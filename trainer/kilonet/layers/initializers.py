"""Distributions of initial weights and biases."""

import math
from functools import partial
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field

from kilonet.config.section import NonNegative, Number, Section
from kilonet.graph.tensor import HostArray
from kilonet.layers.base import Sampler


class Fans(NamedTuple):
    """A weight's fan-in and fan-out: the inputs that feed one output, and the outputs that one input feeds."""

    fan_in: int
    fan_out: int


class HeNormal(Section):
    """Kaiming normal initialisation, with a standard deviation of sqrt(2 / fan) (He et al. 2015)."""

    name: Literal["he_normal"] = "he_normal"
    fan: Literal["in", "out"] = "in"

    def sampler(self, fans: Fans) -> Sampler:
        return partial(_normal, math.sqrt(2 / (fans.fan_in if self.fan == "in" else fans.fan_out)))


class Normal(Section):
    name: Literal["normal"] = "normal"
    std: NonNegative

    def sampler(self, fans: Fans) -> Sampler:
        return partial(_normal, self.std)


class Uniform(Section):
    """Uniform between -scale and scale. The default scale is gain / sqrt(fan_in), as in PyTorch with a gain of 1."""

    name: Literal["uniform"] = "uniform"
    scale: NonNegative | None = None
    gain: NonNegative = 1.0

    def sampler(self, fans: Fans) -> Sampler:
        return partial(_uniform, self.gain / math.sqrt(fans.fan_in) if self.scale is None else self.scale)


class Constant(Section):
    name: Literal["constant"] = "constant"
    value: Number = 0.0

    def sampler(self, fans: Fans) -> Sampler:
        return filled(self.value)


Initializer = Annotated[HeNormal | Normal | Uniform | Constant, Field(discriminator="name")]


def filled(value: float) -> Sampler:
    """A sampler that gives every element the same value."""
    return lambda generator, shape: np.full(shape, value, np.float32)


def _normal(std: float, generator: np.random.Generator, shape: tuple[int, ...]) -> HostArray:
    return generator.standard_normal(shape, np.float32) * np.float32(std)


def _uniform(scale: float, generator: np.random.Generator, shape: tuple[int, ...]) -> HostArray:
    return (2 * generator.random(shape, np.float32) - 1) * np.float32(scale)
