"""The graph passes."""

from itertools import combinations
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kilonet.config.recipe import Fusion
from kilonet.graph import ops
from kilonet.graph.parameters import FlatLayout
from kilonet.graph.passes import buckets
from kilonet.graph.passes.fusion import ACTIVATIONS, ALL_FUSIONS
from kilonet.graph.passes.plan import make_plan
from kilonet.graph.tensor import MemorySpace, host_storage
from kilonet.models.lookup import load_blueprint
from tests.support.networks import EVERY_FUSION, branching_layers, random_batch, replica_of

STORAGE = host_storage(np.float32)
some_fusions = st.sets(st.sampled_from(sorted(ALL_FUSIONS))).map(ALL_FUSIONS.difference)


@pytest.mark.slow
@settings(max_examples=150)
@given(branching_layers(width=9))
def test_the_cpus_passes_change_no_result(layers):
    plain, optimised = (replica_of(layers, size=4, fusion=on) for on in (False, True))
    batch = random_batch(3, 4)
    for replica in (plain, optimised):
        replica.accumulate(*batch, 3)
    for name, gradient in plain.gradients().items():
        np.testing.assert_allclose(optimised.gradients()[name], gradient, atol=1e-10)
    np.testing.assert_allclose(optimised.infer(*batch[:2]).scores, plain.infer(*batch[:2]).scores, atol=1e-12)


@given(branching_layers(), st.booleans(), some_fusions)
@example(EVERY_FUSION, True, ALL_FUSIONS)
def test_tensors_alive_together_share_no_memory(layers, training, fusions):
    plan = make_plan(replica_of(layers, size=4).network.trace(2, training=training), STORAGE, 2, fusions)
    uses = {tensor: [] for tensor in plan.offsets}
    for index, op in enumerate(plan.ops):
        for tensor in op.tensors().values():
            if tensor.space is MemorySpace.ARENA:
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
    plan, plain = make_plan(graph, STORAGE, 8, {ACTIVATIONS}), make_plan(graph, STORAGE, 8, set(), reuse_buffers=False)
    assert not any(isinstance(op, ops.Pointwise) for op in plan.ops)
    assert plan.arena_bytes < plain.arena_bytes / 3


def test_a_recipe_can_switch_off_each_pass():
    assert Fusion().enabled == ALL_FUSIONS and not Fusion.model_validate(False).enabled


def test_backward_finishes_the_flat_buffer_from_its_start():
    replica = replica_of("resnet18", size=32)
    plan = make_plan(replica.network.trace(2, training=True), STORAGE, 2, ALL_FUSIONS)
    offsets = [replica.layout.offsets[op.dweight.name] for op in plan.ops if isinstance(op, ops.ConvBackwardWeights)]
    assert len(offsets) == 21 and offsets == sorted(offsets)


@given(branching_layers(), some_fusions, st.sampled_from([64, 256, 2**18]))
@example(EVERY_FUSION, ALL_FUSIONS, 64)
def test_no_op_adds_to_a_bucket_after_its_stage(layers, fusions, last_bucket):
    replica = replica_of(layers)
    layout, plan = replica.layout, make_plan(replica.network.trace(2, training=True), STORAGE, 2, fusions, exact=True)
    with patch.object(buckets, "LAST_BUCKET_ELEMENTS", last_bucket):
        cut = buckets.cut_buckets(layout)
    stages = buckets.cut_stages(plan.ops, layout, cut)
    assert [element for bucket in cut for element in bucket] == list(range(layout.gradient_buffer_size))
    assert [op for stage in stages for op in plan.ops[stage]] == plan.ops
    for bucket, stage in zip(cut, stages, strict=True):
        later = [
            tensor for op in plan.ops[stage.stop :] for tensor in op.outputs() if tensor.space is MemorySpace.GRADIENTS
        ]
        assert all(layout.offsets[tensor.name] >= bucket.stop for tensor in later)


def test_nearly_all_of_resnet_50s_gradients_are_allreduced_before_the_last_stage():
    network = load_blueprint("resnet50").network(1000)
    layout, graph = FlatLayout(network.parameters.values(), STORAGE), network.trace(2, training=True)
    plan, cut = make_plan(graph, STORAGE, 2, ALL_FUSIONS), buckets.cut_buckets(layout)
    last_stage = plan.ops[buckets.cut_stages(plan.ops, layout, cut)[-1]]
    assert len(cut[-1]) < layout.size / 50
    assert sum(isinstance(op, ops.ConvBackwardWeights) for op in last_stage) >= 10
