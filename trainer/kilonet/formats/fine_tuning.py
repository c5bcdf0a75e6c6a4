"""Starts a network from pretrained weights: takes over their preprocessing, and replaces a classifier that differs."""

from dataclasses import replace
from typing import NamedTuple

from kilonet.errors import InputError
from kilonet.formats.files import index_names
from kilonet.formats.imagenet import canonical_name
from kilonet.formats.pretrained import FUNCTION_KEYS, Pretrained, weights_source
from kilonet.formats.snapshot import Snapshot
from kilonet.formats.timm import without_head
from kilonet.models.blueprint import Blueprint
from kilonet.models.lookup import model_names, with_source
from kilonet.network.network import Network
from kilonet.network.storing import dump_definition


class Transfer(NamedTuple):
    """A snapshot with transferred weights, and lines for the log that say what was loaded."""

    snapshot: Snapshot
    notes: list[str]


def adopt_recipe_keys(
    blueprint: Blueprint, pretrained: Pretrained, class_names: tuple[str, ...], is_branch: bool
) -> tuple[Blueprint, list[str]]:
    """Adds to the blueprint the recipe keys that decide what the weights compute, unless the user set them.

    Also returns a line for the log about each key that differs.
    """
    # Fine-tuning decodes photographs upright, however the weights' own data was decoded. A branch keeps its parent's.
    wanted = (*FUNCTION_KEYS, "decoding") if is_branch else FUNCTION_KEYS
    keys = {key: pretrained.recipe_keys[key] for key in wanted if key in pretrained.recipe_keys}
    keys |= {key: value for key, value in pretrained.recipe_keys.items() if key.startswith("model_args.")}
    if blueprint.recipe.needs_weights and (model := _model_of(pretrained)):
        keys["model"] = model
    has_same_classes = pretrained.class_names != index_names(len(class_names)) and _same_names(
        pretrained.class_names, class_names
    )
    source_keys = keys | {"fit_classifier": False} if has_same_classes else keys
    adopted = with_source(blueprint, weights_source(pretrained.origin, source_keys))
    notes = []
    for key, value in keys.items():
        section, _, argument = key.partition(".")
        before = blueprint.recipe.model_args.get(argument) if argument else getattr(blueprint.recipe, section)
        is_dropped = argument and argument not in adopted.recipe.model_args
        if value != before and not (is_dropped or isinstance(value, dict)):
            outcome = "not taken over, as you set it" if adopted.resolution.is_users(key) else "taken over"
            notes.append(f"init    {key} {value} is {outcome}")
    return adopted, notes


def transfer(pretrained: Pretrained, new: Snapshot) -> Transfer:
    """Loads pretrained weights into `new`, which has none. The classifier starts afresh unless the classes match."""
    network, recipe = new.network, new.recipe
    tensors, head = pretrained.tensors_for(network), network.head
    keeps_head = _has_same_classes(pretrained, new)
    if not keeps_head:
        tensors = without_head(tensors, network)
    fresh = [
        name for name in network.parameters if name not in tensors and (pretrained.may_omit_layers or name in head)
    ]
    weights = tensors | {name: network.initial_tensor(name, recipe.seed) for name in fresh}
    try:
        network.check_weights(weights, pretrained.origin)
    except InputError as error:
        others = [f"model={name}" for name in pretrained.architectures if name != network.source]
        hint = f"; give {' or '.join(others)}" if others else ""
        raise InputError(f"{error}{hint}") from None
    notes = [f"init    loaded {len(tensors)} of {len(weights)} tensors from {pretrained.origin}"]
    if left_out := [name for name in fresh if name not in head]:
        notes.append(f"init    the file leaves out {_layer_range(network, left_out)}, which will start afresh")
    if not keeps_head:
        notes.append(f"init    replaced the classifier, {_layer_range(network, head)}, for {network.classes} classes")
    return Transfer(replace(new, weights=weights), notes)


def _model_of(pretrained: Pretrained) -> object:
    """The weights' model as a value for the `model` key: its name, or else its graph, as its file may be gone."""
    if not (stored := pretrained.stored):
        return pretrained.architecture
    if stored.recipe.model in model_names():
        return stored.recipe.model
    return dump_definition(stored.network.definition)


def _has_same_classes(pretrained: Pretrained, new: Snapshot) -> bool:
    """Whether the classifier can be kept. If either side has no class names, the same number is enough."""
    network, unnamed = new.network, ((), index_names(new.network.classes))
    shapes = {name: values.shape for name, values in pretrained.tensors_for(network).items()}
    if any(shapes.get(name) != network.parameters[name].file_shape for name in network.head):
        return False
    return (
        pretrained.class_names in unnamed
        or new.class_names in unnamed
        or _same_names(pretrained.class_names, new.class_names)
    )


def _same_names(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    return list(map(canonical_name, first)) == list(map(canonical_name, second))


def _layer_range(network: Network, tensors: list[str]) -> str:
    first, last = (network.module_of(name) for name in (tensors[0], tensors[-1]))
    return first if first == last else f"{first} to {last}"
