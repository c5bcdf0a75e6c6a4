"""Allreduce between GPUs. The caller carries the group's id from one rank to the rest."""

import warnings
from typing import Any

from kilonet.backends.cuda.device import DeviceArray
from kilonet.backends.cuda.gpu.device import CupyDevice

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
        self._nccl, self._stream = _library(), device.stream
        self._communicator = self._nccl.NcclCommunicator(size, group_id, rank)

    def allreduce(self, array: DeviceArray) -> None:
        """Sums in place. It is queued on the device's own stream, so the host does not wait."""
        nccl, address = self._nccl, array.address
        kind = _DATA_TYPES[array.dtype.name]
        self._communicator.allReduce(address, address, array.size, kind, nccl.NCCL_SUM, self._stream.ptr)
