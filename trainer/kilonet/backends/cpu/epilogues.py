"""Fused epilogues: work on a convolution's output that is done while each chunk of it is still in the cache."""

from collections.abc import Sequence
from dataclasses import dataclass

from kilonet.backends.base import Call
from kilonet.backends.cpu.batch_norm import backward_sums_of, moments_of
from kilonet.backends.cpu.binding import Binder
from kilonet.backends.cpu.channel_sums import ChannelSums
from kilonet.backends.cpu.compiling import compiled, loop_call
from kilonet.backends.cpu.row_operands import CHUNK, RowOperands, Stage
from kilonet.graph import ops
from kilonet.graph.tensor import HostArray, Tensor


@dataclass(frozen=True)
class Epilogue:
    """The `stages` that change a convolution's output in place, and the reductions that they add to."""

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
        return [call for stage in self.stages for call in stage(task, rows)]

    def finish(self) -> list[Call]:
        return [sums.finish() for sums in self.sums]

    def as_separate_pass(self) -> list[Call]:
        """Returns calls that apply the whole epilogue, after a convolution that was not partitioned by rows."""
        if not self.stages:
            return []
        return [self.binder.by_chunks(self.output.shape, self.on_rows), *self.finish()]


def after_forward(binder: Binder, op: ops.Conv) -> Epilogue:
    """The epilogue of a forward convolution: its bias and activation, then formulas or a batch norm's statistics."""
    operands = RowOperands(binder, op.y.channels)
    z = CHUNK + operands.vector(binder.array(op.bias)) if op.bias else CHUNK
    results = operands.results(op.activation.function(z), op.y, op.epilogue)
    results |= {op.pre_activation: z} if op.pre_activation else {}
    sums = [moments_of(binder, op.statistics, results[op.y])] if op.statistics else []
    read = [binder.matrix(tensor) for tensor in _whole_operands(op.epilogue, op.y)]
    return Epilogue(binder, binder.matrix(op.y), operands.stages(op.y, results, sums), sums, read)


def after_input_gradient(binder: Binder, op: ops.ConvBackwardInput, row_elements: int) -> Epilogue:
    """The epilogue of an input gradient: the addend, then formulas or an activation's gradient and batch norm's sums.

    A row of the GEMM is `row_elements` of dx: a pixel, or for a fully connected layer an image.
    """

    def matrix(tensor: Tensor) -> HostArray:
        return binder.array(tensor).reshape(-1, row_elements)

    dx, operands, stages, total = matrix(op.dx), RowOperands(binder, row_elements), list[Stage](), CHUNK
    if op.addend and op.addend_stride == 1:
        total += operands.matrix(op.addend)
    elif op.addend:
        sparse = binder.array(op.addend), op.addend_stride, op.dx.shape[1], op.dx.shape[2]
        stages.append(lambda task, rows: [loop_call(_add_strided, dx[rows], rows.start, *sparse)])
    result = total * operands.slope(op.activation_gradient, op.sums.x if op.sums else None)
    parts = enumerate((op.sums, op.shortcut_sums))
    sums = [backward_sums_of(binder, part, operands, result, slot) for slot, part in parts if part]
    stages += operands.stages(op.dx, operands.results(result, op.dx, op.epilogue), sums)
    read = [op.addend if op.addend_stride == 1 else None, op.activation_gradient.saved]
    read += (part.x for part in (op.sums, op.shortcut_sums) if part)
    read += _whole_operands(op.epilogue, op.dx)
    return Epilogue(binder, dx, stages, sums, [matrix(tensor) for tensor in read if tensor])


def _whole_operands(epilogue: ops.Epilogue | None, output: Tensor) -> list[Tensor]:
    return [operand for operand in epilogue.operands if operand.shape == output.shape] if epilogue else []


@compiled
def _add_strided(dx: HostArray, first_pixel: int, addend: HostArray, stride: int, height: int, width: int) -> None:
    for pixel in range(dx.shape[0]):
        line, x = divmod(first_pixel + pixel, width)
        image, y = divmod(line, height)
        if y % stride == 0 and x % stride == 0:
            values = addend[image, y // stride, x // stride]
            for c in range(dx.shape[1]):
                dx[pixel, c] += values[c]
