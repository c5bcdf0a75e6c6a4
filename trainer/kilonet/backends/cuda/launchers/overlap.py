"""Overlaps the small kernels that finish backward's reductions with the large kernels beside them.

A layer's backward is five launches: the weight gradient and its split-K reduction, the input gradient and stage two of
its batch-norm sums, and that batch norm's input gradient. Stage two and the split-K reduction have little parallelism
and wait on memory. But each is independent of a large kernel, so it becomes a guest in that kernel's launch:

    1. the input gradient
    2. the weight gradient, and stage two
    3. batch norm's input gradient, and the split-K reduction

No block waits for another, and every sum keeps its order, so the results are bitwise those of the five launches.
"""

import math
from dataclasses import dataclass, replace

from kilonet.backends.cuda.launch import Launch
from kilonet.backends.cuda.launchers.base import VEC_SIZE, Launcher, launches, share_a_gradient
from kilonet.graph import ops
from kilonet.graph.ops import Op
from kilonet.graph.passes.fusion.sequence import OpSequence
from kilonet.graph.tensor import ceil_div

# If each of its host's threads had to reduce more Vecs of weights than this, in turn, two launches would be faster.
_MAX_GUEST_VECS = 4


@dataclass(frozen=True, eq=False)
class ConvBackward(Op):
    """Both gradients of a convolution, and the input gradient of the batch norm before it."""

    writes = ()
    input_gradient: ops.ConvBackwardInput
    weight_gradient: ops.ConvBackwardWeights
    norm_gradient: ops.BatchNormBackwardInput


def group_conv_backward(sequence: OpSequence) -> None:
    """Makes one op of each such three in a row, so that the plan keeps all their tensors alive together."""
    in_order = sequence.ops()
    for weights, conv, norm in zip(in_order, in_order[1:], in_order[2:], strict=False):
        match weights, conv, norm:
            case ops.ConvBackwardWeights(), ops.ConvBackwardInput(), ops.BatchNormBackwardInput():
                is_one_gemm = conv.dy is weights.dy and conv.shape.groups == 1
                if is_one_gemm and conv.sums and not share_a_gradient(weights, conv):
                    sequence.remove(weights)
                    sequence.remove(norm)
                    sequence.replace(conv, ConvBackward(conv, weights, norm))


def members(op: Op) -> list[Op]:
    """Returns the ops that the op groups, or else the op itself."""
    return list(op.parts().values()) if isinstance(op, ConvBackward) else [op]


@launches.register
def _conv_backward(op: ConvBackward, launcher: Launcher) -> list[Launch]:
    *input_gradient, finish = launches(op.input_gradient, launcher)
    weight_gradient, *reductions = launches(op.weight_gradient, launcher)
    [norm_gradient] = launches(op.norm_gradient, launcher)
    x, y, z = weight_gradient.grid
    weight_gradient = replace(_hosting(weight_gradient, finish), grid=(x, y, z + ceil_div(finish.grid[0], x * y)))
    if reductions and _can_host_split_k(norm_gradient, launcher.storage.size(op.weight_gradient.dweight)):
        return [*input_gradient, weight_gradient, _hosting(norm_gradient, *reductions)]
    return [*input_gradient, weight_gradient, *reductions, norm_gradient]


def _can_host_split_k(host: Launch, weights: int) -> bool:
    threads = math.prod(host.grid) * host.threads
    return host.kernel == "batch_norm_backward_from_stored" and weights <= _MAX_GUEST_VECS * VEC_SIZE * threads


def _hosting(host: Launch, guest: Launch) -> Launch:
    """A guest's kernel takes one struct, which is also the first argument of its host's."""
    [struct] = guest.arguments
    return replace(host, arguments=(struct, *host.arguments[1:]), bytes_moved=host.bytes_moved + guest.bytes_moved)
