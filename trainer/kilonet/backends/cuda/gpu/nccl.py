"""Allreduce between GPUs with NCCL. The caller broadcasts the group's unique id from one rank to the others."""

import warnings
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from kilonet.backends.base import Call, Stream
from kilonet.backends.cuda.gpu.device import CupyDevice
from kilonet.backends.cuda.launch import DeviceArray

# nccl.h's ncclDataType_t.
_DATA_TYPES = {"int64": 4, "float32": 7, "bfloat16": 9}
# NCCL connects, and allocates, for each of its algorithms at the first message that uses it. It picks them by size.
_FIRST_MESSAGE_BYTES = (1 << 10, 1 << 20, 32 << 20)


def _library() -> Any:
    with warnings.catch_warnings(action="ignore"):  # a missing library is reported by the caller
        from cupy.cuda import nccl
    return nccl


def nccl_version() -> str | None:
    if not _library().available:
        return None
    code = _library().get_version()
    return f"{code // 10000}.{code // 100 % 100}.{code % 100}"


class NcclGroup:
    """One rank's NCCL communicator.

    `join` and `check_allreduce` block until the other ranks call them. Meanwhile, another thread may call
    `raise_any_error` or `abort`.
    """

    def __init__(self, device: CupyDevice, rank: int, size: int) -> None:
        self._nccl, self._device, self._rank, self._size = _library(), device, rank, size
        self._communicator: Any = None

    def new_id(self) -> bytes:
        group_id: bytes = self._nccl.get_unique_id()
        return group_id

    def join(self, group_id: bytes) -> None:
        self._device.make_current()
        self._communicator = self._nccl.NcclCommunicator(self._size, group_id, self._rank)

    def check_allreduce(self) -> None:
        """Warms NCCL up with allreduces whose results are known, and raises RuntimeError if one is wrong."""
        device = self._device
        device.make_current()
        done = device.event()
        for nbytes in _FIRST_MESSAGE_BYTES:
            values = device.allocate_pinned(nbytes).view(np.int64)
            array, pattern = device.allocate(nbytes).view(0, values.shape, values.dtype), np.arange(len(values))
            values[:] = pattern + self._rank
            device.upload(array, values, Stream.NETWORK)
            self.bind_allreduce(array)()
            device.download(values, array, Stream.NETWORK)
            done.record(Stream.NETWORK)
            done.synchronize()
            if not np.array_equal(values, self._size * pattern + sum(range(self._size))):
                raise RuntimeError(f"an allreduce of {nbytes:,} bytes gave a wrong sum")

    def raise_any_error(self) -> None:
        """Raises NCCL's asynchronous error, if any. A failed transfer just hangs its kernel, and shows only here."""
        self._communicator.check_async_error()

    def bind_allreduce(self, array: DeviceArray) -> Call:
        """Returns a call that queues an in-place sum of the array over all ranks on NETWORK, without blocking."""
        buffers, kind = (array.address, array.address, array.size), _DATA_TYPES[array.dtype.name]
        stream = self._device.streams[Stream.NETWORK]
        return partial(self._communicator.allReduce, *buffers, kind, self._nccl.NCCL_SUM, stream.ptr)

    def destroy(self) -> None:
        """Destroys the communicator. All ranks must call this, as it may wait for them."""
        self._device.synchronize()
        self._communicator.destroy()

    def abort(self) -> None:
        """Aborts the communicator without waiting for other ranks, which also ends kernels that wait for them."""
        if self._communicator is not None:
            with suppress(RuntimeError):  # the failure that led here is the one to report
                self._communicator.abort()
