"""A recipe with its model read: a network that lacks only the class count."""

from dataclasses import dataclass
from functools import cached_property

from kilonet.config.recipe import Recipe
from kilonet.layers import Connected, Layer
from kilonet.models.darknet.cfg import Cfg
from kilonet.models.modifiers import modified
from kilonet.network import Network, classifier_index

IMAGENET_CLASSES = 1000

BATCH_OF_ONE = "batch=1 is for testing: each update would see one image. Train with, say, batch=128 subdivisions=4"


@dataclass(frozen=True)
class Blueprint:
    recipe: Recipe
    layers: tuple[Layer, ...]
    source: str
    cfg: Cfg | None = None

    @cached_property
    def own_classes(self) -> int | None:
        """A cfg's outputs."""
        return self._network(self.layers, 1).output_size() if self.cfg else None

    @property
    def warnings(self) -> list[str]:
        return self.cfg.warnings if self.cfg else []

    @property
    def training_warnings(self) -> list[str]:
        if self.cfg and self.recipe.batch == 1:
            return [*self.warnings, f"{self.cfg.net.place_of('batch')}: {BATCH_OF_ONE}"]
        return self.warnings

    def network(self, classes: int | None = None) -> Network:
        """By default with a cfg's own classes, or ImageNet's. For others, a cfg's classifier changes its width."""
        classes, layers = classes or self.own_classes or IMAGENET_CLASSES, list(modified(self.layers, self.recipe))
        if self.own_classes not in (None, classes) and (index := classifier_index(layers)) is not None:
            width = "outputs" if isinstance(layers[index], Connected) else "filters"
            layers[index] = layers[index].model_copy(update={width: classes})
        return self._network(tuple(layers), classes)

    def _network(self, layers: tuple[Layer, ...], classes: int) -> Network:
        places = self.cfg.places if self.cfg else ()
        return Network(self.source, layers, classes, self.recipe.preprocessing, self.recipe.freeze, places)
