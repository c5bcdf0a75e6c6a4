"""The CUDA backend's number formats, and what its launches cost."""

from functools import partial

import numpy as np

from kilonet.backends.convolution import product_flops
from kilonet.backends.cuda.launchers import launches_for
from kilonet.backends.target import Cost, Target
from kilonet.config.recipe import Precision
from kilonet.graph.ops import Op
from kilonet.graph.passes.fusion import ALL_FUSIONS
from kilonet.graph.tensor import MemorySpace, Storage, bfloat16


def cuda_target(precision: Precision) -> Target:
    operand = np.float32 if precision == "fp32" else bfloat16()
    storage = Storage(np.dtype(operand), np.dtype(np.float32), channel_multiple=8)
    return Target(storage, ALL_FUSIONS, partial(_costs, storage))


def _costs(storage: Storage, op: Op) -> list[Cost]:
    """An op's product is its first launch."""
    return [
        Cost(
            launch.kernel,
            0 if index else product_flops(op),
            launch.bytes_moved,
            max(
                (storage.nbytes(tensor) for tensor in launch.tensors() if tensor.space is MemorySpace.SCRATCH),
                default=0,
            ),
        )
        for index, launch in enumerate(launches_for(op, storage))
    ]
