"""A recipe together with its model's layers."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from kilonet.config.choices import NAMED_STATISTICS_DECAYS
from kilonet.config.recipe import Recipe
from kilonet.config.resolving import Resolution
from kilonet.config.section import InactiveKey
from kilonet.errors import RecipeProblem, RecipeUse, raise_problems
from kilonet.layers import BatchNorm, Connected, Convolution, Layer
from kilonet.layers.layer_list import LayerList
from kilonet.layers.network import Network, classifier_index
from kilonet.models.modifiers import modified

IMAGENET_CLASSES = 1000


@dataclass(frozen=True)
class Blueprint:
    """A resolved recipe and its model's layers: all that is needed to build a network except the class count.

    The class count comes from the data or the weights, which are opened later. `load_blueprint` makes one from the
    RECIPE argument, and `network(classes)` then gives the `Network`.
    """

    recipe: Recipe
    resolution: Resolution
    definition: LayerList
    source: str  # what messages call the model

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self.definition.layers

    @cached_property
    def own_classes(self) -> int | None:
        """The number of outputs that the model's file fixes, as a cfg does. None if it takes any."""
        return self._network(self.layers, 1).output_size() if self.definition.fixes_class_count else None

    @property
    def problems(self) -> list[RecipeProblem]:
        """The problems in the model's file, and the user's keys that have no effect."""
        return [*self.definition.problems, *self.resolution.problems(self._inactive_keys())]

    def check(self, use: RecipeUse) -> None:
        """Raises InputError if something that the user set rules out that use, or cannot have its effect."""
        raise_problems([*self.problems, *self.resolution.overruns()], use)

    def network(self, classes: int | None = None) -> Network:
        """Builds the network for that many classes, which by default is `own_classes` or else ImageNet's 1,000.

        If the file fixes another number, its classifier is resized.
        """
        classes = classes or self.own_classes or IMAGENET_CLASSES
        layers = modified(self.layers, self.recipe)
        if self.own_classes not in (None, classes):
            layers = with_outputs(layers, classes)
        return self._network(layers, classes)

    def _network(self, layers: tuple[Layer, ...], classes: int) -> Network:
        locations = self.definition.locations
        return Network(self.source, layers, classes, self.recipe.preprocessing, self.recipe.freeze, locations)

    def _inactive_keys(self) -> Iterator[InactiveKey]:
        """Yields the recipe keys that have no effect on these layers."""
        if not any(isinstance(layer, BatchNorm) or getattr(layer, "batch_norm", False) for layer in self.layers):
            defaults = Recipe.model_fields["statistics_momentum"].default, *NAMED_STATISTICS_DECAYS
            yield InactiveKey("statistics_momentum", ("model",), "a model with batch norm", defaults)


def with_outputs(layers: tuple[Layer, ...], outputs: int | str) -> tuple[Layer, ...]:
    """The layers with the classifier resized to `outputs`, which is a number or "classes"."""
    if (index := classifier_index(layers)) is None:
        return layers
    classifier = layers[index]
    assert isinstance(classifier, Connected | Convolution)
    width = "outputs" if isinstance(classifier, Connected) else "filters"
    return *layers[:index], classifier.model_copy(update={width: outputs}), *layers[index + 1 :]
