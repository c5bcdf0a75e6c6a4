"""A recipe with its model read: a network that lacks only the class count."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from kilonet.config.recipe import NAMED_STATISTICS_DECAYS, Recipe
from kilonet.config.resolving import Resolution
from kilonet.config.section import Inactive
from kilonet.darknet.cfg.parser import Cfg
from kilonet.errors import Objection, Use, raise_objections
from kilonet.layers import BatchNorm, Connected, Convolution, Layer
from kilonet.layers.network import Network, classifier_index
from kilonet.models.modifiers import modified

IMAGENET_CLASSES = 1000


@dataclass(frozen=True)
class Blueprint:
    recipe: Recipe
    resolution: Resolution
    layers: tuple[Layer, ...]
    source: str
    cfg: Cfg | None = None

    @cached_property
    def own_classes(self) -> int | None:
        """A cfg's outputs."""
        return self._network(self.layers, 1).output_size() if self.cfg else None

    @property
    def file_objections(self) -> list[Objection]:
        """The problems that were found in parsing the model's file."""
        return self.cfg.objections if self.cfg else []

    @property
    def objections(self) -> list[Objection]:
        return [*self.file_objections, *self.resolution.objections(self._inactive_keys())]

    def check(self, use: Use) -> None:
        """Refuses what the user set, if it cannot act as they meant."""
        raise_objections([*self.objections, *self.resolution.overruns()], use)

    def network(self, classes: int | None = None) -> Network:
        """By default with a cfg's own classes, or ImageNet's. For others, a cfg's classifier changes its width."""
        classes, layers = classes or self.own_classes or IMAGENET_CLASSES, modified(self.layers, self.recipe)
        return self._network(layers if self.own_classes in (None, classes) else with_outputs(layers, classes), classes)

    def _network(self, layers: tuple[Layer, ...], classes: int) -> Network:
        places = self.cfg.places if self.cfg else ()
        return Network(self.source, layers, classes, self.recipe.preprocessing, self.recipe.freeze, places)

    def _inactive_keys(self) -> Iterator[Inactive]:
        """Those that the layers make so."""
        if not any(isinstance(layer, BatchNorm) or getattr(layer, "batch_norm", False) for layer in self.layers):
            defaults = Recipe.model_fields["statistics_momentum"].default, *NAMED_STATISTICS_DECAYS
            yield Inactive("statistics_momentum", ("model",), "a model with batch norm", defaults)


def with_outputs(layers: tuple[Layer, ...], outputs: int | str) -> tuple[Layer, ...]:
    """With a classifier of that width, which may be "classes"."""
    if (index := classifier_index(layers)) is None:
        return layers
    classifier = layers[index]
    assert isinstance(classifier, Connected | Convolution)
    width = "outputs" if isinstance(classifier, Connected) else "filters"
    return *layers[:index], classifier.model_copy(update={width: outputs}), *layers[index + 1 :]
