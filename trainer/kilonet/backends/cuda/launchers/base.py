"""The registry of launchers, and their helpers for modules, grids and common kernel arguments."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import singledispatch
from typing import NamedTuple

import numpy as np

from kilonet.backends.cuda.launch import Argument, Launch, fields_of
from kilonet.backends.cuda.launchers.tiles import TensorCoreTile
from kilonet.backends.cuda.sources import Module
from kilonet.backends.target import bytes_moved
from kilonet.graph import ops
from kilonet.graph.ops import AccumulatingOp, Op
from kilonet.graph.parameters import OVERFLOW
from kilonet.graph.tensor import DType, MemorySpace, Storage, Tensor, ceil_div

# As in common.cuh.
WARP = 32
VEC_SIZE = 8
BLOCK = 256

# Enough blocks to fill the largest GPU several times. A grid never depends on the GPU, so results do not either.
MAX_BLOCKS = 4096

# The GradAccumulator struct where nothing is accumulated.
NO_ACCUMULATOR = None, 0.0, 0.0


class FastDivmod(NamedTuple):
    """The struct of common.cuh that divides by a constant with a multiplication and a shift."""

    value: int
    multiplier: np.uint32
    shift: int

    @staticmethod
    def of(value: int) -> "FastDivmod":
        shift = 31 + (value - 1).bit_length()
        return FastDivmod(value, np.uint32(ceil_div(1 << shift, value)), shift)


@dataclass(frozen=True)
class Launcher:
    """Builds launches for one choice of dtypes, and optionally of GEMM tiles."""

    storage: Storage
    has_float_gradients: bool = False  # whether the gradient buffer is float32 and not fixed point
    tiles: Mapping[Op, TensorCoreTile] = field(default_factory=dict)  # override those that the GEMMs' shapes select

    @property
    def is_bf16(self) -> bool:
        return self.storage.operand != self.storage.floating

    def module(self, file: str, **defines: int | str) -> Module:
        types = {
            "OPERAND": "bf16" if self.is_bf16 else "float",
            "GRAD_TYPE": "float" if self.has_float_gradients else "Fixed",
        }
        return Module.of(file, types | defines)

    def launch(
        self,
        module: Module | str,
        kernel: str,
        grid: tuple[int, ...],
        *arguments: Argument,
        threads: int = BLOCK,
        shared_bytes: int = 0,
        moved: Mapping[Tensor, int] | None = None,
        flops: int = 0,
    ) -> Launch:
        """Builds a launch, and counts its memory traffic.

        Each tensor among the arguments counts as read or written once, in full, unless `moved` gives its bytes.
        """
        x, y, z = (*grid, 1, 1)[:3]
        compiled = self.module(module) if isinstance(module, str) else module
        tensors = (value for value in fields_of(arguments) if isinstance(value, Tensor))
        total = sum({**bytes_moved(self.storage, tensors), **(moved or {})}.values())
        return Launch(compiled, kernel, (x, y, z), threads, shared_bytes, arguments, total, flops)

    def vecs(self, tensor: Tensor) -> int:
        return self.storage.size(tensor) // VEC_SIZE

    def stored_channels(self, tensor: Tensor) -> int:
        return self.storage.shape(tensor)[-1]

    def normalization(self, norm: ops.Normalization | None) -> Argument:
        """Returns the Normalization struct of normalization.cuh, with null pointers if there is no batch norm."""
        if norm is None:
            return None, None, None, 0
        return norm.moments, norm.scale, norm.bias, self.stored_channels(norm.scale)

    def image_scale(self, factors: Tensor | None, scaled: Tensor) -> Argument:
        """Returns the ImageScale struct of normalization.cuh, for an activation of `scaled`'s shape."""
        return factors, FastDivmod.of(self.storage.size(scaled) // scaled.shape[0])

    def activation_gradient(self, part: ops.ActivationGradient) -> Argument:
        """Returns the ActivationGradient struct of activation_gradient.cuh."""
        return part.saved, part.signs, self.normalization(part.norm)


def scratch(size: int, name: str = "scratch", dtype: DType = DType.FLOAT) -> Tensor:
    """Returns a workspace tensor. All with one name alias the same memory, so an op may use only one of each name."""
    return Tensor(name, (size,), dtype, MemorySpace.SCRATCH, channel_axes=())


def gradient(tensor: Tensor | None) -> Argument:
    """Returns the Gradient struct of gradient_buffer.cuh, with null pointers if there is no tensor."""
    return (tensor, None) if tensor and tensor.dtype is DType.FIXED_POINT else (None, tensor)


def grad_accumulator(op: AccumulatingOp) -> Argument:
    """Returns the GradAccumulator struct of gradient_buffer.cuh."""
    return op.overflow, op.fixed_scale, op.limit


def share_a_gradient(first: Op, second: Op) -> bool:
    """Returns whether both ops add to one parameter's gradient, which two blocks of one launch must not do."""
    names = [{y.name for y in op.outputs() if y.space is MemorySpace.GRADIENTS} for op in (first, second)]
    return bool(names[0] & names[1] - {OVERFLOW.name})


def item_grid(items: int) -> tuple[int]:
    """Returns the grid for a kernel that covers `items` with GRID_STRIDE_LOOP."""
    return (min(ceil_div(items, BLOCK), MAX_BLOCKS),)


def warp_grid(warps: int) -> tuple[int]:
    """Returns a grid with at least that many warps, for a kernel that gives each warp one task."""
    return (ceil_div(warps * WARP, BLOCK),)


@singledispatch
def launches(op: Op, launcher: Launcher) -> list[Launch]:
    """Returns an op's launches. Each op type registers its own function with `@launches.register`."""
    raise TypeError(f"the CUDA backend has no {type(op).__name__}")
