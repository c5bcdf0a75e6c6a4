"""Ops that prepare a micro-batch for the first layer: mixup and cutmix, and normalising."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from kilonet.graph.function import Function
from kilonet.graph.graph import Graph
from kilonet.graph.onnx import OnnxBuilder, to_onnx
from kilonet.graph.ops.base import Op
from kilonet.graph.tensor import DType, HostArray, Tensor


class MixupParams(NamedTuple):
    """One image's row of the graph's `mixup_params`. Its partner is the image before it in the micro-batch.

    `label_share` and `pixel_share` are mixup's lambda: the weight of the image's own label, and of its own pixels.
    Inside the box, which is cutmix's, all pixels come from the partner.
    """

    label_share: float = 1.0
    pixel_share: float = 1.0  # applies outside the box
    top: int = 0
    left: int = 0
    bottom: int = 0
    right: int = 0


@dataclass(frozen=True, eq=False)
class Mixup(Op):
    """Mixup and cutmix of uint8 images. The result is rounded to the nearest integer."""

    x: Tensor
    mixup_params: Tensor
    y: Tensor


def apply_mixup(x: HostArray, mixup_params: HostArray, y: HostArray, images: slice = slice(None)) -> None:
    """Computes the `Mixup` op in NumPy, for those images of the micro-batch."""
    for image in range(len(x))[images]:
        params, partner = MixupParams(*mixup_params[image]), x[image - 1]
        share = params.pixel_share
        y[image] = x[image] if share == 1 else np.rint(share * x[image] + (1 - share) * partner)
        top, left, bottom, right = map(int, (params.top, params.left, params.bottom, params.right))
        y[image, top:bottom, left:right] = partner[top:bottom, left:right]


@dataclass(frozen=True, eq=False)
class NormalizeImages(Op):
    """y = x * scale + shift for each channel, from uint8 or float images.

    A `fold` adds space-to-depth: each square of that side becomes one pixel, in row, column, colour order. The squares
    start `pad` before the image, and hold zeros outside it.
    """

    x: Tensor
    y: Tensor
    scale: tuple[float, ...]
    shift: tuple[float, ...]
    fold: int = 1
    pad: int = 0


@dataclass(frozen=True, eq=False)
class FoldWeights(Op):
    """y = the weights x, rearranged to match the space-to-depth of `NormalizeImages`."""

    x: Tensor
    y: Tensor
    fold: int


class InputFunction(Function):
    """The first node of every network: the images, mixed and normalised."""

    kind: ClassVar[str] = "input"

    def emit(self, graph: Graph) -> Tensor:
        images = graph.images
        if graph.objective.mixes:
            shape = images.shape[0], len(MixupParams._fields)
            graph.mixup_params, images = (
                Tensor("mixup_params", shape, DType.FLOAT, channel_axes=()),
                images.like("mixed"),
            )
            graph.ops.append(Mixup(graph.images, graph.mixup_params, images))
        y = graph.tensor(images.shape)
        graph.ops.append(NormalizeImages(images, y, *graph.normalization))
        return y


@to_onnx.register
def _input_to_onnx(op: NormalizeImages, node: OnnxBuilder) -> None:
    node.values[op.y] = node.values[op.x]
