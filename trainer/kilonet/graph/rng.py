"""Counter-based random numbers: each is a hash of where it is used, so no generator state exists to save."""

from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike, NDArray

GOLDEN_GAMMA = 0x9E3779B97F4A7C15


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
        bits = np.asarray(key, np.uint64) + (np.asarray(counter, np.uint64) + np.uint64(1)) * np.uint64(GOLDEN_GAMMA)
        bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(bits ^ (bits >> np.uint64(31)))


def sample_keys(seed: int, epoch: int, positions: ArrayLike, purpose: Purpose) -> NDArray[np.uint64]:
    """Returns one RNG key for each of those positions in an epoch."""
    return derive(derive(derive(seed, int(purpose)), epoch), positions)


def uniforms(key: int, count: int) -> list[float]:
    """Returns the first `count` uniform numbers in [0, 1) of a key's stream."""
    numbers: list[float] = ((derive(key, np.arange(count)) >> np.uint64(11)) * 2.0**-53).tolist()
    return numbers
