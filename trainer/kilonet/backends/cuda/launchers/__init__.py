"""For each op, the launches that run it. Tuples of arguments follow the structs in the `.cu` files, field by field."""

from kilonet.backends.cuda.launch import Launch
from kilonet.backends.cuda.launchers import (  # noqa: F401  (each module registers its ops)
    batch_norm,
    convolution,
    elementwise,
    input,
    layout,
    loss,
    pooling,
    update,
)
from kilonet.backends.cuda.launchers.base import Launcher, launches
from kilonet.backends.cuda.launchers.gemm import bitwise_identical_tiles
from kilonet.backends.cuda.launchers.tiles import TensorCoreTile
from kilonet.graph.ops import Op
from kilonet.graph.tensor import DType, MemorySpace, Storage

__all__ = ["bitwise_identical_tiles", "launches_for"]


def launches_for(op: Op, storage: Storage, tile: TensorCoreTile | None = None) -> list[Launch]:
    """A `tile` keeps the op's bits only if it is one of its `bitwise_identical_tiles`."""
    # An op without sums shares its modules with those that add exactly, which is the default.
    has_float_gradients = any(t.space is MemorySpace.GRADIENTS and t.dtype is DType.REAL for t in op.tensors().values())
    return launches(op, Launcher(storage, has_float_gradients, tile))
