"""Passes over the gradient ops."""

from dataclasses import replace

from kilonet.graph import ops
from kilonet.graph.passes.fusion.eligibility import reads_by_channel
from kilonet.graph.passes.fusion.sequence import OpSequence
from kilonet.graph.tensor import DType, Tensor, ceil_div


def shrink_masks(sequence: OpSequence) -> None:
    """Batch norm's backward reads x anyway, so it can find y's signs again. After a residual they are kept as bits."""
    for norm in sequence.each(ops.BatchNorm):
        gated = [op for op in sequence.readers(norm.y) if isinstance(op, ops.NormBackward) and op.gate.y is norm.y]
        if not gated:
            continue
        if norm.residual is None:
            gate = ops.Gate(norm.slopes, norm=norm.normalization())
        else:
            shape = (norm.y.pixels, ceil_div(norm.y.channels, 8))
            signs = Tensor(f"{norm.y.name}.signs", shape, DType.BYTE, channel_axes=())
            gate = ops.Gate(norm.slopes, signs=signs)
            sequence.replace(norm, replace(norm, signs=signs))
        for op in gated:
            sequence.replace(op, replace(op, gate=gate))


def sum_in_input_gradients(sequence: OpSequence) -> None:
    """A convolution's input gradient applies the mask before it stores, and takes batch norm's sums on the way."""
    for conv in sequence.each(ops.ConvBackwardInput):
        if conv.shape.groups > 1:
            continue
        match sequence.readers(conv.dx):
            case [ops.ActivateBackward(slopes=slopes) as activation]:
                sequence.remove(activation)
                sequence.replace(conv, replace(conv, dx=activation.dx, gate=ops.Gate(slopes, activation.y)))
            case [ops.BatchNormBackwardSums() as sums, ops.BatchNormBackwardInput() as gradient]:
                if reads_by_channel(conv.dx, conv.weight, conv.shape):
                    _take_sums(sequence, conv, sums, gradient)


def _take_sums(
    sequence: OpSequence,
    conv: ops.ConvBackwardInput,
    sums: ops.BatchNormBackwardSums,
    gradient: ops.BatchNormBackwardInput,
) -> None:
    # The masked gradient is the residual's too, so that needs no copy.
    masked = gradient.dresidual or conv.dx
    sequence.remove(sums)
    sequence.replace(gradient, replace(gradient, dy=masked, dresidual=None, gate=ops.OPEN))
    readers = sequence.readers(masked)
    shortcut = next((op for op in readers if isinstance(op, ops.BatchNormBackwardSums) and op.gate is ops.OPEN), None)
    if shortcut:
        sequence.remove(shortcut)
    own = replace(sums, dy=masked, gate=ops.OPEN)
    sequence.replace(conv, replace(conv, dx=masked, gate=sums.gate, sums=own, shortcut_sums=shortcut))


def unpool_in_batch_norm(sequence: OpSequence) -> None:
    """Max pooling's input gradient is mostly zeros, so batch norm's backward gathers it from the pooled one."""
    for pool in sequence.each(ops.MaxPoolBackward):
        match sequence.readers(pool.dx):
            case [ops.BatchNormBackwardSums() as sums, ops.BatchNormBackwardInput() as gradient]:
                unpooling = ops.Unpooling(pool.argmax, pool.window)
                sequence.remove(pool)
                sequence.replace(sums, replace(sums, dy=pool.dy, unpooling=unpooling))
                sequence.replace(gradient, replace(gradient, dy=pool.dy, unpooling=unpooling))


def slim_shortcuts(sequence: OpSequence) -> None:
    """For a shortcut with a convolution and a batch norm of its own."""
    for conv in sequence.each(ops.ConvBackwardInput):
        _leave_out_zeros(sequence, conv)
    for gradient in sequence.each(ops.BatchNormBackwardInput):
        _share_reading(sequence, gradient)


def _leave_out_zeros(sequence: OpSequence, conv: ops.ConvBackwardInput) -> None:
    """A strided 1x1 convolution sends a gradient to few pixels. As another's addend, only those are stored."""
    stride, pad, _ = conv.shape
    if stride == 1 or pad or conv.weight.shape[1:3] != (1, 1) or conv.addend or conv.sums or conv.gate is not ops.OPEN:
        return
    match sequence.readers(conv.dx):
        case [ops.ConvBackwardInput() as reader] if reader.dy is not conv.dx:
            if reads_by_channel(reader.dx, reader.weight, reader.shape):
                dense = Tensor(conv.dx.name, (*conv.dy.shape[:3], conv.dx.channels))
                sequence.replace(conv, replace(conv, dx=dense, shape=conv.shape._replace(stride=1)))
                sequence.replace(reader, replace(reader, addend=dense, addend_stride=stride))


def _share_reading(sequence: OpSequence, first: ops.BatchNormBackwardInput) -> None:
    def is_plain(op: ops.BatchNormBackwardInput) -> bool:
        return op.gate is ops.OPEN and not (op.unpooling or op.dresidual or op.shortcut)

    for second in sequence.readers(first.dy):
        if isinstance(second, ops.BatchNormBackwardInput) and is_plain(first) and is_plain(second):
            summing = sequence.writer(second.means)
            if summing and sequence.place(summing) < sequence.place(first) < sequence.place(second):
                sequence.remove(second)
                sequence.replace(first, replace(first, shortcut=second))
                return
