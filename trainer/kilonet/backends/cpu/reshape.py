"""Reshaping, which is a copy."""

from kilonet.backends.base import Call
from kilonet.backends.cpu.binding import Binder, bind
from kilonet.backends.cpu.expression_loop import copy
from kilonet.graph.ops.reshape import Reshape


@bind.register
def _bind_reshape(op: Reshape, binder: Binder) -> list[Call]:
    x, y = binder.matrix(op.x), binder.matrix(op.y)
    return [binder.by_chunks(x.shape, lambda task, rows: [copy(x[rows], y[rows])])]
