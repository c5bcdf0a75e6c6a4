"""A model's layers as they were defined, before a recipe modifies them."""

from dataclasses import dataclass
from typing import ClassVar

from kilonet.errors import RecipeProblem
from kilonet.layers.base import Layer


@dataclass(frozen=True)
class LayerList:
    """The layers of a built-in model or of a model's file. A file format that has more to say subclasses this."""

    # Whether the file gives its classifier's size as a number, which must be replaced for data with other classes.
    fixes_class_count: ClassVar[bool] = False

    layers: tuple[Layer, ...]
    locations: tuple[str, ...] = ()  # for messages: the file and line of each layer, if they are known

    @property
    def problems(self) -> list[RecipeProblem]:
        """The faults in the file that rule out only some uses of it, so that reading it did not raise."""
        return []
