"""Calls that go straight to machine code, alone and joined, and the threads that run them."""

import gc
import threading
import weakref
from typing import NamedTuple

import numpy as np
import pytest

from kilonet.backends.cpu.compiling import compiled, loop_call
from kilonet.backends.cpu.expression_loop import ExpressionLoop, copy
from kilonet.backends.cpu.native_calls import joined
from kilonet.backends.cpu.threads import Threads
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


def test_threads_pass_on_an_error_and_go_on_working():
    threads, seen = Threads(3), []
    with pytest.raises(ZeroDivisionError):
        threads.parallel([[lambda: seen.append(0)], [lambda: 1 / 0], [lambda: seen.append(2)]])()
    assert sorted(seen) == [0, 2]
    names = set()
    threads.parallel([[lambda: names.add(threading.get_ident())]] * 5)()
    assert len(names) == 3


def test_an_idle_thread_keeps_no_memory_alive_and_ends_when_it_is_dropped():
    threads, array, seen = Threads(2), np.ones(4), []
    threads.parallel([[], [copy(array, array), lambda: seen.append(threading.current_thread())]])()
    alive = weakref.ref(array)
    del array
    assert alive() is None
    del threads
    seen[0].join(60)
    assert not seen[0].is_alive()
