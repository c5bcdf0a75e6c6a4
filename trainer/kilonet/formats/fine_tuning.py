"""Starts from another model's weights."""

from dataclasses import replace
from typing import NamedTuple

from kilonet.errors import InputError
from kilonet.formats.files import index_names
from kilonet.formats.imagenet import plain_name
from kilonet.formats.snapshot import Snapshot
from kilonet.formats.timm import is_of_head
from kilonet.formats.weights import FUNCTION_KEYS, Pretrained, weights_source
from kilonet.layers.network import Network
from kilonet.models.blueprint import Blueprint, with_outputs
from kilonet.models.definitions import dump_layers
from kilonet.models.lookup import model_names, with_source


class Transfer(NamedTuple):
    snapshot: Snapshot
    notes: list[str]


def adopting(
    blueprint: Blueprint, given: Pretrained, class_names: tuple[str, ...], is_branch: bool
) -> tuple[Blueprint, list[str]]:
    """With the keys that decide what the weights compute, unless the user set them, and a note on each difference."""
    # New photographs should stand upright however the weights' own were decoded, but a branch goes on as it was.
    wanted = (*FUNCTION_KEYS, "decoding") if is_branch else FUNCTION_KEYS
    keys = {key: given.recipe_keys[key] for key in wanted if key in given.recipe_keys}
    if blueprint.recipe.needs_weights and (model := _model_of(given)):
        keys["model"] = model
    is_fitted = given.class_names != index_names(len(class_names)) and _are_the_same(given.class_names, class_names)
    own = keys | {"fit_classifier": False} if is_fitted else keys
    adopted = with_source(blueprint, weights_source(given.origin, own))
    notes = []
    for key, value in keys.items():
        if value != getattr(blueprint.recipe, key) and not isinstance(value, list):
            outcome = "not taken over, as you set it" if adopted.resolution.is_users(key) else "taken over"
            notes.append(f"init    {key} {value} is {outcome}")
    return adopted, notes


def transfer(given: Pretrained, new: Snapshot) -> Transfer:
    """`new` has no weights yet. It gets a new classifier unless the classes are the same."""
    network, recipe = new.network, new.recipe
    tensors, head = given.tensors_for(network), network.head
    keeps_head = _has_same_classes(given, new)
    if not keeps_head:
        layer = network.layer_of(head[0])
        body = network.parameters.keys() - head
        tensors = {n: own for n, own in tensors.items() if n in body or not (n in head or is_of_head(n, layer))}
    fresh = [name for name in network.parameters if name not in tensors and (given.may_omit_layers or name in head)]
    weights = tensors | {name: network.initial_tensor(name, recipe.seed) for name in fresh}
    try:
        network.check_weights(weights, given.origin)
    except InputError as error:
        raise InputError(f"{error}{f'; give model={given.architecture}' if given.architecture else ''}") from None
    notes = [f"init    loaded {len(tensors)} of {len(weights)} tensors from {given.origin}"]
    if left_out := [name for name in fresh if name not in head]:
        notes.append(f"init    the file leaves out {_layers_of(network, left_out)}, which will start afresh")
    if not keeps_head:
        notes.append(f"init    replaced the classifier, {_layers_of(network, head)}, for {network.classes} classes")
    return Transfer(replace(new, weights=weights), notes)


def _model_of(given: Pretrained) -> object:
    """A name if it has one, and otherwise its layers, as their file may be gone."""
    if not (stored := given.stored):
        return given.architecture
    if stored.recipe.model in model_names():
        return stored.recipe.model
    return dump_layers(with_outputs(stored.network.layers, "classes"))


def _has_same_classes(given: Pretrained, new: Snapshot) -> bool:
    """Where either has no names, the same number will do."""
    network, unnamed = new.network, ((), index_names(new.network.classes))
    shapes = {name: values.shape for name, values in given.tensors_for(network).items()}
    if any(shapes.get(name) != network.parameters[name].file_shape for name in network.head):
        return False
    return (
        given.class_names in unnamed or new.class_names in unnamed or _are_the_same(given.class_names, new.class_names)
    )


def _are_the_same(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    return list(map(plain_name, first)) == list(map(plain_name, second))


def _layers_of(network: Network, tensors: list[str]) -> str:
    first, last = (network.layer_of(name) for name in (tensors[0], tensors[-1]))
    return first if first == last else f"{first} to {last}"
