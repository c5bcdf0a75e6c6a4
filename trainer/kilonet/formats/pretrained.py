"""Pretrained weights from any source, with whatever that source says about their classes and preprocessing."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from kilonet.config.sources import Author, Source
from kilonet.formats import timm
from kilonet.formats.snapshot import Snapshot
from kilonet.graph.tensor import HostArray
from kilonet.models.blueprint import Blueprint
from kilonet.models.lookup import with_source
from kilonet.network.network import Network
from kilonet.network.positions import with_fitted_positions

# The recipe keys that decide what function the weights compute.
FUNCTION_KEYS = ("mean", "std", "interpolation", "blurpool")
_VALIDATION_KEYS = ("val_size", "val_resize", "val_flip")


@dataclass(frozen=True)
class Pretrained:
    """Tensors by name, in PyTorch's layouts, that have not yet been matched to a network.

    A file format that loads by other rules is a subclass.
    """

    # Whether a file may hold only some layers. If not, a missing tensor means another architecture.
    may_omit_layers: ClassVar[bool] = False

    origin: str  # what messages call them: a path, or hf:OWNER/NAME
    tensors: dict[str, HostArray]
    stored: Snapshot | None = None  # the whole model, if kilonet wrote them
    # If timm or torchvision wrote them, the shipped models that they may be for. Tensors alone may fit several.
    architectures: tuple[str, ...] = ()
    class_names: tuple[str, ...] = ()  # empty if they are not known
    display_names: tuple[str, ...] = ()
    recipe_keys: dict[str, Any] = field(default_factory=dict)  # what they were trained with, as far as is known
    images_seen: int | None = None  # if the file records its progress in images, in place of a training state

    @property
    def architecture(self) -> str | None:
        return self.architectures[0] if len(self.architectures) == 1 else None

    def tensors_for(self, network: Network) -> dict[str, HostArray]:
        """The tensors under the network's names, without a wrapper's prefix such as `module.`.

        A position embedding for another grid is resampled to the network's.
        """
        unwrapped = timm.without_prefix(self.tensors, next(iter(network.parameters), ""))
        return with_fitted_positions(network.without_aliases(unwrapped, self.origin), network.definition)

    def configure(self, blueprint: Blueprint) -> Blueprint:
        """Adds the weights' recipe keys to a blueprint. The user's keys win, as do a recipe's keys for validation."""
        settings = blueprint.resolution.settings
        validation = {}
        if "val_size" in settings:
            shipped = (key for key, setting in settings.items() if setting.source.author is Author.SHIPPED)
            validation = {key: settings[key].value for key in shipped if key in _VALIDATION_KEYS}
        sources = weights_source(self.origin, self.recipe_keys), weights_source(blueprint.resolution.name, validation)
        return with_source(blueprint, *sources)

    def check_complete(self, network: Network) -> None:
        """Raises InputError if the file omits layers, as only a format with `may_omit_layers` can."""

    def load_into(self, new: Snapshot) -> Snapshot:
        """Gives the weights and their class names to a snapshot that has none, and has the same number of classes."""
        tensors = self.tensors_for(new.network)
        new.network.check_weights(tensors, self.origin)
        names = self.class_names or new.class_names
        return replace(new, class_names=names, weights=tensors, display_names=self.display_names)


def weights_source(name: str, keys: dict[str, Any]) -> Source:
    """Recipe keys that come with weights, as a source that overrides a shipped recipe's keys but not the user's."""
    return Source(name, Author.WEIGHTS, keys, {tuple(key.split(".")): name for key in keys})
