"""Layers that have no parameters and mix no pixels: an activation, dropout and a crop."""

from typing import ClassVar

from kilonet.config.section import Count, Fraction
from kilonet.graph.ops.layout import CropFunction
from kilonet.graph.ops.pointwise import DropoutFunction
from kilonet.layers.activations import ActivationName
from kilonet.layers.base import Layer, LayerScope


class Activation(Layer):
    type: ClassVar[str] = "activation"
    activation: ActivationName

    def build(self, scope: LayerScope, x: int) -> int:
        return scope.activate(x, self.activation)


class Dropout(Layer):
    type: ClassVar[str] = "dropout"
    probability: Fraction = 0.5

    def build(self, scope: LayerScope, x: int) -> int:
        return scope.add(DropoutFunction(probability=self.probability, salt=scope.index), x)


class Crop(Layer):
    """Cuts a random window from each image in training, and otherwise the central one. `adjust` maps x to 2x - 1."""

    type: ClassVar[str] = "crop"
    height: Count
    width: Count
    flip: bool = False
    adjust: bool = False

    def build(self, scope: LayerScope, x: int) -> int:
        crop = CropFunction(height=self.height, width=self.width, flip=self.flip, adjust=self.adjust, salt=scope.index)
        return scope.add(crop, x)
