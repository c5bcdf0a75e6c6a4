"""Calls that go straight to machine code, alone and joined."""

import gc
import weakref
from typing import NamedTuple

import numpy as np

from kilonet.backends.cpu.compiling import compiled, loop_call
from kilonet.backends.cpu.expression_loop import ExpressionLoop, copy
from kilonet.backends.cpu.native_calls import joined
from kilonet.graph.activations import X


class Pair(NamedTuple):
    first: int
    second: int


@compiled
def _record(flag, single, absent, pair, double, matrix, out):
    out[0], out[1], out[2], out[3], out[4] = flag, single, absent is None, pair.first - pair.second, double
    out[5], out[6], out[7] = matrix[1, 2], matrix.shape[1], matrix.size


def test_a_loop_gets_every_kind_of_argument():
    """If this fails, numba's calling convention has changed: adapt cpu/compiling.py before raising its bound."""
    out = np.zeros(8)
    loop_call(_record, True, np.float32(1.5), None, Pair(-3, 2**40), 0.1, np.arange(24).reshape(4, 6)[::-2, ::2], out)()
    assert out.tolist() == [1, 1.5, 1, -3 - 2**40, 0.1, 10, 3, 6]


def test_joined_calls_keep_their_order():
    x, seen = np.ones(3), []
    add, double = (ExpressionLoop([formula], 1).call([x], [x]) for formula in (X + 3, X * 2))
    calls = list(joined([add, double, lambda: seen.append(x[0]), double, add, add]))
    for call in calls:
        call()
    assert (len(calls), seen, x.tolist()) == (3, [8], [22] * 3)


def test_a_joined_call_keeps_its_memory_alive_and_no_longer():
    source, target = np.ones(8), np.zeros(4)
    alive, calls = weakref.ref(source), list(joined([copy(source[:2], target[:2]), copy(source[6:], target[2:])]))
    del source
    gc.collect()
    assert alive() is not None
    del calls
    assert alive() is None
