"""Describes the CUDA backend to the planner: its dtypes, channel padding, fusions and the cost of each op."""

from functools import partial

import numpy as np

from kilonet.backends.convolution import gemm_flops
from kilonet.backends.cuda.launchers import launches_for
from kilonet.backends.target import Cost, Target
from kilonet.config.recipe import Precision
from kilonet.graph.ops import Op
from kilonet.graph.passes.fusion import ALL_FUSIONS
from kilonet.graph.tensor import MemorySpace, Storage, bfloat16


def cuda_target(precision: Precision) -> Target:
    operand = np.float32 if precision == "fp32" else bfloat16()
    storage = Storage(np.dtype(operand), np.dtype(np.float32), channel_multiple=8)
    return Target(storage, ALL_FUSIONS - {"residuals", "epilogues", "biases"}, partial(_costs, storage))


def _costs(storage: Storage, op: Op) -> list[Cost]:
    """Returns the cost of each of the op's launches. An op's GEMM, and so all of its FLOPs, is in its first launch."""
    costs = []
    for index, launch in enumerate(launches_for(op, storage)):
        flops = gemm_flops(op) if index == 0 else 0
        scratch_sizes = [storage.nbytes(tensor) for tensor in launch.tensors() if tensor.space is MemorySpace.SCRATCH]
        costs.append(Cost(launch.kernel, flops, launch.bytes_moved, max(scratch_sizes, default=0)))
    return costs
