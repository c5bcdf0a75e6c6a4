"""Fits stored position embeddings to a network that keeps them on another grid, as timm does when it loads weights."""

import math

import numpy as np

from kilonet.graph.ops.parameter import ParameterFunction
from kilonet.graph.ops.resample import ResampleFunction, bicubic_matrix
from kilonet.graph.tensor import HostArray
from kilonet.network.definition import Definition


def with_fitted_positions(tensors: dict[str, HostArray], definition: Definition) -> dict[str, HostArray]:
    """An embedding is a parameter that the network resamples. One that is not for a square grid is left as it is."""
    fitted = dict(tensors)
    for index, resample in definition.indexed(ResampleFunction):
        embedding = definition.nodes[definition.nodes[index].inputs[0]].function
        if not isinstance(embedding, ParameterFunction) or (values := tensors.get(embedding.parameter.name)) is None:
            continue
        if values.ndim == 3 and values.shape != embedding.shape and values.shape[::2] == embedding.shape[::2]:
            kept, positions = np.split(values[0], [resample.prefix])
            if (side := math.isqrt(len(positions))) and side**2 == len(positions):
                rows, columns = (bicubic_matrix(side, target) for target in resample.grid)
                grid = columns @ np.tensordot(rows, positions.reshape(side, side, -1), 1)
                fitted[embedding.parameter.name] = np.vstack([kept, *grid], dtype=values.dtype)[None]
    return fitted
