"""Times the allreduce by size and number format, on the route that training would take."""

import statistics
import time
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from kilonet.backends.base import Backend, Stream, chain_calls
from kilonet.errors import InputError
from kilonet.graph.ops import flat_buffer
from kilonet.graph.tensor import DType
from kilonet_workers.distributed.comm.allreduce import Reducer
from kilonet_workers.distributed.comm.base import Communicator

Mode = Literal["exact", "fp32", "bf16"]
DTYPES: dict[Mode, DType] = {"exact": DType.FIXED_POINT, "fp32": DType.FLOAT, "bf16": DType.BF16}

_MIN_ROUNDS, _MAX_ROUNDS = 3, 50
_SECONDS_A_SIZE = 0.3
_MAX_FILE_BYTES = 1 << 20


class Sample(BaseModel):
    bytes: Annotated[int, Field(gt=0)]
    ms: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    gb_per_s: float  # the buffer's size over the time


class AllreduceTimes(BaseModel):
    """What `kilonet bench allreduce --json` prints."""

    ranks: Annotated[int, Field(ge=2)]
    hosts: int
    device: str
    route: str
    modes: dict[Mode, Annotated[list[Sample], Field(min_length=2)]]

    @staticmethod
    def read(path: Path) -> "AllreduceTimes":
        try:
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                return AllreduceTimes.model_validate_json(file.read(_MAX_FILE_BYTES))
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from None
        except ValidationError as error:
            first = error.errors()[0]
            problem = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))
            raise InputError(f"{path}: is not what `kilonet bench allreduce --json` prints ({problem})") from None


def time_allreduce(
    comm: Communicator, backend: Backend[Any], reducer: Reducer, sizes: list[int]
) -> dict[Mode, list[Sample]]:
    """The slowest rank's median time for each size in bytes, in each mode. All ranks call this together."""
    assert reducer.bind_allreduce
    block, modes = backend.zeros(max(sizes)), dict[Mode, list[Sample]]()
    backend.synchronize()
    for mode, graph_dtype in DTYPES.items():
        dtype, modes[mode] = backend.storage.dtype(flat_buffer("gradients", 1, graph_dtype)), []
        for nbytes in sizes:
            reduce = reducer.bind_allreduce(backend.view(block, 0, (nbytes // dtype.itemsize,), dtype))
            exchange = chain_calls([reduce, *backend.stream_event(Stream.NETWORK, Stream.COMPUTE), backend.synchronize])
            seconds: list[float] = []
            while len(seconds) <= _MIN_ROUNDS or (len(seconds) <= _MAX_ROUNDS and sum(seconds[1:]) < _SECONDS_A_SIZE):
                comm.allreduce(np.zeros(1, np.int64))  # so that all start together
                start = time.perf_counter()
                exchange()
                seconds.append(max(comm.allgather(time.perf_counter() - start)))
            median = statistics.median(seconds[1:])
            modes[mode].append(Sample(bytes=nbytes, ms=1e3 * median, gb_per_s=nbytes / median / 1e9))
    return modes
