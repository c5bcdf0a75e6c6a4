"""A recipe together with its model."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from kilonet.config.choices import NAMED_STATISTICS_DECAYS
from kilonet.config.recipe import Recipe
from kilonet.config.resolving import Resolution
from kilonet.config.section import InactiveKey
from kilonet.errors import RecipeProblem, RecipeUse, raise_problems
from kilonet.graph.ops.batch_norm import BatchNormFunction
from kilonet.network.definition import Definition
from kilonet.network.layer_decay import parameter_depths
from kilonet.network.modifiers import with_blurpool, with_scores, with_stochastic_depth, without_zero_init
from kilonet.network.network import Network
from kilonet.network.source import ModelSource

IMAGENET_CLASSES = 1000


@dataclass(frozen=True)
class Blueprint:
    """A resolved recipe and its model: all that is needed to build a network except the class count.

    The class count comes from the data or the weights, which are opened later. `load_blueprint` makes one from the
    RECIPE argument, and `network(classes)` then gives the `Network`.
    """

    recipe: Recipe
    resolution: Resolution
    model: ModelSource
    source: str  # what messages call the model
    is_final: bool = (
        False  # whether the model already has the recipe's `model_args` and modifiers, as a run's graph does
    )
    recipe_problems: tuple[RecipeProblem, ...] = ()  # from a cfg that gives the recipe but not the model

    @cached_property
    def own_classes(self) -> int | None:
        """The number of outputs that the model's file fixes, as a cfg does. None if it takes any."""
        return self.model.own_classes(self.source, self.recipe.preprocessing.shape)

    def problems(self, network: Network | None = None) -> list[RecipeProblem]:
        """The problems in the model's file, and the user's keys that have no effect. Some show only in the network."""
        inactive = _inactive_keys(network) if network else ()
        return [*self.recipe_problems, *self.model.problems, *self.resolution.problems(inactive)]

    def check(self, use: RecipeUse, network: Network | None = None) -> None:
        """Raises InputError if something that the user set rules out that use, or cannot have its effect."""
        raise_problems([*self.problems(network), *self.resolution.overruns()], use)

    def network(self, classes: int | None = None) -> Network:
        """Builds the network for that many classes, which by default is `own_classes` or else ImageNet's 1,000.

        If the file fixes another number, its classifier is resized.
        """
        recipe, classes = self.recipe, classes or self.own_classes or IMAGENET_CLASSES
        model = self.model.configured(recipe.model_args, recipe.seed, recipe.stochastic_depth)
        definition = model.define(self.source, recipe.preprocessing.shape, self.own_classes or classes).with_classes(
            classes
        )
        if not self.is_final:
            definition = _modified(definition, recipe, 0 if model.sets_drop_paths else recipe.stochastic_depth)
        definition = with_scores(definition, multi_label=recipe.multi_label)
        return Network(self.source, definition, recipe.preprocessing, recipe.freeze)


def _modified(definition: Definition, recipe: Recipe, stochastic_depth: float) -> Definition:
    if recipe.blurpool:
        definition = with_blurpool(definition)
    if not recipe.zero_init:
        definition = without_zero_init(definition)
    return with_stochastic_depth(definition, stochastic_depth) if stochastic_depth else definition


def _inactive_keys(network: Network) -> Iterator[InactiveKey]:
    """Yields the recipe keys that have no effect on that network."""
    if len(set(parameter_depths(network).values())) < 2:
        yield InactiveKey("optimizer.layer_decay", ("model",), "a model with several layers", (1,))
    norms = [norm for _, norm in network.definition.indexed(BatchNormFunction)]
    if all(norm.momentum is not None for norm in norms):
        defaults = Recipe.model_fields["statistics_momentum"].default, *NAMED_STATISTICS_DECAYS
        requirement = "a batch norm without a momentum of its own" if norms else "a model with batch norm"
        yield InactiveKey("statistics_momentum", ("model",), requirement, defaults)
