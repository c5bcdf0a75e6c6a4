"""The losses, and the top-1 and top-5 metrics."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from kilonet.config.section import Count, Positive
from kilonet.errors import InputError
from kilonet.graph.function import Function
from kilonet.graph.graph import Graph
from kilonet.graph.onnx import OnnxBuilder, to_onnx
from kilonet.graph.ops.base import Op, StatisticsOp
from kilonet.graph.ops.layout import FlattenFunction, describe_image
from kilonet.graph.tensor import HostArray, Tensor

TOP_K = 5


@dataclass(frozen=True, eq=False)
class Loss(Op):
    """The base of the losses: each image's scores and loss, and in training dx = gradient_scale * d loss / dx.

    The target is the one-hot label with label `smoothing`. With `mixup_params`, part of it goes to the label of the
    image before.
    """

    writes = ("scores", "losses", "dx")
    x: Tensor
    labels: Tensor
    scores: Tensor
    losses: Tensor
    smoothing: float
    mixup_params: Tensor | None = None
    dx: Tensor | None = None
    gradient_scale: float = 1.0


@dataclass(frozen=True, eq=False)
class SoftmaxCrossEntropy(Loss):
    """Cross-entropy of the scores, which are softmax(x / temperature) within each of `groups` runs of classes."""

    groups: int = 1
    temperature: float = 1.0


@dataclass(frozen=True, eq=False)
class BinaryCrossEntropy(Loss):
    """The mean over classes of the binary cross-entropy of the scores, which are sigmoid(x).

    With a `threshold`, targets above it become 1 and the others 0.
    """

    threshold: float | None = None


@dataclass(frozen=True, eq=False)
class SquaredError(Loss):
    """The sum over classes of (x - target)^2. The scores are x itself."""


@dataclass(frozen=True, eq=False)
class FormulaLoss(Op):
    """The end of a loss that other ops have computed: losses = x, and dx = gradient_scale. x is N,1,1,1 float32."""

    writes = ("losses", "dx")
    x: Tensor
    losses: Tensor
    dx: Tensor | None = None
    gradient_scale: float = 1.0


@dataclass(frozen=True, eq=False)
class LabelRank(Op):
    """The rank of each image's label: how many classes score higher. Top-k is a hit where it is below k.

    Ties go to the lower class index, and a label that scores NaN comes last.
    """

    writes = ("label_ranks",)
    x: Tensor
    labels: Tensor
    label_ranks: Tensor


def rank_labels(scores: HostArray, labels: HostArray) -> HostArray:
    """Computes the `LabelRank` op in NumPy, from (N, classes) scores."""
    label_scores = scores[np.arange(len(scores)), labels][:, None]
    earlier = np.arange(scores.shape[1]) < labels[:, None]
    beaten_by = ((scores > label_scores) | ((scores == label_scores) & earlier)).sum(axis=1)
    return np.where(np.isnan(label_scores[:, 0]), max(scores.shape[1], TOP_K), beaten_by)


@dataclass(frozen=True, eq=False)
class AccumulateMetrics(StatisticsOp):
    """totals += scale * (sum of losses, top-1 hits, top-5 hits)."""

    writes = ("totals", "overflow")
    losses: Tensor
    label_ranks: Tensor
    totals: Tensor
    scale: float


class LossFunction(Function):
    """The base of the functions that end a network. The input is flattened in C,H,W order, to one value a class."""

    def emit(self, graph: Graph, x: Tensor) -> Tensor:
        if math.prod(x.shape[1:]) != graph.classes or x.shape[0] != graph.images.shape[0]:
            raise InputError(f"needs one value for each of the {graph.classes} classes, but gets {describe_image(x)}")
        x, objective = FlattenFunction().emit(graph, x), graph.objective
        shared: dict[str, Any] = {
            "x": x,
            "labels": graph.labels,
            "scores": graph.scores,
            "losses": graph.losses,
            "smoothing": objective.label_smoothing,
            "mixup_params": graph.mixup_params,
        }
        loss = self._loss(graph, shared)
        # Logits of different groups cannot be compared, as each group has its own normaliser.
        ranked = graph.scores if isinstance(loss, SoftmaxCrossEntropy) and loss.groups > 1 else x
        if objective.binary:  # the recipe's loss replaces the model's
            loss = BinaryCrossEntropy(**shared, threshold=objective.threshold)
        graph.ops += loss, LabelRank(ranked, graph.labels, graph.label_ranks)
        return x

    def _loss(self, graph: Graph, shared: dict[str, Any]) -> Loss:
        """The function's own loss op. `shared` holds the fields that every loss has."""
        raise NotImplementedError


class CrossEntropyFunction(LossFunction):
    kind: ClassVar[str] = "cross_entropy"
    groups: Count = 1
    temperature: Positive = 1.0

    def _loss(self, graph: Graph, shared: dict[str, Any]) -> Loss:
        if graph.classes % self.groups:
            raise InputError(f"{self.groups} groups must divide the {graph.classes} classes")
        return SoftmaxCrossEntropy(**shared, groups=self.groups, temperature=self.temperature)


class BinaryCrossEntropyFunction(LossFunction):
    """The end of a multi-label network, whose scores are sigmoids."""

    kind: ClassVar[str] = "binary_cross_entropy"

    def _loss(self, graph: Graph, shared: dict[str, Any]) -> Loss:
        return BinaryCrossEntropy(**shared)


class SquaredErrorFunction(LossFunction):
    kind: ClassVar[str] = "squared_error"

    def _loss(self, graph: Graph, shared: dict[str, Any]) -> Loss:
        return SquaredError(**shared)


@to_onnx.register
def _softmax_scores_to_onnx(op: SoftmaxCrossEntropy, node: OnnxBuilder) -> None:
    logits = node.reshape(node.scaled(op.x, 1 / op.temperature), op.groups, op.x.channels // op.groups)
    node.values[op.scores] = node("Flatten", node("Softmax", logits, axis=-1))


@to_onnx.register
def _sigmoid_scores_to_onnx(op: BinaryCrossEntropy, node: OnnxBuilder) -> None:
    node.values[op.scores] = node("Flatten", node("Sigmoid", op.x))


@to_onnx.register
def _raw_scores_to_onnx(op: SquaredError, node: OnnxBuilder) -> None:
    node.values[op.scores] = node("Flatten", op.x)


@to_onnx.register
def _label_rank_to_onnx(op: LabelRank, node: OnnxBuilder) -> None:
    """Adds nothing, as an exported graph has no labels."""
