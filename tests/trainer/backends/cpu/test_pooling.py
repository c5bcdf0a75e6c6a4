"""Pools with any window along each axis, against their definitions."""

import itertools

import numpy as np
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from kilonet.backends.cpu.backend import CpuBackend
from kilonet.backends.isolated import run_op
from kilonet.graph import ops
from kilonet.graph.graph import Graph
from kilonet.graph.ops.pooling import AvgPoolFunction, MaxPoolFunction
from kilonet.graph.tensor import DType, Tensor

BACKEND = CpuBackend(np.float64, threads=2)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def pool_by_definition(function, x, dy):
    """y and dx, one window at a time."""
    y, dx = np.zeros_like(dy), np.zeros_like(x)
    for output in np.ndindex(dy.shape[1:3]):
        axes = list(zip(output, function.size, function.stride, function.padding, x.shape[1:3], strict=True))
        windows = [(np.arange(size) + index * stride - pad, pad, side) for index, size, stride, pad, side in axes]
        inside = list(itertools.product(*(at[(at >= 0) & (at < side)] for at, _, side in windows)))
        values = np.stack([x[:, h, w] for h, w in inside])
        if isinstance(function, MaxPoolFunction):
            shares = values == values.max(axis=0)
        else:
            padded = np.prod([(at < side + pad).sum() for at, pad, side in windows])
            shares = np.ones_like(values) / (padded if function.counts_pad else len(inside))
        y[:, *output] = (shares * values).sum(axis=0)
        for (h, w), share in zip(inside, shares, strict=True):
            dx[:, h, w] += share * dy[:, *output]
    return y, dx


@settings(max_examples=120)
@given(pairs(1, 9), st.sampled_from([3, 19]), pairs(1, 5), pairs(1, 3), pairs(0, 2), st.booleans(), st.integers(0, 2))
def test_pool(sides, channels, size, stride, padding, ceil, kind):
    padding = tuple(min(pad, span // 2) for pad, span in zip(padding, size, strict=True))
    assume(all(side + 2 * pad >= span for side, pad, span in zip(sides, padding, size, strict=True)))
    window = {"size": size, "stride": stride, "padding": padding, "ceil": ceil}
    function = AvgPoolFunction(**window, counts_pad=kind == 1) if kind else MaxPoolFunction(**window)
    x, graph = Tensor("x", (2, *sides, channels)), Graph(Tensor("images", (2, 1, 1, 3), DType.BYTE), 2, True)
    y, (forward,) = function.emit(graph, x), graph.ops
    if kind:
        backward = ops.AvgPoolBackward(y, x, forward.rows, forward.columns)
    else:
        backward = ops.MaxPoolBackward(y, forward.argmax, x, forward.rows, forward.columns)
    generator = np.random.default_rng(0)
    values = {tensor: generator.standard_normal(tensor.shape) for tensor in (x, y)}
    found = run_op(forward, BACKEND, {x: values[x]})
    found[x] = run_op(backward, BACKEND, found | {y: values[y]})[x]
    for tensor, expected in zip((y, x), pool_by_definition(function, values[x], values[y]), strict=True):
        np.testing.assert_allclose(found[tensor], expected, atol=1e-12)
