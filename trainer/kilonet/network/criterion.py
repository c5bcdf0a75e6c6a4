"""What a network is trained to minimise, where that is more than one of the fused loss kernels computes.

The loss then becomes ordinary ops in float32, and backward differentiates it like the rest of the graph.
"""

from dataclasses import dataclass

from kilonet.errors import InputError
from kilonet.graph import ops
from kilonet.graph.activations import X, log_sigmoid
from kilonet.graph.expressions import Expression, exp, sigmoid, variable
from kilonet.graph.graph import Graph, LossInputs
from kilonet.graph.ops.loss_inputs import PerClassFunction
from kilonet.graph.ops.pointwise import compacted, emit_pointwise
from kilonet.graph.ops.softmax import SoftmaxFunction
from kilonet.graph.tensor import DType, Tensor
from kilonet.network.definition import LOSS, Definition
from kilonet.network.teacher import Teacher

_TARGET, _WEIGHT = variable(1), variable(2)


@dataclass(frozen=True)
class Criterion:
    """A checkpoint stores `formula` and `teacher_checksum`. `with_criterion` derives the rest from the recipe."""

    formula: Definition | None = None  # the user's loss, from the logits and the targets to each image's loss
    class_weights: tuple[float, ...] | None = None
    teacher: Teacher | None = None
    teacher_checksum: str | None = None

    def apply(self, graph: Graph, *, multi_label: bool) -> None:
        """Replaces the fused loss at the end of a training graph. The graph then takes its targets as a matrix."""
        *_, fused, label_rank = graph.ops
        assert isinstance(fused, ops.Loss)
        if isinstance(fused, ops.SoftmaxCrossEntropy) and fused.groups > 1:
            raise InputError(
                "a softmax with groups trains only on class indices, without class_weights, a teacher or your own loss"
            )
        del graph.ops[-2:]
        taught = self.teacher.emit(graph) if self.teacher else None
        graph.module, first_op = LOSS, len(graph.ops)
        targets = Tensor("targets", fused.x.shape, DType.FLOAT)
        # The logits' copy is needed first, so for a moment the inputs have the originals.
        graph.loss_inputs = LossInputs(fused.x, targets)
        logits = _logits_of(graph, fused)
        graph.loss_inputs = LossInputs(logits, targets)
        losses = self._emit_for_labels(graph, fused, logits, targets)
        if self.teacher and taught:
            weight, temperature = self.teacher.weight, self.teacher.temperature
            softened = (emit_pointwise(graph, X / temperature, x) for x in (_logits_of(graph, taught), logits))
            divergence = (_binary_divergence if multi_label else _divergence)(graph, *softened)
            blend = (1 - weight) * X + weight * temperature**2 * variable(1)
            losses = emit_pointwise(graph, blend, losses, divergence)
        graph.ops += ops.FormulaLoss(losses, graph.losses), label_rank
        graph.op_modules |= dict.fromkeys(graph.ops[first_op:-1], LOSS)

    def _emit_for_labels(self, graph: Graph, fused: ops.Loss, logits: Tensor, targets: Tensor) -> Tensor:
        weights = [PerClassFunction(values=self.class_weights).emit(graph)] if self.class_weights else []
        weight = _WEIGHT if weights else 1
        if self.formula:
            module_outputs = dict(graph.module_outputs)
            losses = self.formula.emit(graph, 0, lambda node: "loss")[-1]
            graph.module_outputs = module_outputs
        elif isinstance(fused, ops.SoftmaxCrossEntropy):
            log_scores = SoftmaxFunction(log=True).emit(graph, logits)
            return _summed(graph, -(weight * _TARGET * X), log_scores, targets, *weights)
        elif isinstance(fused, ops.BinaryCrossEntropy):
            terms = weight * _TARGET * log_sigmoid(X) + (1 - _TARGET) * log_sigmoid(-X)
            return _summed(graph, terms / -graph.classes, logits, targets, *weights)
        else:
            losses = _summed(graph, (X - _TARGET) ** 2, logits, targets)
        if not weights:
            return losses
        # Such a loss has no term for each class, so an image counts as much as its classes do.
        return emit_pointwise(graph, X * variable(1), losses, _summed(graph, X * variable(1), targets, *weights))


def _logits_of(graph: Graph, loss: ops.Loss) -> Tensor:
    temperature = loss.temperature if isinstance(loss, ops.SoftmaxCrossEntropy) else 1
    return emit_pointwise(graph, X / temperature, loss.x)


def _divergence(graph: Graph, teacher: Tensor, student: Tensor) -> Tensor:
    """KL(teacher || student), from their logits."""
    log_scores = (SoftmaxFunction(log=True).emit(graph, x) for x in (teacher, student))
    return _summed(graph, exp(X) * (X - variable(1)), *log_scores)


def _binary_divergence(graph: Graph, teacher: Tensor, student: Tensor) -> Tensor:
    """The mean over the classes of that divergence between two sigmoids."""
    own = variable(1)
    present, absent = (sigmoid(a) * (log_sigmoid(a) - log_sigmoid(b)) for a, b in ((X, own), (-X, -own)))
    return _summed(graph, (present + absent) / graph.classes, teacher, student)


def _summed(graph: Graph, terms: Expression, *operands: Tensor) -> Tensor:
    """Each image's sum over the classes."""
    y = graph.tensor((graph.images.shape[0], 1, 1, 1), DType.FLOAT)
    graph.ops.append(ops.PointwiseSum(*compacted(terms, operands), y))
    return y
