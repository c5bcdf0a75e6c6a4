"""Cuts the sums into the slices that ranks exchange, and a pass into the stages that finish them."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from kilonet.graph.ops import Op
from kilonet.graph.parameters import FlatLayout
from kilonet.graph.tensor import MemorySpace

# Nothing hides the last bucket's journey, so it is small. Earlier ones grow, to spend less on latency.
LAST_BUCKET_ELEMENTS = 1 << 18
_GROWTH = 4
_MOST_GROWTH = 16


def cut_buckets(layout: FlatLayout) -> list[range]:
    """In the order in which backward finishes them. The last also holds the totals and the overflow flag."""
    starts, size = [layout.size], LAST_BUCKET_ELEMENTS
    while starts[-1] > 0:
        starts.append(max(starts[-1] - size, 0))
        size = min(size * _GROWTH, LAST_BUCKET_ELEMENTS * _MOST_GROWTH)
    return [range(start, end) for start, end in pairwise([*starts[:0:-1], layout.gradient_buffer_size])]


def cut_stages(ops: Sequence[Op], layout: FlatLayout, buckets: Sequence[range]) -> list[slice]:
    """For each bucket, the ops after which nothing more is added to it. The last stage ends the pass."""
    ends = [0] * (len(buckets) - 1) + [len(ops)]
    for index, op in enumerate(ops):
        for tensor in op.outputs():
            if tensor.space is MemorySpace.GRADIENTS:
                first = next(place for place, bucket in enumerate(buckets) if layout.offsets[tensor.name] in bucket)
                ends[first] = max(ends[first], index + 1)
    return [slice(start, end) for start, end in pairwise(accumulate(ends, max, initial=0))]
