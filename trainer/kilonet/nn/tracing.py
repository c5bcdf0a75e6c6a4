"""Traces a module into a network's definition."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from kilonet.errors import InputError
from kilonet.graph.activations import X
from kilonet.graph.expressions import derivative
from kilonet.graph.graph import ParameterSpec
from kilonet.graph.ops.loss import CrossEntropyFunction
from kilonet.graph.ops.pointwise import PointwiseFunction
from kilonet.network.builder import Builder
from kilonet.network.definition import LOSS, Definition, Node
from kilonet.nn.module import Module
from kilonet.nn.normalization import BatchNorm2d
from kilonet.nn.recorder import ROOT, Recorder, Scope
from kilonet.nn.value import Value, value_of
from kilonet.user_code.mistakes import UserCodeError

_STATISTICS = ("running_mean", "running_var")


def trace(module: Module, source: str, image_shape: tuple[int, ...], classes: int) -> Definition:
    """Runs the module's `forward` on sample H,W,C images, and adds a softmax with cross-entropy to its logits.

    `source` is what messages call the model where they have no line of the user's to give.
    """
    names, aliases = _names_in(module)
    builder = Builder(image_shape, classes)
    recorder = Recorder(source, builder, names)
    with recorder.recording():
        output = module(Value(X, (0,)))
        with recorder.inside(Scope(ROOT, type(module).__name__, module._made_at)):
            logits = _checked_logits(output, recorder, classes)
        with recorder.inside(Scope(LOSS, "CrossEntropyLoss", None)):
            recorder.add(CrossEntropyFunction(), logits)
    nodes = without_unused(builder.nodes)
    _check_parameters(module, nodes, source)
    types = {node.module: builder.module_types[node.module] for node in nodes[1:]}
    return Definition(nodes, classes, types, aliases)


def _names_in(root: Module) -> tuple[dict[int, str], dict[str, str]]:
    """The first attribute path of each module and tensor, by its id, and a shared tensor's by its other paths."""
    names: dict[int, str] = {}
    aliases: dict[str, str] = {}
    for path, module in root.named_modules(remove_duplicate=False):
        if (first := names.setdefault(id(module), path or ROOT)) != (path or ROOT) and isinstance(module, BatchNorm2d):
            aliases |= {f"{path}.{statistic}": f"{first}.{statistic}" for statistic in _STATISTICS}
    for path, tensor in root.named_tensors():
        if (first := names.setdefault(id(tensor), path)) != path:
            aliases[path] = first
    return names, aliases


def _checked_logits(output: object, recorder: Recorder, classes: int) -> int:
    try:
        node = value_of(output).node()
    except InputError as error:
        raise UserCodeError(f"{recorder.locate(None)}: forward() should return the logits: {error}") from None
    logits = recorder.builder.outputs[node]
    if logits.nhwc == (*recorder.builder.graph.images.shape[:1], 1, 1, classes):
        return node
    remedy = "end it with nn.Linear(width, classes)"
    if logits.nhwc[1:3] != (1, 1):
        remedy = "put nn.GlobalAvgPool() or nn.Flatten() before its classifier"
    location = recorder.builder.nodes[node].location or recorder.locate(None)
    shapes = f"of shape (N, 1, 1, {classes}), but gives {logits.describe()}"
    raise UserCodeError(f"{location}: the model should give logits {shapes}; {remedy}")


def ancestors(nodes: Sequence[Node], inputs_of: Callable[[Node], Iterable[int]]) -> list[int]:
    """The indices of the last node and of all that lead to it, in order."""
    found = {len(nodes) - 1}
    for index in reversed(range(len(nodes))):
        if index in found:
            found.update(inputs_of(nodes[index]))
    return sorted(found)


def without_unused(nodes: Sequence[Node]) -> tuple[Node, ...]:
    kept = {old: new for new, old in enumerate(ancestors(nodes, lambda node: node.inputs))}
    return tuple(replace(nodes[old], inputs=tuple(kept[index] for index in nodes[old].inputs)) for old in kept)


def differentiable_inputs(node: Node) -> Iterable[int]:
    if not isinstance(node.function, PointwiseFunction):
        return node.inputs
    return [source for index, source in enumerate(node.inputs) if derivative(node.function.expression, index)]


def _parameter_names(nodes: Iterable[Node]) -> Iterator[str]:
    return (spec.name for node in nodes for _, spec in node.function if isinstance(spec, ParameterSpec))


def _check_parameters(module: Module, nodes: Sequence[Node], source: str) -> None:
    """Refuses a tensor that would be left out of the checkpoint, and a parameter that would never learn."""
    used = set(_parameter_names(nodes))
    learning = set(_parameter_names(nodes[index] for index in ancestors(nodes, differentiable_inputs)))
    seen = set()
    for name, tensor in module.named_tensors():
        if id(tensor) in seen:
            continue
        seen.add(id(tensor))
        if name not in used:
            problem = "has no effect on the logits, as forward() does not use it; use it or remove it"
        elif tensor.requires_grad and name not in learning:
            problem = (
                "would never learn, as it reaches the logits only through comparisons, which have no gradient; "
                "use a smooth function such as nn.sigmoid, or give it requires_grad=False"
            )
        else:
            continue
        raise UserCodeError(f"{tensor.made_at or source}: '{name}' {problem}")
