"""Splits the gradient buffer into buckets for the allreduce, and a pass into the stages that complete them."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from kilonet.graph.ops import Op
from kilonet.graph.parameters import FlatLayout
from kilonet.graph.tensor import MemorySpace

# The last bucket's allreduce overlaps no compute, so it is small. Earlier ones are larger, to spend less on latency.
LAST_BUCKET_ELEMENTS = 1 << 18
_GROWTH = 4
_MAX_GROWTH = 16


def cut_buckets(layout: FlatLayout) -> list[range]:
    """Returns the buckets in the order that backward completes them.

    The last also holds the totals and overflow flag.
    """
    starts, size = [layout.size], LAST_BUCKET_ELEMENTS
    while starts[-1] > 0:
        starts.append(max(starts[-1] - size, 0))
        size = min(size * _GROWTH, LAST_BUCKET_ELEMENTS * _MAX_GROWTH)
    bounds = [*reversed(starts[1:]), layout.gradient_buffer_size]
    return [range(start, end) for start, end in pairwise(bounds)]


def cut_stages(ops: Sequence[Op], layout: FlatLayout, buckets: Sequence[range]) -> list[slice]:
    """Returns a slice of the ops for each bucket, after which nothing adds to it. The last slice ends the pass."""
    ends = [0] * (len(buckets) - 1) + [len(ops)]
    for index, op in enumerate(ops):
        for tensor in op.outputs():
            if tensor.space is MemorySpace.GRADIENTS:
                first = next(number for number, bucket in enumerate(buckets) if layout.offsets[tensor.name] in bucket)
                ends[first] = max(ends[first], index + 1)
    return [slice(start, end) for start, end in pairwise(accumulate(ends, max, initial=0))]
