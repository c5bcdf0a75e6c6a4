"""Starts a new run from another model's weights."""

from dataclasses import replace
from typing import NamedTuple

from kilonet.config.recipe import Recipe
from kilonet.errors import InputError
from kilonet.formats.files import index_names
from kilonet.formats.imagenet import plain_name
from kilonet.formats.pretrained import Pretrained
from kilonet.formats.snapshot import Snapshot
from kilonet.network import Network, classifier_index

# Weights learn these with their images, so a recipe that does not set them takes them over.
IMAGE_KEYS = ("mean", "std", "interpolation")


class Transfer(NamedTuple):
    snapshot: Snapshot
    notes: list[str]


def with_keys(snapshot: Snapshot, keys: dict[str, object]) -> Snapshot:
    recipe = Recipe.model_validate(snapshot.recipe.model_dump(exclude_unset=True) | keys)
    return replace(snapshot, recipe=recipe, network=replace(snapshot.network, preprocessing=recipe.preprocessing))


def transfer(given: Pretrained, new: Snapshot) -> Transfer:
    """`new` has no weights yet. It gets a new classifier unless the classes are the same."""
    network, recipe = new.network, new.recipe
    head = network.parameters_from(classifier_index(network.layers) or 0)
    keeps_head = _has_same_classes(given, new, head)
    taken = {name: values for name, values in given.tensors.items() if keeps_head or name not in head}
    # Darknet's files may leave layers out. In any other, a missing tensor means another architecture.
    fresh = [name for name in network.parameters if name not in taken and (given.seen is not None or name in head)]
    weights = taken | {name: network.initial_tensor(name, recipe.seed) for name in fresh}
    try:
        network.check_weights(weights, given.origin)
    except InputError as error:
        raise InputError(f"{error}{f'; give model={given.architecture}' if given.architecture else ''}") from None
    notes = [f"init    loaded {len(taken)} of {len(weights)} tensors from {given.origin}"]
    if body := [name for name in fresh if name not in head]:
        notes.append(f"init    the file leaves out {_layers_of(network, body)}, which will start afresh")
    if any(name in head for name in fresh):
        notes.append(f"init    replaced the classifier, {_layers_of(network, head)}, for {network.classes} classes")
    theirs = {key: given.recipe_keys[key] for key in IMAGE_KEYS if key in given.recipe_keys}
    differing = {key: value for key, value in theirs.items() if value != getattr(recipe, key)}
    for key, value in differing.items():
        is_set = key in recipe.model_fields_set
        notes.append(
            f"init    {key} {value} is {'not taken over, as the recipe has its own' if is_set else 'taken over'}"
        )
    adopted = {key: value for key, value in differing.items() if key not in recipe.model_fields_set}
    return Transfer(with_keys(replace(new, weights=weights), adopted), notes)


def _has_same_classes(given: Pretrained, new: Snapshot, head: list[str]) -> bool:
    """Where either has no names, the same number will do."""
    parameters, unnamed = new.network.parameters, ((), index_names(new.network.classes))
    if any(given.tensors[name].shape != parameters[name].file_shape for name in head if name in given.tensors):
        return False
    if given.class_names in unnamed or new.class_names in unnamed:
        return True
    return list(map(plain_name, given.class_names)) == list(map(plain_name, new.class_names))


def _layers_of(network: Network, tensors: list[str]) -> str:
    first, last = (network.layer_of(name) for name in (tensors[0], tensors[-1]))
    return first if first == last else f"{first} to {last}"
