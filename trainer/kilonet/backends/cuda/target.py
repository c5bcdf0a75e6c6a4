"""Describes the CUDA backend to the planner: its dtypes, channel padding, fusions and the cost of each op."""

from functools import partial

import numpy as np

from kilonet.backends.cuda.image_pipeline import pipeline_bytes
from kilonet.backends.cuda.launchers import launches_for
from kilonet.backends.cuda.launchers.overlap import group_conv_backward
from kilonet.backends.target import Cost, Target
from kilonet.config.recipe import Precision
from kilonet.graph.ops import Op
from kilonet.graph.passes.fusion import ALL_FUSIONS
from kilonet.graph.tensor import MemorySpace, Storage, bfloat16


def cuda_target(precision: Precision) -> Target:
    operand = np.float32 if precision == "fp32" else bfloat16()
    storage = Storage(np.dtype(operand), np.dtype(np.float32), channel_multiple=8)
    return Target(storage, ALL_FUSIONS, partial(_costs, storage), pipeline_bytes, group_conv_backward)


def _costs(storage: Storage, op: Op) -> list[Cost]:
    """Returns the cost of each of the op's launches."""
    costs = []
    for launch in launches_for(op, storage):
        scratch = tuple(tensor for tensor in launch.tensors() if tensor.space is MemorySpace.SCRATCH)
        costs.append(Cost(launch.kernel, launch.flops, launch.bytes_moved, scratch))
    return costs
