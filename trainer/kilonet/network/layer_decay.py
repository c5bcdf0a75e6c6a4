"""Divides any network into the layers of layer-wise learning-rate decay (Clark et al. 2020, Bao et al. 2021)."""

import math
from bisect import bisect_right
from collections import defaultdict

from kilonet.graph.graph import ParameterSpec
from kilonet.graph.ops.convolution import WeightedFunction
from kilonet.network.network import Network


def parameter_depths(network: Network) -> dict[str, int]:
    """How many layers come after each parameter's own: 0 for the head, 1 for the last block, and so on."""
    starts = _layer_starts(network)
    depths: dict[str, int] = {}
    for index, function in enumerate(network.definition.functions()):
        for _, spec in function:
            if isinstance(spec, ParameterSpec):
                depths.setdefault(spec.name, len(starts) - bisect_right(starts, index))
    return depths


def _layer_starts(network: Network) -> list[int]:
    """The first node of each layer after the stem.

    What runs between two blocks belongs to the later one, and the last block takes all that runs before the pooling.
    Without blocks, each convolution or linear layer starts a layer.
    """
    weighted = [index for index, _ in network.definition.indexed(WeightedFunction)]
    blocks = _blocks(network, weighted)
    if not blocks:
        return weighted[1:]
    ends = [block[-1] for block in blocks]
    pixels = [math.prod(output.nhwc[1:3]) for output in network.node_outputs]
    ends[-1] = max([ends[-1], *(index for index in range(weighted[-1]) if pixels[index] > 1)])
    return [blocks[0][0], *(end + 1 for end in ends)]


def _blocks(network: Network, weighted: list[int]) -> list[list[int]]:
    """The nodes of each block, in order.

    A block is an innermost module whose name ends in a number and which holds several convolutions or linear layers,
    but not the network's first or last.
    """
    members = defaultdict(list)
    for index, node in enumerate(network.definition.nodes):
        path = node.module.split(".")
        for length, name in enumerate(path, start=1):
            if name[-1:].isdigit():
                members[".".join(path[:length])].append(index)
    inner, outer = set(weighted[1:-1]), {*weighted[:1], *weighted[-1:]}
    found = [name for name, nodes in members.items() if len(inner.intersection(nodes)) > 1 and outer.isdisjoint(nodes)]
    parents = {name.rsplit(".", count)[0] for name in found for count in range(1, name.count(".") + 1)}
    return sorted((members[name] for name in found if name not in parents), key=max)
