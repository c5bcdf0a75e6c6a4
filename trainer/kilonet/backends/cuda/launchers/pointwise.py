"""Launchers for pointwise.cu and pointwise_sum.cu."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kilonet.backends.cuda.codegen import pointwise_source
from kilonet.backends.cuda.launch import Argument, Launch
from kilonet.backends.cuda.launchers.base import (
    BLOCK,
    VEC_SIZE,
    WARP,
    FastDivmod,
    Launcher,
    grad_accumulator,
    gradient,
    item_grid,
    launches,
)
from kilonet.backends.cuda.launchers.reductions import SLOT_BYTES, STAGE_ONE_BLOCKS, Partials, stage_two
from kilonet.backends.cuda.sources import Module
from kilonet.graph import ops
from kilonet.graph.ops.pointwise import compacted
from kilonet.graph.tensor import DType, MemorySpace, Tensor, ceil_div, round_up

# A thread of a sum takes at least this many Vecs, as a shorter part would cost more in its partial sums.
_MIN_THREAD_ROWS = 8

_UNUSED_INPUT = None, None, (0, 0, 0, 0)
_UNUSED_MASK = 0, np.uint32(0)


class _Extents(NamedTuple):
    """The struct of pointwise.cuh that numbers the Vecs of a shape."""

    size: int
    height: FastDivmod
    width: FastDivmod
    vecs: FastDivmod

    @staticmethod
    def of(shape: Sequence[int]) -> "_Extents":
        images, height, width, channels = shape
        vecs = ceil_div(channels, VEC_SIZE)
        return _Extents(images * height * width * vecs, *map(FastDivmod.of, (height, width, vecs)))


@launches.register
def _pointwise(op: ops.Pointwise, launcher: Launcher) -> list[Launch]:
    module, expression = _compiled(launcher, "pointwise.cu", op, op.y.nhwc)
    extents = _Extents.of(op.y.nhwc)
    return [launcher.launch(module, "pointwise", item_grid(extents.size), expression, _pointers(op.y), extents)]


@launches.register
def _sum(op: ops.PointwiseSum, launcher: Launcher) -> list[Launch]:
    shape = op.shape
    module, expression = _compiled(launcher, "pointwise_sum.cu", op, shape)
    kept = _Extents.of(op.y.nhwc)
    summed = _Extents.of([whole // own for whole, own in zip(shape, op.y.nhwc, strict=True)])
    sums_channels = op.y.channels < shape[-1]
    # With channels summed, it is consecutive rows that are contiguous. Two in a warp fill a 32-byte sector.
    lanes = min(1 << (kept.size - 1).bit_length(), WARP // 2 if sums_channels else WARP)
    blocks_across, thread_rows = ceil_div(kept.size, lanes), BLOCK // lanes
    part_rows = ceil_div(summed.size, ceil_div(STAGE_ONE_BLOCKS, blocks_across))
    part_rows = round_up(part_rows, thread_rows * _MIN_THREAD_ROWS)
    parts = ceil_div(summed.size, part_rows)
    partials = Partials.of(int(parts > 1), parts, kept.size * VEC_SIZE, part_rows)

    is_gradient = op.y.space is MemorySpace.GRADIENTS
    y = (None, None) if is_gradient else _pointers(op.y), gradient(op.y if is_gradient else None), grad_accumulator(op)
    arguments = expression, y, partials, kept, summed, lanes, int(sums_channels)
    grid, moved = (blocks_across, parts), {op.y: 0} if parts > 1 else None
    first = launcher.launch(module, "pointwise_sum", grid, *arguments, shared_bytes=SLOT_BYTES, moved=moved)
    return [first, stage_two(launcher, module, "pointwise_sum_finish", partials, y, sums=1)] if parts > 1 else [first]


def _compiled(
    launcher: Launcher, file: str, op: ops.Pointwise | ops.PointwiseSum, shape: tuple[int, ...]
) -> tuple[Module, Argument]:
    """Returns the module for the op's expression, and the Expression struct that evaluates it over `shape`."""
    expression, operands = compacted(op.expression, op.operands)
    body, constants, masks = pointwise_source(expression)
    float_inputs = sum(1 << index for index, operand in enumerate(operands) if operand.dtype is DType.FLOAT)
    counts = {"INPUTS": len(operands), "CONSTANTS": len(constants), "MASKS": len(masks)}
    module = launcher.module(file, EXPRESSION=body, FLOAT_INPUTS=float_inputs if launcher.is_bf16 else 0, **counts)
    inputs = (_input(launcher, operand) for operand in operands)
    return module, (*inputs, _UNUSED_INPUT, *constants, 0.0, *masks, _UNUSED_MASK, op.keys, *shape[2:])


def _input(launcher: Launcher, tensor: Tensor) -> Argument:
    """Returns the Input struct. In float32 every input counts as Operands, so that more modules are shared."""
    stored = (1, 1, 1, *launcher.storage.shape(tensor))[-4:]
    assert stored[-1] % VEC_SIZE == 0, f"{tensor.name} has no padded channels"
    steps = *(math.prod(stored[axis + 1 :]) for axis in range(3)), VEC_SIZE
    strides = tuple(step if extent > 1 else 0 for step, extent in zip(steps, tensor.nhwc, strict=True))
    return *(_pointers(tensor) if launcher.is_bf16 else (tensor, None)), strides


def _pointers(tensor: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Returns a pointer to Operands and one to floats, of which the wrong one is null."""
    return (None, tensor) if tensor.dtype is DType.FLOAT else (tensor, None)
