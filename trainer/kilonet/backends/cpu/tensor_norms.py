"""The norms of weights and gradients, for gradient clipping and for the trust ratios of LARS and LAMB."""

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.binding import Binder, bind
from kilonet.backends.cpu.compiling import compiled
from kilonet.graph import ops
from kilonet.graph.ops import accumulator_unit
from kilonet.graph.parameters import CHUNK
from kilonet.graph.tensor import HostArray


@bind.register
def _bind_chunks(op: ops.ChunkSquares, binder: Binder) -> list[Call]:
    weights, x = (binder.array(tensor)[: op.weights.shape[0]].reshape(-1, CHUNK) for tensor in (op.weights, op.x))
    arrays: list[HostArray | None] = [weights, x, binder.array(op.y).reshape(-1, 2)]
    return [binder.by_rows(_chunk_squares, arrays, accumulator_unit(op.x, op.fixed_scale))]


@bind.register
def _bind_tensors(op: ops.TensorSquares, binder: Binder) -> list[Call]:
    x, bounds, y = (binder.array(tensor).reshape(-1, 2) for tensor in (op.x, op.bounds, op.y))
    return [binder.by_rows(_tensor_squares, [bounds, y], x)]


@bind.register
def _bind_clip(op: ops.ClipFactor, binder: Binder) -> list[Call]:
    squares, y = binder.array(op.squares), binder.array(op.y)

    def clip() -> None:
        y[0] = min(op.max_norm / (np.sqrt(squares[1::2].sum()) + 1e-6), 1)

    return [binder.threads.parallel([[clip]])]


@bind.register
def _bind_trust(op: ops.TrustRatio, binder: Binder) -> list[Call]:
    squares, y, clip = binder.array(op.squares), binder.array(op.y), binder.array(op.clip) if op.clip else 1

    def trust() -> None:
        weights, x = np.sqrt(squares[::2]), clip * np.sqrt(squares[1::2])
        ratios = op.coefficient * weights / (x + op.weight_decay * weights + op.epsilon)
        y[:] = np.where((weights > 0) & (x > 0), ratios, 1)

    return [binder.threads.parallel([[trust]])]


@compiled
def _chunk_squares(weights: HostArray, x: HostArray, y: HostArray, unit: float) -> None:
    for chunk in range(len(y)):
        first = second = 0.0
        for i in range(weights.shape[1]):
            first += np.float64(weights[chunk, i]) ** 2
            second += (x[chunk, i] * unit) ** 2
        y[chunk, 0], y[chunk, 1] = first, second


@compiled
def _tensor_squares(bounds: HostArray, y: HostArray, x: HostArray) -> None:
    for tensor in range(len(y)):
        first = second = 0.0
        for chunk in range(bounds[tensor, 0], bounds[tensor, 1]):
            first, second = first + x[chunk, 0], second + x[chunk, 1]
        y[tensor, 0], y[tensor, 1] = first, second
