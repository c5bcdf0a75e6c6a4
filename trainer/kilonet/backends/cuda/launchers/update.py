"""Launches of update.cu."""

from kilonet.backends.cuda.device import Launch
from kilonet.backends.cuda.launchers.base import WARP, Launcher, item_grid, launches
from kilonet.backends.cuda.sources import Module
from kilonet.graph import ops
from kilonet.graph.parameters import CHUNK
from kilonet.graph.tensor import Element


def _module(launcher: Launcher) -> Module:
    return launcher.module("update.cu", CHUNK=CHUNK)


@launches.register
def _sgd(op: ops.SgdUpdate, launcher: Launcher) -> list[Launch]:
    packs = launcher.packs(op.weights)
    arrays = op.weights, op.operands, op.velocity, op.sums, op.roles, op.settings, op.counts
    units = ops.sum_unit(op.sums, ops.GRADIENT_SCALE), ops.sum_unit(op.sums, ops.STATISTIC_SCALE)
    sgd = op.momentum, op.weight_decay, op.statistics_momentum, int(op.nesterov), *units
    return [launcher.launch(_module(launcher), "sgd_update", item_grid(packs), *arrays, packs, sgd)]


@launches.register
def _record(op: ops.RecordTotals, launcher: Launcher) -> list[Launch]:
    arguments = op.totals, op.overflow, op.latest, op.counts, ops.sum_unit(op.totals, ops.STATISTIC_SCALE)
    return [launcher.launch(_module(launcher), "record_totals", (1,), *arguments, threads=WARP)]


@launches.register
def _convert(op: ops.Convert, launcher: Launcher) -> list[Launch]:
    kernel, packs = "narrow_to_bf16" if op.y.element is Element.BF16 else "widen_from_bf16", launcher.packs(op.x)
    return [launcher.launch(_module(launcher), kernel, item_grid(packs), op.x, op.y, packs)]
