"""The graph of a network, traced at one input shape."""

from dataclasses import dataclass, field
from typing import NamedTuple

from kilonet.graph.ops import LabelRank, MixupParams, Op
from kilonet.graph.parameters import Parameter
from kilonet.graph.tensor import DType, Tensor


class Objective(NamedTuple):
    """The recipe's settings that change how a training graph is traced."""

    label_smoothing: float = 0.0
    mixes: bool = False  # whether it uses mixup or cutmix
    binary: bool = False  # whether binary cross-entropy replaces the model's loss
    threshold: float | None = None  # for the targets of binary cross-entropy
    freezes_statistics: bool = False


@dataclass
class Graph:
    """The forward ops and the parameters of a network. Layers append to it, and passes then rewrite its ops."""

    images: Tensor
    classes: int
    training: bool
    objective: Objective
    ops: list[Op] = field(default_factory=list)
    parameters: dict[str, Parameter] = field(default_factory=dict)
    layer_outputs: dict[str, Tensor] = field(default_factory=dict)
    op_layers: dict[Op, str] = field(default_factory=dict)  # the layer that emitted each op
    layer_sizes: dict[str, int] = field(default_factory=dict)  # parameter counts, without running statistics
    parameter_layers: dict[str, int] = field(default_factory=dict)  # the index of each parameter's layer
    is_frozen: bool = False  # whether the layer being traced is frozen
    without_gradient: set[str] = field(default_factory=set)  # frozen parameters that precede all trainable ones

    def __post_init__(self) -> None:
        count = self.images.shape[0]
        self.labels = Tensor("labels", (count,), DType.INDEX, channel_axes=())
        self.keys = Tensor("keys", (count,), DType.KEY, channel_axes=())
        mixup_params = Tensor("mixup_params", (count, len(MixupParams._fields)), DType.FLOAT, channel_axes=())
        self.mixup_params = mixup_params if self.objective.mixes else None
        self.scores = Tensor("scores", (count, self.classes), DType.FLOAT, channel_axes=())
        self.losses = Tensor("losses", (count,), DType.FLOAT, channel_axes=())
        self.label_ranks = Tensor("label_ranks", (count,), DType.INDEX, channel_axes=())

    @property
    def has_loss(self) -> bool:
        return isinstance(self.ops[-1], LabelRank)

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        always = self.images, self.labels, self.keys
        return always if self.mixup_params is None else (*always, self.mixup_params)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.scores, self.losses, self.label_ranks
