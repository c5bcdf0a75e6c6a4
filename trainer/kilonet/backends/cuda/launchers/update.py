"""Launches of update.cu."""

from kilonet.backends.cuda.launch import Launch
from kilonet.backends.cuda.launchers.base import WARP, Launcher, item_grid, launches
from kilonet.backends.cuda.sources import Module
from kilonet.backends.target import bytes_moved
from kilonet.graph import ops
from kilonet.graph.operation import GRADIENT_SCALE, STATISTIC_SCALE, sum_unit
from kilonet.graph.parameters import CHUNK
from kilonet.graph.tensor import Element
from kilonet.graph.update import RecordTotals, SgdUpdate


def _module(launcher: Launcher) -> Module:
    return launcher.module("update.cu", CHUNK=CHUNK)


@launches.register
def _sgd(op: SgdUpdate, launcher: Launcher) -> list[Launch]:
    packs = launcher.packs(op.weights)
    arrays = op.weights, op.operands, op.velocity, op.sums, op.roles, op.rates, op.settings, op.counts
    units = sum_unit(op.sums, GRADIENT_SCALE), sum_unit(op.sums, STATISTIC_SCALE)
    sgd = op.momentum, op.weight_decay, op.statistics_momentum, int(op.nesterov), *units
    moved = bytes_moved(launcher.storage, (op.weights, op.velocity), in_place=(op.weights, op.velocity))
    return [launcher.launch(_module(launcher), "sgd_update", item_grid(packs), *arrays, packs, sgd, moved=moved)]


@launches.register
def _record(op: RecordTotals, launcher: Launcher) -> list[Launch]:
    arguments = op.totals, op.overflow, op.latest, op.counts, sum_unit(op.totals, STATISTIC_SCALE)
    return [launcher.launch(_module(launcher), "record_totals", (1,), *arguments, threads=WARP)]


@launches.register
def _convert(op: ops.Convert, launcher: Launcher) -> list[Launch]:
    kernel, packs = "narrow_to_bf16" if op.y.element is Element.BF16 else "widen_from_bf16", launcher.packs(op.x)
    return [launcher.launch(_module(launcher), kernel, item_grid(packs), op.x, op.y, packs)]
