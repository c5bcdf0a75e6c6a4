"""Turns each op into the kernel launches that run it.

Each module here registers launchers for the kernels of one or two `.cu` files. A tuple among a launch's arguments is a
struct in that file, field by field. The emulator checks every field's type against the kernel's.
"""

from collections.abc import Mapping

from kilonet.backends.cuda.launch import Launch
from kilonet.backends.cuda.launchers.base import Launcher, launches
from kilonet.backends.cuda.launchers.gemm import bitwise_identical_tiles
from kilonet.backends.cuda.launchers.tiles import TensorCoreTile
from kilonet.graph.ops import Op
from kilonet.graph.tensor import DType, MemorySpace, Storage
from kilonet.host.modules import import_submodules

__all__ = ["bitwise_identical_tiles", "launches_for"]

import_submodules(__name__)


def launches_for(op: Op, storage: Storage, tiles: Mapping[Op, TensorCoreTile] | None = None) -> list[Launch]:
    """Returns the launches that run an op, in order.

    `tiles` overrides the default tile of the op, or of the GEMMs that it groups. The results are unchanged only if
    `bitwise_identical_tiles` lists those tiles.
    """
    # Only the update's kernels are compiled for one dtype of gradient buffer. Fixed point is the default.
    has_float_gradients = any(
        tensor.space is MemorySpace.GRADIENTS and tensor.dtype is DType.FLOAT for tensor in op.tensors().values()
    )
    return launches(op, Launcher(storage, has_float_gradients, tiles or {}))
