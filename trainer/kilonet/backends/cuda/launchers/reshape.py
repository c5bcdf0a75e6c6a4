"""The launcher for reshape.cu."""

from kilonet.backends.cuda.launch import Launch
from kilonet.backends.cuda.launchers.base import Launcher, item_grid, launches
from kilonet.graph.ops.reshape import Reshape


@launches.register
def _reshape(op: Reshape, launcher: Launcher) -> list[Launch]:
    vecs = launcher.vecs(op.y)
    return [launcher.launch("reshape.cu", "reshape", item_grid(vecs), op.x, op.y, vecs)]
