"""The recipe keys that change a network's definition, and the rules by which they find their nodes."""

from dataclasses import replace

from kilonet.errors import InputError
from kilonet.graph.initializers import Constant
from kilonet.graph.ops.batch_norm import BatchNormFunction
from kilonet.graph.ops.convolution import ConvFunction
from kilonet.graph.ops.loss import BinaryCrossEntropyFunction, CrossEntropyFunction
from kilonet.graph.ops.pointwise import DropoutFunction
from kilonet.network.definition import Definition

MODIFYING_KEYS = ("blurpool", "zero_init", "stochastic_depth")


def with_scores(definition: Definition, *, multi_label: bool) -> Definition:
    """Ends the network in a sigmoid for each class, or undoes that."""
    if definition.loss is None or multi_label == bool(definition.indexed(BinaryCrossEntropyFunction)):
        return definition
    nodes, index = list(definition.nodes), definition.loss
    function, kind = (
        (BinaryCrossEntropyFunction(), "BCEWithLogitsLoss")
        if multi_label
        else (CrossEntropyFunction(), "CrossEntropyLoss")
    )
    nodes[index] = replace(nodes[index], function=function)
    return replace(definition, nodes=tuple(nodes), module_types={**definition.module_types, nodes[index].module: kind})


def with_blurpool(definition: Definition) -> Definition:
    """Blurs the input of every strided convolution but the network's first convolution."""
    convolutions = definition.indexed(ConvFunction)
    strided = [index for index, conv in convolutions[1:] if max(conv.stride) > 1]
    if not strided:
        raise InputError("blurpool: the model has no strided convolution after its first")
    return definition.with_fields({index: {"blur": True} for index in strided})


def without_zero_init(definition: Definition) -> Definition:
    """Starts at 1 each batch norm scale that would start at 0."""
    scales = {index: norm.scale for index, norm in definition.indexed(BatchNormFunction) if norm.scale}
    zeroed = {index: scale for index, scale in scales.items() if scale.init == Constant()}
    one = {"init": Constant(value=1.0)}
    return definition.with_fields({index: {"scale": scale.model_copy(update=one)} for index, scale in zeroed.items()})


def with_stochastic_depth(definition: Definition, last_probability: float) -> Definition:
    """Sets the probability of each DropPath. It rises linearly from 0 with the depth of its block, as in timm.

    Those that are attributes of one module, such as a transformer block's two, get the same probability.
    """
    blocks: list[list[int]] = []
    previous = None
    for index, drop in definition.indexed(DropoutFunction):
        if drop.ends_branch:
            block = _block_of(definition, index)
            blocks += [[]] if block is None or block != previous else []
            blocks[-1].append(index)
            previous = block
    if not blocks:
        raise InputError(
            "stochastic_depth: the model has no shortcuts to drop branches of; in Python, end each residual branch "
            "with an nn.DropPath()"
        )
    depths = [block / (len(blocks) - 1) for block in range(len(blocks))] if len(blocks) > 1 else [1.0]
    pairs = zip(blocks, depths, strict=True)
    return definition.with_fields(
        {index: {"probability": last_probability * depth} for block, depth in pairs for index in block}
    )


def _block_of(definition: Definition, index: int) -> str | None:
    """The module whose attribute a DropPath is, if that is a block inside the model with a `forward` of its own."""
    parent = definition.nodes[index].module.rpartition(".")[0]
    is_module = definition.module_types.get(definition.nodes[index].module) == "DropPath"
    return parent if is_module and parent in definition.module_types else None
