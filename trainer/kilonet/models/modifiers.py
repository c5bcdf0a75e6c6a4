"""The recipe keys that change a model's layers."""

from collections.abc import Sequence

from kilonet.config.recipe import Recipe
from kilonet.errors import InputError
from kilonet.layers import Convolution, Layer, Shortcut

MODIFYING_KEYS = ("blurpool", "zero_init", "stochastic_depth")


def modified(layers: Sequence[Layer], recipe: Recipe) -> tuple[Layer, ...]:
    changes: list[dict[str, object]] = [{} for _ in layers]
    convolutions = [(index, layer) for index, layer in enumerate(layers) if isinstance(layer, Convolution)]
    if recipe.blurpool:
        if not (strided := [index for index, layer in convolutions[1:] if layer.stride > 1]):
            raise InputError("blurpool: the model has no strided convolution after its first")
        for index in strided:
            changes[index]["blur"] = True
    if not recipe.zero_init:
        for index in (index for index, layer in convolutions if layer.scale_init == 0):
            changes[index]["scale_init"] = 1.0
    if recipe.stochastic_depth:
        if not (
            branches := [_branch_end(layers, i) for i, layer in enumerate(layers) if i and isinstance(layer, Shortcut)]
        ):
            raise InputError("stochastic_depth: the model has no shortcuts")
        for place, index in enumerate(branches):
            # Rising from 0, as in timm.
            changes[index]["drop_path"] = recipe.stochastic_depth * (place / (len(branches) - 1) if branches[1:] else 1)
    return tuple(layer.model_copy(update=own) if own else layer for layer, own in zip(layers, changes, strict=True))


def _branch_end(layers: Sequence[Layer], index: int) -> int:
    """The layer before the shortcut, unless that one reads from further back, as a projection does."""
    shortcut = layers[index]
    assert isinstance(shortcut, Shortcut)
    names = {layer.name_at(place): place for place, layer in enumerate(layers[:index])}
    reference = shortcut.input if layers[index - 1].input is None or shortcut.input is not None else shortcut.source
    if reference is None:
        return index - 1
    # A wrong reference is reported when the network is traced.
    return names.get(reference, 0) if isinstance(reference, str) else reference % index
