"""Fused epilogues: work on a convolution's output that is done while each chunk of it is still in the cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.batch_norm import ChannelSums, backward_sums_of, gated, moments_of
from kilonet.backends.cpu.binding import Binder
from kilonet.backends.cpu.compiling import compiled
from kilonet.graph import ops
from kilonet.graph.tensor import HostArray, Tensor

Stage = Callable[[slice], Call]


@dataclass(frozen=True)
class Epilogue:
    """The elementwise `stages` that change a convolution's output in place, and the reductions that then read it."""

    binder: Binder
    output: HostArray  # pixels by channels
    stages: Sequence[Stage] = ()
    sums: Sequence[ChannelSums] = ()
    operands: Sequence[HostArray] = ()  # the other arrays that it reads, which have the same rows

    def reads(self, rows: slice) -> list[HostArray]:
        """Those rows of the other arrays that the epilogue reads, for the GEMM to prefetch."""
        return [operand[rows] for operand in self.operands]

    def on_rows(self, task: int, rows: slice) -> list[Call]:
        """Returns the calls that apply the epilogue to rows that the GEMM has finished."""
        reducing = [call for sums in self.sums for call in sums.on_rows(task, rows, self.output[rows])]
        return [stage(rows) for stage in self.stages] + reducing

    def finish(self) -> list[Call]:
        return [sums.finish() for sums in self.sums]

    def as_separate_pass(self) -> list[Call]:
        """Returns calls that apply the whole epilogue, after a convolution that was not partitioned by rows."""
        if not (self.stages or self.sums):
            return []
        return [self.binder.by_chunks(self.output.shape, self.on_rows), *self.finish()]


def after_forward(binder: Binder, op: ops.Conv) -> Epilogue:
    """The epilogue of a forward convolution: its bias, its activation and the next batch norm's statistics."""
    y, stages = binder.matrix(op.y), list[Stage]()
    if op.bias is not None or op.slopes != ops.LINEAR:
        bias = np.zeros(op.y.channels, binder.float_type) if op.bias is None else binder.array(op.bias)
        stages.append(lambda rows: partial(_add_bias_and_activate, y[rows], bias, *binder.scalars(op.slopes)))
    return Epilogue(binder, y, stages, [moments_of(binder, op.statistics)] if op.statistics else [])


def after_input_gradient(binder: Binder, op: ops.ConvBackwardInput, row_elements: int) -> Epilogue:
    """The epilogue of an input gradient: the addend, the activation mask and batch norm's backward sums.

    A row of the GEMM is `row_elements` of dx: a pixel, or for a fully connected layer an image.
    """

    def matrix(tensor: Tensor) -> HostArray:
        return binder.array(tensor).reshape(-1, row_elements)

    dx, stages = matrix(op.dx), list[Stage]()
    if op.addend and op.addend_stride == 1:
        addend = matrix(op.addend)
        stages.append(lambda rows: partial(_add, dx[rows], addend[rows]))
    elif op.addend:
        sparse = binder.array(op.addend), op.addend_stride, op.dx.shape[1], op.dx.shape[2]
        stages.append(lambda rows: partial(_add_strided, dx[rows], rows.start, *sparse))
    if op.gate is not ops.OPEN:
        stages.append(lambda rows: gated(binder, op.gate, op.sums.x if op.sums else None, rows, dx[rows]))
    sums = [backward_sums_of(binder, part, slot) for slot, part in enumerate((op.sums, op.shortcut_sums)) if part]
    read = [op.addend if op.addend_stride == 1 else None, op.gate.y]
    read += (part.x for part in (op.sums, op.shortcut_sums) if part)
    return Epilogue(binder, dx, stages, sums, [matrix(tensor) for tensor in read if tensor])


@compiled
def _add_bias_and_activate(y: HostArray, bias: HostArray, above: float, below: float) -> None:
    for pixel in range(y.shape[0]):
        for c in range(y.shape[1]):
            value = y[pixel, c] + bias[c]
            y[pixel, c] = value * (above if value > 0 else below)


@compiled
def _add(dx: HostArray, addend: HostArray) -> None:
    for pixel in range(dx.shape[0]):
        for c in range(dx.shape[1]):
            dx[pixel, c] += addend[pixel, c]


@compiled
def _add_strided(dx: HostArray, first_pixel: int, addend: HostArray, stride: int, height: int, width: int) -> None:
    for pixel in range(dx.shape[0]):
        line, x = divmod(first_pixel + pixel, width)
        image, y = divmod(line, height)
        if y % stride == 0 and x % stride == 0:
            values = addend[image, y // stride, x // stride]
            for c in range(dx.shape[1]):
                dx[pixel, c] += values[c]
