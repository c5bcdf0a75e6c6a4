"""Fuses a batch norm's forward work into the ops on either side of it."""

from dataclasses import replace

from kilonet.graph import ops
from kilonet.graph.ops import Op
from kilonet.graph.passes.fusion.eligibility import is_prologue_cheap
from kilonet.graph.passes.fusion.sequence import OpSequence


def fuse_statistics(sequence: OpSequence) -> None:
    """Computes a batch norm's statistics in the epilogue of the convolution before it."""
    for moments in sequence.each(ops.BatchMoments):
        conv = sequence.writer(moments.x)
        if isinstance(conv, ops.Conv) and conv.statistics is None:
            sequence.remove(moments)
            sequence.replace(conv, replace(conv, statistics=moments))


def fuse_norm_prologues(sequence: OpSequence) -> None:
    """Turns a batch norm into a prologue of its only reader, and of that reader's weight gradient, where they can."""
    for norm in sequence.each(ops.BatchNorm):
        readers = sequence.readers(norm.y)
        forward_readers = sum(not isinstance(op, ops.ConvBackwardWeights) for op in readers)
        if not norm.is_plain or norm.pre_activation or forward_readers != 1:
            continue
        rewritten = [new for reader in readers if (new := _with_prologue(norm, reader))]
        if len(rewritten) == len(readers):
            sequence.remove(norm)
            for reader, new in zip(readers, rewritten, strict=True):
                sequence.replace(reader, new)


def _with_prologue(norm: ops.BatchNorm, reader: Op) -> Op | None:
    prologue = norm.normalization()
    match reader:
        case ops.Conv(weight=weight) | ops.ConvBackwardWeights(dweight=weight):
            if is_prologue_cheap(reader.x, weight, reader.shape):
                return replace(reader, x=norm.x, prologue=prologue)
        case ops.MaxPool():
            return replace(reader, x=norm.x, prologue=prologue)
        case ops.BatchNorm() if reader.x is not norm.y:
            return replace(reader, residual=norm.x, residual_prologue=prologue)
    return None
