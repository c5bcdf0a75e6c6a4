"""Resampling position embeddings."""

from functools import partial

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.binding import Binder, bind
from kilonet.backends.cpu.compiling import compiled
from kilonet.graph.ops.resample import Resample
from kilonet.graph.tensor import HostArray


@bind.register
def _bind_resample(op: Resample, binder: Binder) -> list[Call]:
    by_rows, by_columns = (np.ascontiguousarray(matrix, binder.float_type) for matrix in op.matrices())
    x, y = binder.matrix(op.x), binder.matrix(op.y)
    x_grid = x[op.prefix :].reshape(by_rows.shape[1], by_columns.shape[1], -1)
    y_grid = y[op.prefix :].reshape(by_rows.shape[0], by_columns.shape[0], -1)
    copy_prefix = partial(np.copyto, y[: op.prefix], x[: op.prefix])
    return [copy_prefix, binder.by_rows(_resample, [y_grid, by_rows], by_columns, x_grid)]


@compiled
def _resample(y: HostArray, by_rows: HostArray, by_columns: HostArray, x: HostArray) -> None:
    """y[i, j] = the sum of by_rows[i, row] * by_columns[j, column] * x[row, column], in which most weights are zero."""
    for i in range(y.shape[0]):
        for j in range(y.shape[1]):
            token = y[i, j]
            for c in range(len(token)):
                token[c] = 0
            for row in range(x.shape[0]):
                if by_rows[i, row] == 0:
                    continue
                for column in range(x.shape[1]):
                    weight = by_rows[i, row] * by_columns[j, column]
                    if weight != 0:
                        for c in range(len(token)):
                            token[c] += weight * x[row, column, c]
