"""Fusion passes over the backward ops."""

from dataclasses import replace

from kilonet.graph import ops
from kilonet.graph.passes.fusion.eligibility import has_channel_columns
from kilonet.graph.passes.fusion.sequence import OpSequence
from kilonet.graph.tensor import DType, Tensor, ceil_div


def shrink_activation_masks(sequence: OpSequence) -> None:
    """Stops backward from reading a batch norm's output just for the activation mask.

    Backward reads x anyway, so it can recompute y's signs. After a residual it cannot, and they are stored as bits.
    """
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


def fuse_into_input_gradients(sequence: OpSequence) -> None:
    """Fuses the activation mask and batch norm's backward sums into the epilogue of a convolution's input gradient."""
    for conv in sequence.each(ops.ConvBackwardInput):
        if conv.shape.groups > 1:
            continue
        match sequence.readers(conv.dx):
            case [ops.ActivateBackward(slopes=slopes) as activation]:
                sequence.remove(activation)
                sequence.replace(conv, replace(conv, dx=activation.dx, gate=ops.Gate(slopes, activation.y)))
            case [ops.BatchNormBackwardSums() as sums, ops.BatchNormBackwardInput() as gradient]:
                if has_channel_columns(conv.dx, conv.weight, conv.shape):
                    _fuse_backward_sums(sequence, conv, sums, gradient)


def _fuse_backward_sums(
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
    fused_sums = replace(sums, dy=masked, gate=ops.OPEN)
    sequence.replace(conv, replace(conv, dx=masked, gate=sums.gate, sums=fused_sums, shortcut_sums=shortcut))


def unpool_in_batch_norm(sequence: OpSequence) -> None:
    """Makes batch norm's backward gather its dy from the pooled gradient, as max pooling's dx is mostly zeros."""
    for pool in sequence.each(ops.MaxPoolBackward):
        match sequence.readers(pool.dx):
            case [ops.BatchNormBackwardSums() as sums, ops.BatchNormBackwardInput() as gradient]:
                unpooling = ops.Unpooling(pool.argmax, pool.window)
                sequence.remove(pool)
                sequence.replace(sums, replace(sums, dy=pool.dy, unpooling=unpooling))
                sequence.replace(gradient, replace(gradient, dy=pool.dy, unpooling=unpooling))


def optimize_projection_shortcuts(sequence: OpSequence) -> None:
    """Saves memory traffic in the backward of a shortcut that has its own convolution and batch norm."""
    for conv in sequence.each(ops.ConvBackwardInput):
        _store_addend_densely(sequence, conv)
    for gradient in sequence.each(ops.BatchNormBackwardInput):
        _merge_with_shortcut(sequence, gradient)


def _store_addend_densely(sequence: OpSequence, conv: ops.ConvBackwardInput) -> None:
    """Stores only the non-zero pixels of a strided 1x1 convolution's dx, where that is another one's addend."""
    stride, pad, _ = conv.shape
    if stride == 1 or pad or conv.weight.shape[1:3] != (1, 1) or conv.addend or conv.sums or conv.gate is not ops.OPEN:
        return
    match sequence.readers(conv.dx):
        case [ops.ConvBackwardInput() as reader] if reader.dy is not conv.dx:
            if has_channel_columns(reader.dx, reader.weight, reader.shape):
                dense = Tensor(conv.dx.name, (*conv.dy.shape[:3], conv.dx.channels))
                sequence.replace(conv, replace(conv, dx=dense, shape=conv.shape._replace(stride=1)))
                sequence.replace(reader, replace(reader, addend=dense, addend_stride=stride))


def _merge_with_shortcut(sequence: OpSequence, first: ops.BatchNormBackwardInput) -> None:
    """Merges the input gradients of two batch norms that have the same dy, so that it is read once."""

    def is_plain(op: ops.BatchNormBackwardInput) -> bool:
        return op.gate is ops.OPEN and not (op.unpooling or op.dresidual or op.shortcut)

    for second in sequence.readers(first.dy):
        if isinstance(second, ops.BatchNormBackwardInput) and is_plain(first) and is_plain(second):
            reducing = sequence.writer(second.means)
            if reducing and sequence.position(reducing) < sequence.position(first) < sequence.position(second):
                sequence.remove(second)
                sequence.replace(first, replace(first, shortcut=second))
                return
