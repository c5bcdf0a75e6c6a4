"""Loads a .weights file into the network of its cfg."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from kilonet.darknet.cfg.parser import Cfg
from kilonet.darknet.files.weights import is_named_as_weights, length_error, read_weights, whole_bytes
from kilonet.darknet.recipe.augment import DarknetAugment
from kilonet.errors import InputError
from kilonet.formats.pretrained import Pretrained
from kilonet.formats.snapshot import Snapshot, check_finite
from kilonet.models.blueprint import Blueprint
from kilonet.network.network import Network

_RECIPE_KEYS = {"interpolation": "darknet", "mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0)}


@dataclass(frozen=True, kw_only=True)
class DarknetWeights(Pretrained):
    """The tensors of a .weights file. It may end before the last layer, and its cfg may skip layers."""

    may_omit_layers: ClassVar = True

    cfg: Cfg
    is_partial: bool  # it ends after a layer that is not the last

    def configure(self, blueprint: Blueprint) -> Blueprint:
        """Changes nothing, because the file was read by this blueprint's cfg and holds no settings."""
        return blueprint

    def check_complete(self, network: Network) -> None:
        # A network with missing layers can be trained further, but its predictions mean nothing.
        path = Path(self.origin)
        if self.is_partial:
            needed_bytes = whole_bytes(path, network, self.cfg)
            raise length_error(path, network, needed_bytes, "It has only the first layers, as for train --init")
        if missing := self._missing(network):
            cause = f"{network.source} sets dontload or dontloadscales"
            raise InputError(f"{path}: '{missing[0]}' would keep its initial value, as {cause}; remove that key")

    def load_into(self, new: Snapshot) -> Snapshot:
        """Initialises the tensors that the file lacks, and takes the step from the file's count of images."""
        assert self.images_seen is not None
        missing = self._missing(new.network)
        if missing:
            problem = f"leaves {len(missing)} tensors at their initial values, of which the first is '{missing[0]}'"
            warnings.warn(f"{self.origin}: {problem}", stacklevel=1)
        weights = self.tensors | {name: new.network.initial_tensor(name, new.recipe.seed) for name in missing}
        return replace(new, weights=weights, step=self.images_seen // new.recipe.batch, images_counted=self.images_seen)

    def _missing(self, network: Network) -> list[str]:
        return [name for name in network.parameters if name not in self.tensors]


def is_darknet_weights(path: Path, blueprint: Blueprint | None) -> bool:
    """Whether a file is Darknet's. The format has no signature, so its name and the model's source decide."""
    if blueprint and isinstance(blueprint.model, Cfg):
        return path.suffix.lower() != ".safetensors"
    return is_named_as_weights(path) and path.is_file()


def read_darknet_weights(path: Path, blueprint: Blueprint | None, classes: int | None) -> DarknetWeights:
    """Reads a file for the blueprint's cfg. It may have the cfg's number of classes, or else `classes`."""
    if not (blueprint and isinstance(cfg := blueprint.model, Cfg)):
        raise InputError(f"{path}: Darknet's weights need their .cfg, as the model or recipe")
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    networks = [blueprint.network(count) for count in dict.fromkeys((None, classes))]
    weights = read_weights(path, networks, cfg, blueprint.recipe.seed)
    check_finite(weights.tensors, path)
    return DarknetWeights(
        str(path),
        weights.tensors,
        recipe_keys=_RECIPE_KEYS,
        images_seen=weights.seen,
        cfg=cfg,
        is_partial=weights.is_partial,
    )


def without_surplus_names(names: tuple[str, ...], snapshot: Snapshot) -> tuple[str, ...]:
    """Cuts a list to the class count of a Darknet model, as Darknet does: its ImageNet lists have 20,000 more names.

    For any other model the list is returned whole.
    """
    return names[: snapshot.network.classes] if isinstance(snapshot.recipe.augment, DarknetAugment) else names
