"""Allreduce between GPUs. The caller carries the group's id from one rank to the rest."""

import warnings
from functools import partial
from typing import Any

from kilonet.backends.base import Call, Stream
from kilonet.backends.cuda.gpu.device import CupyDevice
from kilonet.backends.cuda.launch import DeviceArray

# nccl.h's ncclDataType_t.
_DATA_TYPES = {"int64": 4, "float32": 7, "bfloat16": 9}


def _library() -> Any:
    with warnings.catch_warnings(action="ignore"):  # a missing library is reported by the caller
        from cupy.cuda import nccl
    return nccl


def nccl_version() -> str | None:
    if not _library().available:
        return None
    code = _library().get_version()
    return f"{code // 10000}.{code // 100 % 100}.{code % 100}"


def new_group_id() -> bytes:
    group_id: bytes = _library().get_unique_id()
    return group_id


class NcclGroup:
    def __init__(self, device: CupyDevice, group_id: bytes, rank: int, size: int) -> None:
        self._nccl, self._stream = _library(), device.streams[Stream.NETWORK]
        self._communicator = self._nccl.NcclCommunicator(size, group_id, rank)

    def bind_allreduce(self, array: DeviceArray) -> Call:
        """A call that queues a sum in place on NETWORK. The host does not wait."""
        buffers, kind = (array.address, array.address, array.size), _DATA_TYPES[array.dtype.name]
        return partial(self._communicator.allReduce, *buffers, kind, self._nccl.NCCL_SUM, self._stream.ptr)
