"""What all launchers share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import singledispatch
from typing import NamedTuple

import numpy as np

from kilonet.backends.cuda.device import Argument, DeviceArray, Launch
from kilonet.backends.cuda.sources import Module
from kilonet.graph.ops import Op, Summing
from kilonet.graph.tensor import Storage, Tensor, ceil_div

# As in common.cuh.
WARP = 32
PACK = 8
BLOCK = 256

# Enough blocks to fill the largest GPU several times. Grids never follow the GPU at hand, so neither do the bits.
MAX_BLOCKS = 4096


class Divisor(NamedTuple):
    value: int
    multiplier: np.uint32
    shift: int

    @staticmethod
    def of(value: int) -> "Divisor":
        shift = 31 + (value - 1).bit_length()
        return Divisor(value, np.uint32(ceil_div(1 << shift, value)), shift)


@dataclass(frozen=True)
class Launcher:
    array: Callable[[Tensor], DeviceArray]
    scratch: Callable[[int], DeviceArray]  # float32 memory that an op may use until it ends
    storage: Storage
    has_real_sums: bool

    @property
    def is_bf16(self) -> bool:
        return self.storage.operand != self.storage.real

    def module(self, file: str, **defines: int) -> Module:
        types = ("OPERAND", "bf16" if self.is_bf16 else "float"), ("SUM", "float" if self.has_real_sums else "Fixed")
        return Module(file, (*types, *defines.items()))

    def launch(
        self,
        module: Module | str,
        kernel: str,
        grid: tuple[int, ...],
        *arguments: Argument | Tensor,
        threads: int = BLOCK,
        shared_bytes: int = 0,
    ) -> Launch:
        x, y, z = (*grid, 1, 1)[:3]
        resolved = tuple(self.array(argument) if isinstance(argument, Tensor) else argument for argument in arguments)
        compiled = self.module(module) if isinstance(module, str) else module
        return Launch(compiled, kernel, (x, y, z), threads, shared_bytes, resolved)

    def packs(self, tensor: Tensor) -> int:
        return self.storage.size(tensor) // PACK

    def stored_channels(self, tensor: Tensor) -> int:
        return self.storage.shape(tensor)[-1]


def adder(op: Summing) -> tuple[Tensor | None, tuple[float, float]]:
    """The arguments from which a kernel makes sums.cuh's Adder."""
    return op.overflow, (op.fixed_scale, op.limit)


def item_grid(items: int) -> tuple[int]:
    """For a kernel that loops with FOR_EACH_ITEM."""
    return (min(ceil_div(items, BLOCK), MAX_BLOCKS),)


def warp_grid(warps: int) -> tuple[int]:
    return (ceil_div(warps * WARP, BLOCK),)


@singledispatch
def launches(op: Op, launcher: Launcher) -> list[Launch]:
    raise TypeError(f"the CUDA backend has no {type(op).__name__}")
