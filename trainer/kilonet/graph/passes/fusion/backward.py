"""Fusion passes over the backward ops."""

import math
from dataclasses import replace

from kilonet.graph import ops
from kilonet.graph.activations import X
from kilonet.graph.passes.fusion.eligibility import has_channel_columns
from kilonet.graph.passes.fusion.sequence import OpSequence
from kilonet.graph.tensor import DType, Tensor, ceil_div


def shrink_activation_masks(sequence: OpSequence) -> None:
    """Stops backward from reading a whole tensor just for the slope of a batch norm's activation.

    Backward reads x anyway, so it can recompute the activation's input. After a residual it cannot. A leaky ReLU then
    stores its signs as bits, and any other activation keeps its input.
    """
    for norm in sequence.each(ops.BatchNorm):
        saved, slope = norm.pre_activation or norm.y, norm.activation.slope
        masked = [
            op
            for op in sequence.readers(saved)
            if isinstance(op, ops.NormBackward) and op.activation_gradient.saved is saved
        ]
        if not masked or not (norm.is_plain or norm.activation.slopes):
            continue
        if norm.is_plain:
            gradient, signs = ops.ActivationGradient(slope, norm=norm.normalization()), None
        else:
            shape = (norm.y.pixels, ceil_div(norm.y.channels, 8))
            signs = Tensor(f"{norm.y.name}.signs", shape, DType.BYTE, channel_axes=())
            gradient = ops.ActivationGradient(slope, signs=signs)
        sequence.replace(norm, replace(norm, pre_activation=None, signs=signs))
        for op in masked:
            sequence.replace(op, replace(op, activation_gradient=gradient))


def fuse_into_input_gradients(sequence: OpSequence) -> None:
    """Fuses an activation's gradient and batch norm's backward sums into a convolution's input gradient."""
    for conv in sequence.each(ops.ConvBackwardInput):
        match sequence.readers(conv.dx):
            case [ops.Pointwise() as reader] if gradient := _as_activation_gradient(reader, conv.dx):
                sequence.remove(reader)
                sequence.replace(conv, replace(conv, dx=reader.y, activation_gradient=gradient))
            case [ops.BatchNormBackwardSums() as sums, ops.BatchNormBackwardInput() as input_gradient]:
                if has_channel_columns(conv.dx, conv.weight, conv.shape):
                    _fuse_backward_sums(sequence, conv, sums, input_gradient)


def _as_activation_gradient(op: ops.Pointwise, dy: Tensor) -> ops.ActivationGradient | None:
    """The op as a part, if it is dy * slope(saved) and the slope is finite in the padded channels."""
    last, tensors = op.expression.steps[-1], (*op.operands, op.y)
    is_alike = all((x.shape, x.dtype, x.space) == (dy.shape, dy.dtype, dy.space) for x in tensors)
    if last.primitive != "multiply" or len(op.operands) != 2 or op.operands[0] is not dy or op.keys or not is_alike:
        return None
    first, factor = op.expression.operands()
    if first != X or factor.inputs != [1] or not math.isfinite(factor(0, 0).value or 0):
        return None
    return ops.ActivationGradient(factor(X, X), op.operands[1])


def _fuse_backward_sums(
    sequence: OpSequence,
    conv: ops.ConvBackwardInput,
    sums: ops.BatchNormBackwardSums,
    gradient: ops.BatchNormBackwardInput,
) -> None:
    # The masked gradient is the residual's too, so that needs no copy.
    masked = gradient.dresidual or conv.dx
    sequence.remove(sums)
    sequence.replace(gradient, replace(gradient, dy=masked, dresidual=None, activation_gradient=ops.NO_ACTIVATION))
    others = (
        op for op in sequence.readers(masked) if isinstance(op, ops.BatchNormBackwardSums) and _reads_plain_dy(op)
    )
    shortcut = None if sums.image_scale or conv.shape.groups > 1 else next(others, None)
    if shortcut:
        sequence.remove(shortcut)
    fused = replace(sums, dy=masked, activation_gradient=ops.NO_ACTIVATION)
    masking = replace(conv, dx=masked, activation_gradient=sums.activation_gradient)
    sequence.replace(conv, replace(masking, sums=fused, shortcut_sums=shortcut))


def _reads_plain_dy(op: ops.NormBackward) -> bool:
    """Whether the op's g is its dy as that is stored."""
    return op.activation_gradient is ops.NO_ACTIVATION and not (op.image_scale or op.unpooling)


def unpool_in_batch_norm(sequence: OpSequence) -> None:
    """Makes batch norm's backward gather its dy from the pooled gradient, as max pooling's dx is mostly zeros."""
    for pool in sequence.each(ops.MaxPoolBackward):
        match sequence.readers(pool.dx):
            case [ops.BatchNormBackwardSums() as sums, ops.BatchNormBackwardInput() as gradient]:
                unpooling = ops.Unpooling(pool.argmax, pool.rows, pool.columns)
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
    stride, column_stride = conv.shape.stride
    has_epilogue = conv.addend or conv.sums or conv.activation_gradient is not ops.NO_ACTIVATION
    if not 1 < stride == column_stride or any(conv.shape.pad) or conv.weight.shape[1:3] != (1, 1) or has_epilogue:
        return
    match sequence.readers(conv.dx):
        case [ops.ConvBackwardInput() as reader] if reader.dy is not conv.dx:
            if reader.shape.groups == 1 and has_channel_columns(reader.dx, reader.weight, reader.shape):
                dense = Tensor(conv.dx.name, (*conv.dy.shape[:3], conv.dx.channels))
                sequence.replace(conv, replace(conv, dx=dense, shape=conv.shape._replace(stride=(1, 1))))
                sequence.replace(reader, replace(reader, addend=dense, addend_stride=stride))


def _merge_with_shortcut(sequence: OpSequence, first: ops.BatchNormBackwardInput) -> None:
    """Merges the input gradients of two batch norms that have the same dy, so that it is read once."""

    def is_plain(op: ops.BatchNormBackwardInput) -> bool:
        return _reads_plain_dy(op) and not (op.dresidual or op.shortcut)

    for second in sequence.readers(first.dy):
        if isinstance(second, ops.BatchNormBackwardInput) and is_plain(first) and is_plain(second):
            reducing = sequence.writer(second.means)
            if reducing and sequence.position(reducing) < sequence.position(first) < sequence.position(second):
                sequence.remove(second)
                sequence.replace(first, replace(first, shortcut=second))
                return
