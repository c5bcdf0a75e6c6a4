"""The recipe keys that change a model's layers."""

from collections.abc import Sequence

from kilonet.config.recipe import Recipe
from kilonet.errors import InputError
from kilonet.layers import Convolution, Layer, Shortcut

MODIFYING_KEYS = ("blurpool", "zero_init", "stochastic_depth")


def modified(layers: Sequence[Layer], recipe: Recipe) -> tuple[Layer, ...]:
    """The layers with the recipe's `blurpool`, `zero_init` and `stochastic_depth` applied."""
    changes: list[dict[str, object]] = [{} for _ in layers]
    convolutions = [(index, layer) for index, layer in enumerate(layers) if isinstance(layer, Convolution)]
    if recipe.blurpool:
        strided = [index for index, layer in convolutions[1:] if layer.stride > 1]
        if not strided:
            raise InputError("blurpool: the model has no strided convolution after its first")
        for index in strided:
            changes[index]["blur"] = True
    if not recipe.zero_init:
        for index, convolution in convolutions:
            if convolution.scale_init == 0:
                changes[index]["scale_init"] = 1.0
    if recipe.stochastic_depth:
        shortcuts = [index for index, layer in enumerate(layers) if index > 0 and isinstance(layer, Shortcut)]
        if not shortcuts:
            raise InputError("stochastic_depth: the model has no shortcuts")
        for block, shortcut in enumerate(shortcuts):
            # The probability rises linearly with depth from 0, as in timm.
            depth = block / (len(shortcuts) - 1) if len(shortcuts) > 1 else 1
            changes[_branch_end(layers, shortcut)]["drop_path"] = recipe.stochastic_depth * depth
    return tuple(
        layer.model_copy(update=change) if change else layer for layer, change in zip(layers, changes, strict=True)
    )


def _branch_end(layers: Sequence[Layer], index: int) -> int:
    """The index of the last layer of the residual branch that ends at the shortcut `index`.

    It is the layer before the shortcut, unless that one reads from further back, as a projection does.
    """
    shortcut = layers[index]
    assert isinstance(shortcut, Shortcut)
    names = {layer.name_at(earlier): earlier for earlier, layer in enumerate(layers[:index])}
    reference = shortcut.input if layers[index - 1].input is None or shortcut.input is not None else shortcut.source
    if reference is None:
        return index - 1
    # A wrong reference is reported when the network is traced.
    return names.get(reference, 0) if isinstance(reference, str) else reference % index
