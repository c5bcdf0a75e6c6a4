"""What a model is before its classes are known: a Python function, a layer list, or a stored graph."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, Self

from kilonet.errors import RecipeProblem
from kilonet.network.definition import Definition


class ModelSource(ABC):
    """Each front end has a subclass."""

    @abstractmethod
    def define(self, name: str, image_shape: tuple[int, ...], classes: int) -> Definition:
        """Builds the definition, checked on H,W,C images of that shape. `name` is what messages call the model."""

    @abstractmethod
    def identity(self) -> dict[str, object]:
        """What is compared to tell whether two ranks were given the same model, by its words in a message."""

    @property
    def argument_names(self) -> Collection[str] | None:
        """The keys of `model_args` that it takes. None if it takes any."""
        return ()

    @property
    def sets_drop_paths(self) -> bool:
        """Whether it applies `stochastic_depth` by a rule of its own."""
        return False

    def configured(self, arguments: Mapping[str, Any], seed: int, stochastic_depth: float) -> Self:
        """The source with the recipe's `model_args`, seed and `stochastic_depth`."""
        return self

    def own_classes(self, name: str, image_shape: tuple[int, ...]) -> int | None:
        """The number of outputs that the model's file fixes, as a cfg does. None if it takes any."""
        return None

    @property
    def problems(self) -> list[RecipeProblem]:
        """The faults in the file that rule out only some uses of it, so that reading it did not raise."""
        return []
