"""Traces a user's loss into nodes, as a model is traced."""

from collections.abc import Callable

from kilonet.errors import InputError
from kilonet.graph.activations import X
from kilonet.graph.ops.loss_inputs import TargetsFunction
from kilonet.network.builder import Builder
from kilonet.network.definition import LOSS, Definition
from kilonet.nn.module import Module
from kilonet.nn.recorder import Recorder, Scope
from kilonet.nn.tracing import ancestors, differentiable_inputs, without_unused
from kilonet.nn.value import Traced, Value


def trace_loss(loss: Callable[[Value, Value], object], source: str, classes: int) -> Definition:
    """Calls loss(logits, targets) on traced (N, 1, 1, classes) values. `source` is what messages call it."""
    if isinstance(loss, type) or not callable(loss):
        raise InputError("should be a function loss(logits, targets), or a module that has been made")
    if isinstance(loss, Module) and (held := next(loss.named_tensors(), None)):
        raise InputError(f"a loss cannot hold tensors, such as '{held[0]}'; for constants, use a NumPy array")
    builder = Builder.for_loss(classes)
    recorder = Recorder(source, builder, {})
    with recorder.recording(), recorder.inside(Scope(LOSS, "", None)):
        result = loss(Value(X, (0,)), Value(X, (recorder.add(TargetsFunction()),)))
        if not isinstance(result, Traced):
            given = "None" if result is None else f"a {type(result).__name__}"
            raise InputError(f"should return each image's loss, but returns {given}")
        last = result.as_value().node()
    if (losses := builder.outputs[last]).shape[1:] != (1, 1, 1):
        problem = f"should return one number for each image, but returns the shape {losses.describe()}"
        raise InputError(f"{problem}; add up the classes with .sum(-1), or average them with .mean(-1)")
    nodes = builder.nodes[: last + 1]
    if 0 not in ancestors(nodes, differentiable_inputs):
        raise InputError("has no gradient, as it does not depend on the logits, or only through comparisons")
    return Definition(without_unused(nodes), classes, {})
