"""Matrix products on views of larger arrays, added to their output if need be, without the GIL.

NumPy's matmul cannot accumulate, and SciPy's wrappers copy views, so this calls SciPy's BLAS by address.
"""

import ctypes
from functools import cache, partial
from typing import Any

import numpy as np
from numba.extending import get_cython_function_address

from kilonet.backends.base import Call
from kilonet.graph.tensor import HostArray


@cache
def _routine(name: str) -> Any:
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 13)(
        get_cython_function_address("scipy.linalg.cython_blas", name)
    )


def load() -> None:
    """Brings the library into the process, which must happen before its threads can be limited."""
    _routine("sgemm")


def product(left: HostArray, right: HostArray, out: HostArray, accumulate: bool = False) -> Call:
    """A call that sets or adds `left @ right` to `out`, whose rows must be contiguous."""
    (rows, depth), columns = left.shape, right.shape[1]
    assert right.shape[0] == depth and out.shape == (rows, columns)
    name, real = ("sgemm", ctypes.c_float) if out.dtype == np.float32 else ("dgemm", ctypes.c_double)
    # BLAS is column-major, so it is asked for out^T = right^T left^T.
    (right_order, right_stride), (left_order, left_stride), (out_order, out_stride) = map(_layout, (right, left, out))
    assert out_order == b"N"
    return partial(
        _routine(name),
        *(right_order, left_order, _integer(columns), _integer(rows), _integer(depth), ctypes.pointer(real(1))),
        *(_address(right), _integer(right_stride), _address(left), _integer(left_stride)),
        *(ctypes.pointer(real(accumulate)), _address(out), _integer(out_stride)),
    )


def _layout(matrix: HostArray) -> tuple[bytes, int]:
    """BLAS's transposition flag and leading dimension. The stride along an axis of length 1 means nothing."""
    rows, columns = matrix.shape
    row_stride, column_stride = (stride // matrix.itemsize for stride in matrix.strides)
    if columns == 1 or column_stride == 1:
        return b"N", row_stride if rows > 1 else columns
    assert rows == 1 or row_stride == 1
    return b"T", column_stride


def _integer(value: int) -> Any:
    return ctypes.pointer(ctypes.c_int(value))


def _address(matrix: HostArray) -> ctypes.c_void_p:
    # data_as keeps the array alive for as long as the pointer.
    return matrix.ctypes.data_as(ctypes.c_void_p)
