"""Fused epilogues: work on a convolution's output that is done while each chunk of it is still in the cache."""

from collections.abc import Sequence
from dataclasses import dataclass

from kilonet.backends.base import Call
from kilonet.backends.cpu.batch_norm import backward_sums_of, moments_of
from kilonet.backends.cpu.binding import Binder
from kilonet.backends.cpu.channel_sums import ChannelSums
from kilonet.backends.cpu.expression_loop import ExpressionLoop
from kilonet.backends.cpu.row_operands import CHUNK, RowOperands, Stage
from kilonet.graph import ops
from kilonet.graph.expressions import variable
from kilonet.graph.tensor import HostArray, Tensor, ceil_div

_ADD = ExpressionLoop([variable(0) + variable(1)], 2)


@dataclass(frozen=True)
class Epilogue:
    """The `stages` that turn chunks of a convolution's sums into its output, and the reductions that they add to.

    A chunk is those rows of the output itself, or their `float_chunk`.
    """

    binder: Binder
    output: HostArray  # pixels by channels
    stages: Sequence[Stage] = ()
    sums: Sequence[ChannelSums] = ()
    operands: Sequence[HostArray] = ()  # the other arrays that it reads, which have the same rows

    def touches(self, rows: slice, chunk: HostArray) -> list[HostArray]:
        """Those rows of the arrays that the epilogue uses beside its chunk, for the GEMM to prefetch."""
        arrays = self.operands if chunk.dtype == self.output.dtype else (*self.operands, self.output)
        return [array[rows] for array in arrays]

    def on_rows(self, task: int, rows: slice, chunk: HostArray) -> list[Call]:
        """Returns the calls that apply the epilogue to rows that the GEMM has finished."""
        return [call for stage in self.stages for call in stage(task, rows, chunk)]

    def finish(self) -> list[Call]:
        return [sums.finish() for sums in self.sums]

    def as_separate_pass(self, whole: HostArray) -> list[Call]:
        """Returns calls that apply the whole epilogue, after a convolution that was not partitioned by rows."""
        if not self.stages:
            return []
        applying = self.binder.by_chunks(whole.shape, lambda task, rows: self.on_rows(task, rows, whole[rows]))
        return [applying, *self.finish()]


def only_storing(binder: Binder, y: Tensor) -> Epilogue:
    return Epilogue(binder, binder.matrix(y), RowOperands(binder, y.channels).stages(y, {y: CHUNK}))


def after_forward(binder: Binder, op: ops.Conv) -> Epilogue:
    """The epilogue of a forward convolution: its bias and activation, then formulas or a batch norm's statistics."""
    operands = RowOperands(binder, op.y.channels)
    z = CHUNK + operands.vector(binder.array(op.bias)) if op.bias else CHUNK
    results = operands.results(operands.as_operand(op.activation.function(z)), op.y, op.epilogue)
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
        stages.append(_adding_strided(binder.array(op.addend), op.addend_stride, *op.dx.shape[1:3]))
    result = operands.as_operand(total * operands.slope(op.activation_gradient, op.sums.x if op.sums else None))
    parts = enumerate((op.sums, op.shortcut_sums))
    sums = [backward_sums_of(binder, part, operands, result, slot) for slot, part in parts if part]
    stages += operands.stages(op.dx, operands.results(result, op.dx, op.epilogue), sums)
    read = [op.addend if op.addend_stride == 1 else None, op.activation_gradient.saved]
    read += (part.x for part in (op.sums, op.shortcut_sums) if part)
    read += _whole_operands(op.epilogue, op.dx)
    return Epilogue(binder, dx, stages, sums, [matrix(tensor) for tensor in read if tensor])


def _whole_operands(epilogue: ops.Epilogue | None, output: Tensor) -> list[Tensor]:
    return [operand for operand in epilogue.operands if operand.shape == output.shape] if epilogue else []


def _adding_strided(addend: HostArray, stride: int, height: int, width: int) -> Stage:
    """The stage that adds an addend with one pixel for every `stride` of the chunk's, a row of an image at a time."""

    def calls_for(task: int, rows: slice, chunk: HostArray) -> list[Call]:
        calls = []
        for line in range(rows.start // width, ceil_div(rows.stop, width)):
            (image, y), start = divmod(line, height), line * width - rows.start
            first, end = (ceil_div(x, stride) for x in (max(-start, 0), min(len(chunk) - start, width)))
            if y % stride == 0 and first < end:
                pixels = chunk[start + first * stride :: stride][: end - first]
                calls.append(_ADD.call([pixels, addend[image, y // stride, first:end]], [pixels]))
        return calls

    return calls_for
