"""Counter-based random numbers: each is a hash of where it is used, so no generator state exists to save."""

from enum import IntEnum
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

GOLDEN_GAMMA = 0x9E3779B97F4A7C15
_MASK = 2**64 - 1
_Bits = TypeVar("_Bits", int, NDArray[Any])


class Purpose(IntEnum):
    """What random numbers are used for. Each purpose gets an independent stream from the same seed."""

    SHUFFLE = 1
    AUGMENT = 2
    DROPOUT = 3
    LEARNING_RATE = 4
    HOLDOUT = 5
    MIX = 6
    BALANCE = 7


def derive(key: ArrayLike, counter: ArrayLike) -> NDArray[np.uint64]:
    """Output number `counter` of SplitMix64 (Steele et al. 2014) seeded with `key`. Arrays broadcast."""
    with np.errstate(over="ignore"):
        return np.asarray(splitmix(np.asarray(key, np.uint64), np.asarray(counter, np.uint64)))


def splitmix(key: _Bits, counter: _Bits) -> _Bits:
    """`derive` without its conversions. For the few numbers of one image, Python's integers are faster than NumPy."""
    bits = (key + (counter + 1) * GOLDEN_GAMMA) & _MASK
    bits = ((bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    bits = ((bits ^ (bits >> 27)) * 0x94D049BB133111EB) & _MASK
    mixed: _Bits = bits ^ (bits >> 31)
    return mixed


def sample_keys(seed: int, epoch: int, positions: ArrayLike, purpose: Purpose) -> NDArray[np.uint64]:
    """Returns one RNG key for each of those positions in an epoch."""
    return derive(derive(derive(seed, int(purpose)), epoch), positions)


def uniforms(key: int, count: int) -> list[float]:
    """Returns the first `count` uniform numbers in [0, 1) of a key's stream."""
    return [(splitmix(key, counter) >> 11) * 2.0**-53 for counter in range(count)]
