"""Runs one op by itself on given values, so that two backends can be compared."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kilonet.backends.base import Backend
from kilonet.graph.ops import Op
from kilonet.graph.tensor import HostArray, Tensor, unpadded


def run_op(op: Op, backend: Backend[Any], values: Mapping[Tensor, HostArray]) -> dict[Tensor, HostArray]:
    """Runs the op and returns its outputs as they are stored, padding included.

    Each tensor gets an allocation of its own. One without values starts as NaN, so that a missed write shows.
    """
    storage, arrays = backend.storage, {}
    for tensor in dict.fromkeys(op.tensors().values()):
        shape, dtype = storage.shape(tensor), storage.dtype(tensor)
        stored = np.zeros(shape, dtype)
        if tensor in values:
            unpadded(stored, tensor)[...] = values[tensor]
        else:
            stored.view(np.uint8)[...] = 0xFF
        arrays[tensor] = backend.view(backend.zeros(stored.nbytes), 0, shape, dtype)
        backend.write(arrays[tensor], stored)
    for call in backend.bind(op, arrays.__getitem__):
        call()
    return {tensor: backend.read(arrays[tensor]) for tensor in op.outputs()}
