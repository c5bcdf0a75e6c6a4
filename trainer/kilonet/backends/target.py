"""What planning needs to know about a backend. None of it needs the device to be present."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from kilonet.backends.convolution import gemm_flops
from kilonet.config.recipe import Precision
from kilonet.graph.ops import Op, Update
from kilonet.graph.parameters import OVERFLOW
from kilonet.graph.passes.fusion import ALL_FUSIONS
from kilonet.graph.passes.fusion.sequence import OpSequence
from kilonet.graph.tensor import MemorySpace, Storage, Tensor, bfloat16, host_storage
from kilonet.images.deferred import DeferredCrop


class Cost(NamedTuple):
    """The work of one kernel. A byte counts once if it is read, however often, and once more if it is written."""

    kernel: str
    flops: int  # of GEMMs only
    bytes_moved: int
    scratch: tuple[Tensor, ...] = ()  # all with one name share their memory


@dataclass(frozen=True)
class Target:
    """A backend's storage, the fusion passes that it has kernels for, and the cost of each op's kernels."""

    storage: Storage
    fusions: frozenset[str]
    costs: Callable[[Op], list[Cost]]
    # The device memory of an image pipeline, from its micro-batch and crops.
    image_pipeline_bytes: Callable[[int, Sequence[DeferredCrop]], int] = lambda micro_batch, crops: 0
    grouping: Callable[[OpSequence], None] | None = None  # a last pass of its own, which changes no result

    def without_image_pipeline(self) -> "Target":
        return replace(self, image_pipeline_bytes=lambda micro_batch, crops: 0)


def bytes_moved(storage: Storage, tensors: Iterable[Tensor], in_place: Iterable[Tensor] = ()) -> dict[Tensor, int]:
    """The memory traffic of each tensor, if a kernel touches all of it.

    The gradient buffer always counts as read and written. Its overflow flag is written only when a run diverges.
    """
    twice = set(in_place)
    return {
        tensor: storage.nbytes(tensor) * (2 if tensor.space is MemorySpace.GRADIENTS or tensor in twice else 1)
        for tensor in tensors
        if tensor is not OVERFLOW
    }


def cpu_dtype(precision: Precision) -> np.dtype[Any]:
    """The dtype of activations on the CPU, where `auto` is float32."""
    return bfloat16() if precision == "bf16" else np.dtype(np.float32)


def cpu_target(dtype: DTypeLike = np.float32) -> Target:
    storage = host_storage(dtype)

    def costs(op: Op) -> list[Cost]:
        in_place = (op.weights, op.velocity) if isinstance(op, Update) else ()
        moved = bytes_moved(storage, op.tensors().values(), in_place)
        return [Cost(type(op).__name__, gemm_flops(op), sum(moved.values()))]

    # Channels are not padded here, so space-to-depth would save nothing.
    return Target(storage, ALL_FUSIONS - {"stem"}, costs)
