"""The graph passes."""

from itertools import combinations

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from kilonet import layers as L
from kilonet.graph import ops
from kilonet.graph.plan import Passes, make_plan
from kilonet.graph.tensor import Home, host_storage
from kilonet.models.lookup import load_blueprint
from tests.support.networks import random_batch, replica_of

STORAGE = host_storage(np.float32)


@st.composite
def branching_layers(draw):
    """Layers of one shape that read from, and add, any earlier ones."""
    layers = [L.Convolution(filters=4)]
    for _ in range(draw(st.integers(1, 8))):
        earlier = st.integers(0, len(layers) - 1)
        common = {"input": draw(st.none() | earlier), "activation": draw(st.sampled_from(["linear", "leaky", "tanh"]))}
        choices = [
            L.Convolution(filters=4, size=3, padding=1, batch_norm=draw(st.booleans()), **common),
            L.BatchNorm(**common),
            L.Activation(**common),
            L.Shortcut(source=draw(earlier), **common),
        ]
        layers.append(draw(st.sampled_from(choices)))
    return [*layers, L.Connected(outputs="classes"), L.Softmax()]


@settings(max_examples=150)
@given(branching_layers())
def test_the_passes_change_no_result(layers):
    plain, optimised = (replica_of(layers, size=4, passes=Passes(on, on)) for on in (False, True))
    batch = random_batch(3, 4)
    for replica in (plain, optimised):
        replica.accumulate(*batch, 3)
    for name, gradient in plain.gradients().items():
        np.testing.assert_allclose(optimised.gradients()[name], gradient, atol=1e-10)
    np.testing.assert_allclose(optimised.infer(*batch[:2]).scores, plain.infer(*batch[:2]).scores, atol=1e-12)


@given(branching_layers(), st.booleans())
def test_tensors_alive_together_share_no_memory(layers, training):
    plan = make_plan(replica_of(layers, size=4).network.trace(2, training=training), STORAGE, 2)
    uses = {tensor: [] for tensor in plan.offsets}
    for index, op in enumerate(plan.ops):
        for tensor in op.tensors().values():
            if tensor.home is Home.ARENA:
                uses[tensor].append(index)
    for tensor in plan.graph.inputs:
        uses[tensor].append(-1)
    for tensor in plan.graph.outputs:
        uses[tensor].append(len(plan.ops))
    ends = {tensor: offset + STORAGE.nbytes(tensor) for tensor, offset in plan.offsets.items()}
    assert max(ends.values()) <= plan.arena_bytes
    for first, second in combinations(uses, 2):
        if min(uses[first]) <= max(uses[second]) and min(uses[second]) <= max(uses[first]):
            assert ends[first] <= plan.offsets[second] or ends[second] <= plan.offsets[first]


def test_resnet_needs_no_op_of_its_own_for_an_activation_or_a_sum():
    graph = load_blueprint("resnet50").network(1000).trace(8, training=True)
    plan, plain = make_plan(graph, STORAGE, 8), make_plan(graph, STORAGE, 8, Passes(False, False))
    assert not any(isinstance(op, ops.Activate | ops.ActivateBackward | ops.Add) for op in plan.ops)
    assert plan.arena_bytes < plain.arena_bytes / 3
    assert plan.bytes_moved < plain.bytes_moved


def test_backward_finishes_the_flat_buffer_from_its_start():
    replica = replica_of(load_blueprint("resnet18").layers, size=32)
    plan = make_plan(replica.network.trace(2, training=True), STORAGE, 2)
    offsets = [replica.layout.offsets[op.dweight.name] for op in plan.ops if isinstance(op, ops.ConvBackwardWeights)]
    assert len(offsets) == 21 and offsets == sorted(offsets)
