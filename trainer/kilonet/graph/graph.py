"""A network traced at one input shape."""

from dataclasses import dataclass, field
from typing import NamedTuple

from kilonet.graph.ops import Blend, LabelPlace, Op
from kilonet.graph.parameters import Parameter
from kilonet.graph.tensor import Element, Tensor


class Objective(NamedTuple):
    label_smoothing: float = 0.0
    mixes: bool = False
    binary: bool = False
    threshold: float | None = None
    freezes_statistics: bool = False


@dataclass
class Graph:
    """Layers append ops and parameters; passes then rewrite the ops."""

    images: Tensor
    classes: int
    training: bool
    objective: Objective
    ops: list[Op] = field(default_factory=list)
    parameters: dict[str, Parameter] = field(default_factory=dict)
    layer_outputs: dict[str, Tensor] = field(default_factory=dict)
    op_layers: dict[Op, str] = field(default_factory=dict)  # the layer that emitted each op
    layer_sizes: dict[str, int] = field(default_factory=dict)  # learned values, so not the running statistics
    parameter_layers: dict[str, int] = field(default_factory=dict)  # the index of the layer that has each
    is_frozen: bool = False  # whether the layer being traced is
    without_gradient: set[str] = field(default_factory=set)  # parameters, all of which come before any that has one

    def __post_init__(self) -> None:
        count = self.images.shape[0]
        self.labels = Tensor("labels", (count,), Element.INDEX, channel_axes=())
        self.keys = Tensor("keys", (count,), Element.KEY, channel_axes=())
        blends = Tensor("blends", (count, len(Blend._fields)), Element.REAL, channel_axes=())
        self.blends = blends if self.objective.mixes else None
        self.scores = Tensor("scores", (count, self.classes), Element.REAL, channel_axes=())
        self.losses = Tensor("losses", (count,), Element.REAL, channel_axes=())
        self.places = Tensor("places", (count,), Element.INDEX, channel_axes=())

    @property
    def has_loss(self) -> bool:
        return isinstance(self.ops[-1], LabelPlace)

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.images, self.labels, self.keys, *filter(None, [self.blends])

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.scores, self.losses, self.places
