"""The base class of what a node of a stored graph computes."""

from typing import Any, ClassVar

from kilonet.config.section import Section
from kilonet.graph.graph import Graph
from kilonet.graph.tensor import Tensor

# Every subclass that names its `kind`. Importing graph.ops fills this.
FUNCTIONS: dict[str, type["Function"]] = {}


class Function(Section):
    """A computation without shapes, such as a convolution with its stride and its parameters' names.

    A checkpoint stores its `kind` and its fields, so changing either takes a migration. At each input shape, `emit`
    turns it into ops.
    """

    kind: ClassVar[str]
    # If false, `emit` gets only activations: a parameter or a float32 value is first copied into one.
    takes_any_tensor: ClassVar[bool] = False

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "kind" in vars(cls):
            FUNCTIONS[cls.kind] = cls

    def emit(self, graph: Graph, /, *inputs: Any, **unused: Any) -> Tensor:
        """Appends the ops for its N,H,W,C inputs and returns the output. Raises InputError if they do not fit.

        A subclass names as many inputs as it takes.
        """
        raise NotImplementedError
