"""Reshaping, which is a copy."""

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.binding import Binder, bind
from kilonet.graph.ops.reshape import Reshape


@bind.register
def _bind_reshape(op: Reshape, binder: Binder) -> list[Call]:
    return [binder.by_rows(np.copyto, [binder.matrix(op.y), binder.matrix(op.x)])]
