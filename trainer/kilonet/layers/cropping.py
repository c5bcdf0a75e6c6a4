"""A layer that crops its input inside the network."""

from typing import ClassVar

from kilonet.config.section import Count
from kilonet.errors import InputError
from kilonet.graph import ops
from kilonet.graph.graph import Graph
from kilonet.graph.tensor import Tensor
from kilonet.layers.base import Layer, describe_shape


class Crop(Layer):
    """Cuts a random window from each image in training, and otherwise the central one. `adjust` maps x to 2x - 1."""

    type: ClassVar[str] = "crop"
    height: Count
    width: Count
    flip: bool = False
    adjust: bool = False

    def emit(self, graph: Graph, name: str, x: Tensor) -> Tensor:
        count, height, width, channels = x.shape
        if self.height > height or self.width > width:
            raise InputError(f"cannot cut {self.height} x {self.width} from its {describe_shape(x)} input")
        y = Tensor(name, (count, self.height, self.width, channels))
        scale, shift = (2.0, -1.0) if self.adjust else (1.0, 0.0)
        keys = graph.keys if graph.training else None
        graph.ops.append(ops.Crop(x, keys, y, scale, shift, self.flip, salt=len(graph.layer_outputs)))
        return y
