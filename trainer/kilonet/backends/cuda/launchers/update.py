"""Launchers for the optimiser step: update.cu and tensor_norms.cu."""

from dataclasses import replace

from kilonet.backends.cuda.launch import Launch
from kilonet.backends.cuda.launchers.base import BLOCK, WARP, Launcher, item_grid, launches, warp_grid
from kilonet.backends.cuda.sources import Module
from kilonet.backends.target import bytes_moved
from kilonet.graph import ops
from kilonet.graph.ops import STATISTIC_SCALE, accumulator_unit
from kilonet.graph.parameters import CHUNK
from kilonet.graph.tensor import DType


def _module(launcher: Launcher) -> Module:
    return launcher.module("update.cu", CHUNK=CHUNK)


@launches.register
def _update(op: ops.Update, launcher: Launcher) -> list[Launch]:
    vecs = launcher.vecs(op.weights)
    arrays = op.weights, op.operands, op.velocity, op.gradients, op.roles, op.settings, op.counts
    units = accumulator_unit(op.gradients, op.fixed_scale), accumulator_unit(op.gradients, STATISTIC_SCALE)
    sgd = op.momentum, op.weight_decay, op.statistics_momentum, int(op.nesterov), *units
    extras = op.lr_scales, op.clip, op.direction, op.trust_ratios, op.owners
    moved = bytes_moved(launcher.storage, (op.weights, op.velocity), in_place=(op.weights, op.velocity))
    moved[op.velocity] -= 2 * launcher.storage.floating.itemsize * op.statistics_size
    moved[op.gradients] = 2 * launcher.storage.dtype(op.gradients).itemsize * op.weights.shape[0]  # not the totals
    if op.direction == op.velocity:
        moved[op.velocity] //= 2  # the kernel only reads it
    elif op.direction:
        moved[op.velocity] = 0  # the kernel does not touch it
    return [launcher.launch(_module(launcher), "update", item_grid(vecs), *arrays, vecs, sgd, extras, moved=moved)]


@launches.register
def _adam(op: ops.AdamDirection, launcher: Launcher) -> list[Launch]:
    size, moments = op.weights.shape[0], (op.first, op.second)
    arrays = op.weights, *moments, op.direction, op.gradients, op.roles, op.settings, op.counts, op.clip
    adam = (
        *(1.0 - beta for beta in op.betas),
        op.epsilon,
        op.weight_decay,
        op.l2,
        accumulator_unit(op.gradients, op.fixed_scale),
    )
    moved = bytes_moved(launcher.storage, moments, in_place=moments)
    moved[op.gradients] = launcher.storage.nbytes(op.gradients)
    return [launcher.launch(_module(launcher), "adam_direction", item_grid(size), *arrays, size, adam, moved=moved)]


@launches.register
def _rmsprop(op: ops.RmsPropMomentum, launcher: Launcher) -> list[Launch]:
    size, state = op.weights.shape[0], (op.velocity, op.squares)
    arrays = op.weights, *state, op.gradients, op.roles, op.settings, op.counts, op.clip
    rule = op.momentum, 1.0 - op.alpha, op.epsilon, op.l2, accumulator_unit(op.gradients, op.fixed_scale)
    moved = bytes_moved(launcher.storage, state, in_place=state)
    moved[op.gradients] = launcher.storage.nbytes(op.gradients)
    return [launcher.launch(_module(launcher), "rmsprop_momentum", item_grid(size), *arrays, size, rule, moved=moved)]


@launches.register
def _average(op: ops.UpdateEma, launcher: Launcher) -> list[Launch]:
    vecs, moved = launcher.vecs(op.weights), bytes_moved(launcher.storage, [op.average], in_place=[op.average])
    arguments = op.weights, op.average, op.settings, op.counts, vecs
    return [launcher.launch(_module(launcher), "update_average", item_grid(vecs), *arguments, moved=moved)]


@launches.register
def _swap(op: ops.SwapEma, launcher: Launcher) -> list[Launch]:
    vecs = launcher.vecs(op.weights)
    arguments = op.weights, op.operands, op.average, vecs
    return [launcher.launch(_module(launcher), "swap_average", item_grid(vecs), *arguments)]


@launches.register
def _chunk_squares(op: ops.ChunkSquares, launcher: Launcher) -> list[Launch]:
    module = replace(launcher, has_float_gradients=op.x.dtype is DType.FLOAT).module("tensor_norms.cu", CHUNK=CHUNK)
    chunks, moved = op.weights.shape[0] // CHUNK, {op.x: launcher.storage.nbytes(op.x)}
    arguments = op.weights, op.x, op.y, chunks, accumulator_unit(op.x, op.fixed_scale)
    return [launcher.launch(module, "chunk_squares", warp_grid(chunks), *arguments, moved=moved)]


@launches.register
def _tensor_squares(op: ops.TensorSquares, launcher: Launcher) -> list[Launch]:
    module, grid = launcher.module("tensor_norms.cu", CHUNK=CHUNK), (op.y.shape[0] // 2,)
    return [launcher.launch(module, "tensor_squares", grid, op.x, op.bounds, op.y, shared_bytes=8 * BLOCK // WARP)]


@launches.register
def _clip(op: ops.ClipFactor, launcher: Launcher) -> list[Launch]:
    arguments = op.squares, op.y, op.squares.shape[0] // 2, op.max_norm
    return [
        launcher.launch(launcher.module("tensor_norms.cu", CHUNK=CHUNK), "clip_factor", (1,), *arguments, threads=WARP)
    ]


@launches.register
def _trust(op: ops.TrustRatio, launcher: Launcher) -> list[Launch]:
    tensors, module = op.y.shape[0], launcher.module("tensor_norms.cu", CHUNK=CHUNK)
    arguments = op.squares, op.clip, op.y, tensors, op.coefficient, op.weight_decay, op.epsilon
    return [launcher.launch(module, "trust_ratios", item_grid(tensors), *arguments)]


@launches.register
def _record(op: ops.RecordTotals, launcher: Launcher) -> list[Launch]:
    arguments = op.totals, op.overflow, op.latest, op.counts, accumulator_unit(op.totals, STATISTIC_SCALE)
    return [launcher.launch(_module(launcher), "record_totals", (1,), *arguments, threads=WARP)]


@launches.register
def _convert(op: ops.Convert, launcher: Launcher) -> list[Launch]:
    kernel, vecs = "narrow_to_bf16" if op.y.dtype is DType.BF16 else "widen_from_bf16", launcher.vecs(op.x)
    return [launcher.launch(_module(launcher), kernel, item_grid(vecs), op.x, op.y, vecs)]
