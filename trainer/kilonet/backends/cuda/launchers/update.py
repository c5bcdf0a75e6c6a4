"""Launches of update.cu."""

from kilonet.backends.cuda.device import Launch
from kilonet.backends.cuda.launchers.base import WARP, Launcher, item_grid, launches
from kilonet.backends.cuda.sources import Module
from kilonet.graph import ops
from kilonet.graph.parameters import CHUNK


def _module(launcher: Launcher) -> Module:
    return launcher.module("update.cu", CHUNK=CHUNK)


@launches.register
def _sgd(op: ops.SgdUpdate, launcher: Launcher) -> list[Launch]:
    packs = launcher.packs(op.weights)
    arrays = op.weights, op.operands, op.velocity, op.sums, op.roles, op.settings
    sgd = op.momentum, op.weight_decay, op.statistics_momentum, int(op.nesterov)
    return [launcher.launch(_module(launcher), "sgd_update", item_grid(packs), *arrays, packs, sgd)]


@launches.register
def _record(op: ops.RecordTotals, launcher: Launcher) -> list[Launch]:
    return [launcher.launch(_module(launcher), "record_totals", (1,), op.totals, op.latest, op.counts, threads=WARP)]
