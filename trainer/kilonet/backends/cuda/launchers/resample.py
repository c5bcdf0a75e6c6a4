"""The launcher for resample.cu."""

from kilonet.backends.cuda.launch import Launch
from kilonet.backends.cuda.launchers.base import Launcher, launches
from kilonet.graph.ops.resample import Resample


@launches.register
def _resample(op: Resample, launcher: Launcher) -> list[Launch]:
    rows, columns = ((source, target, int(op.transposed)) for source, target in zip(op.source, op.target, strict=True))
    arguments = op.x, op.y, launcher.stored_channels(op.y), op.prefix, rows, columns
    weight_bytes = 4 * sum(op.target if op.transposed else op.source)
    return [launcher.launch("resample.cu", "resample", (op.y.pixels,), *arguments, shared_bytes=weight_bytes)]
