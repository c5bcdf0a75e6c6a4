"""Builds the definition of a list of layers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kilonet.errors import InputError
from kilonet.graph.ops.parameter import IdentityFunction, StopBackwardFunction
from kilonet.graph.ops.pointwise import DropoutFunction
from kilonet.layers.base import Layer, LayerScope
from kilonet.layers.joins import Shortcut
from kilonet.layers.losses import Cost, LossLayer
from kilonet.network.builder import Builder
from kilonet.network.definition import Definition
from kilonet.network.source import ModelSource

MAX_LAYERS = 5000
# A salt gives each random node its own numbers. Layers use their indices, so drop path's salts start past those.
_DROP_PATH_SALT = 1 << 20


@dataclass(frozen=True)
class LayerList(ModelSource):
    """The layers of a YAML list, of `layers()` or of an earlier release's checkpoint. A cfg subclasses this."""

    layers: tuple[Layer, ...]
    locations: tuple[str, ...] = ()  # for messages: the file and line of each layer, if they are known

    def define(self, name: str, image_shape: tuple[int, ...], classes: int) -> Definition:
        return self._built(name, image_shape, classes, len(self.layers)).definition()

    def output_size(self, name: str, image_shape: tuple[int, ...]) -> int:
        """The number of values that the layers before the loss give for one image."""
        losses = (index for index, layer in enumerate(self.layers) if isinstance(layer, LossLayer))
        return math.prod(self._built(name, image_shape, 1, next(losses, len(self.layers))).outputs[-1].shape[1:])

    def identity(self) -> dict[str, object]:
        keys = {
            f"layer {index}'s {key}": value for index, layer in enumerate(self.layers) for key, value in _keys(layer)
        }
        return {"the model": f"a list of {len(self.layers)} layers"} | keys

    def _built(self, name: str, image_shape: tuple[int, ...], classes: int, end: int) -> Builder:
        builder, branch_ends = Builder(image_shape, classes), _branch_ends(self.layers)
        indices: dict[str, int] = {}
        outputs: list[int] = []
        for index, layer in enumerate(self.layers[:end]):
            label = f"{layer.type} '{layer.name}'" if layer.name else layer.type
            location = f"{self.locations[index] if self.locations else name}: layer {index} ({label})"
            scope = LayerScope(builder, layer, index, location, indices, outputs)
            try:
                outputs.append(self._add_layer(scope, ends_branch=index in branch_ends))
            except InputError as error:
                raise InputError(f"{location}: {error}") from None
            indices[scope.name], builder.module_types[scope.name] = index, layer.type
        return builder

    def _add_layer(self, scope: LayerScope, *, ends_branch: bool) -> int:
        layer, first_node = scope.layer, len(scope.builder.nodes)
        if scope.name in scope.earlier_indices:
            raise InputError("an earlier layer has the same name")
        is_loss, following = isinstance(layer, LossLayer), self.layers[scope.index + 1 : scope.index + 2]
        if is_loss and following and not isinstance(following[0], Cost):
            raise InputError("a loss must be the last layer")
        y = layer.build(scope, first_node - 1 if layer.input is None else scope.earlier(layer.input))
        if (layer.drop_path or ends_branch) and not is_loss:
            salt = _DROP_PATH_SALT + scope.index
            y = scope.add(
                DropoutFunction(probability=layer.drop_path, salt=salt, by_image=True, ends_branch=ends_branch), y
            )
        if layer.stop_backward:
            y = scope.add(StopBackwardFunction(), y)
        return y if y >= first_node else scope.add(IdentityFunction(), y)


def _keys(layer: Layer) -> list[tuple[str, Any]]:
    return [("type", layer.type), *layer.model_dump(mode="json", by_alias=True).items()]


def _branch_ends(layers: Sequence[Layer]) -> set[int]:
    """The last layer of each shortcut's residual branch, as a list has no DropPath to mark it.

    It is the layer before the shortcut, unless that one reads from further back, as a projection does.
    """
    ends, indices = set(), {layer.name_at(index): index for index, layer in enumerate(layers)}
    for index, layer in enumerate(layers):
        if index > 0 and isinstance(layer, Shortcut):
            follows_projection = layer.input is None and layers[index - 1].input is not None
            reference = layer.source if follows_projection else -1 if layer.input is None else layer.input
            # A wrong reference is reported when its layer is built.
            ends.add(indices.get(reference, 0) if isinstance(reference, str) else reference % index)
    return ends
