"""Residual networks with any activation and with drop path: fused against unfused, and for any thread count."""

import numpy as np
import pytest

from kilonet import nn
from kilonet.backends.cpu.backend import CpuBackend
from kilonet.graph import ops
from kilonet.graph.passes.plan import make_plan
from kilonet.models.resnet import BasicBlock, Bottleneck, Variant
from tests.support.networks import random_batch, replica_of

BACKEND = CpuBackend(np.float64, threads=2)
ACTIVATIONS = ["relu", "silu", "gelu"]


def small_resnet(activation, drop_path):
    variant = Variant(activation)
    blocks = BasicBlock(12, 12, 1, variant), Bottleneck(12, 5, 2, variant), Bottleneck(20, 5, 1, variant)
    for block in blocks:
        block.drop_path = nn.DropPath(drop_path)
    return nn.Sequential(
        *(nn.Conv2d(3, 9, 3, padding=1), nn.make_activation(activation)),
        *(nn.Conv2d(9, 12, 3, padding=1, bias=False), nn.BatchNorm2d(12), nn.make_activation(activation)),
        *(nn.MaxPool2d(3, stride=2, padding=1), *blocks, nn.GlobalAvgPool(), nn.Linear(20, 7)),
    )


@pytest.mark.parametrize("size", [9, 101], ids=["one chunk", "many"])
@pytest.mark.parametrize("drop_path", [0, 0.4])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_fusion_changes_nothing(activation, drop_path, size):
    fused, plain = (
        replica_of(small_resnet(activation, drop_path), BACKEND, size=size, fusion=on, reduce="fp32")
        for on in (True, False)
    )
    batch = random_batch(5, size)
    for replica in (fused, plain):
        replica.accumulate(*batch, 5)
    for name, gradient in plain.gradients().items():
        assert gradient.any(), name
        np.testing.assert_allclose(fused.gradients()[name], gradient, 1e-8, 1e-10, err_msg=name)
    np.testing.assert_allclose(fused.infer(*batch[:2]).scores, plain.infer(*batch[:2]).scores, atol=1e-12)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_only_drop_paths_factors_need_a_pointwise_op(activation):
    graph = replica_of(small_resnet(activation, 0.4)).network.trace(5, training=True)
    plan = make_plan(graph, BACKEND.storage, 5, BACKEND.target.fusions)
    assert [op.y.shape for op in plan.ops if isinstance(op, ops.Pointwise)] == [(5, 1, 1, 1)] * 3


def test_results_are_bitwise_identical_for_any_thread_count():
    results = set()
    for threads in (1, 2, 3):
        replica = replica_of(small_resnet("gelu", 0.4), CpuBackend(threads=threads), size=160)
        replica.accumulate(*random_batch(5, 160), 5)
        replica.update(0.1, 1)
        results.add(b"".join(values.tobytes() for values in replica.weights().values()))
    assert len(results) == 1
