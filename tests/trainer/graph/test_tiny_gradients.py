"""The scale that a recipe chooses for fixed-point gradients keeps the tiny ones, and has room for the large ones."""

import math

import numpy as np
import pytest

from kilonet import nn
from kilonet.graph.ops import AccumulatingOp
from kilonet.graph.ops.base import StatisticsOp
from kilonet.runtime.costs import StepCosts
from tests.support.devices import open_or_skip
from tests.support.networks import EVERY_FUSION, random_batch, relative_error, replica_of

BATCH = 32768


def linear_replica(classes, bias=0.0, backend=None, **keys):
    """A classifier of one pixel, with zero weights."""
    model = nn.Sequential(nn.GlobalAvgPool(), nn.Linear(3, classes))
    replica = replica_of(model, backend, classes=classes, size=1, **keys)
    replica.load({"1.weight": np.zeros((classes, 3)), "1.bias": np.full(classes, bias)})
    return replica


def absent_gradient(classes, micro_batch, **keys):
    """The gradient of an absent class's bias, as a fraction of the true one, when each class scores 1 / classes."""
    replica = linear_replica(classes, -math.log(classes - 1), loss="bce", batch=BATCH, micro_batch=micro_batch, **keys)
    replica.accumulate(*random_batch(micro_batch, 1), BATCH)
    return replica.gradients()["1.bias"][-1] / (micro_batch / BATCH / classes**2)


@pytest.mark.parametrize(("classes", "micro_batch", "at_40_bits"), [(21841, 64, 1.11), (100_000, 32, 0)])
def test_bce_keeps_the_gradient_of_absent_classes(classes, micro_batch, at_40_bits):
    assert absent_gradient(classes, micro_batch) == pytest.approx(1, rel=3e-4)
    assert absent_gradient(classes, micro_batch, gradient_bits=40) == pytest.approx(at_40_bits, abs=0.01)


class LayerScaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)
        self.gamma = nn.Parameter(np.full(16, 1e-6))

    def forward(self, x):
        return x + self.gamma * self.down(nn.gelu(self.up(self.norm(x))))


def first_step_of_adamw(**keys):
    """How a branch's weights move behind a layer scale of 1e-6, in float64, with 128 micro-batches."""
    model = nn.Sequential(nn.Conv2d(3, 16, 1), LayerScaled(), nn.GlobalAvgPool(), nn.Linear(16, 7))
    replica = replica_of(model, size=2, optimizer={"name": "adamw", "weight_decay": 0}, **keys)
    replica.load(before := replica.network.initial_weights(0))
    for seed in range(128):
        replica.accumulate(*random_batch(2, 2, seed=seed), 256)
    replica.update(1e-3, 128)
    return replica.weights()["1.up.weight"] - before["1.up.weight"]


def test_adamw_moves_the_weights_behind_a_tiny_layer_scale_as_float64_does():
    expected = first_step_of_adamw(reduce="fp32")  # which is float64 on this backend
    assert relative_error(first_step_of_adamw(), expected) < 1e-4
    assert relative_error(first_step_of_adamw(gradient_bits=40), expected) > 1e-3


@pytest.mark.parametrize(
    ("keys", "classes", "feature"),
    [({}, 10, 4e6), ({"optimizer": {"name": "adamw"}}, 10, 6e4), ({"loss": "bce"}, 1000, 6e4)],
)
def test_large_gradients_fit(keys, classes, feature):
    replica, (_, labels, rng_keys) = linear_replica(classes, **keys), random_batch(1, 1)
    for _ in range(4):
        replica.accumulate(np.full((1, 1, 1, 3), feature), labels, rng_keys, 4)
    error = 0.5 / classes if "loss" in keys else 1 - 1 / classes
    assert replica.gradients()["1.weight"][labels[0]] == pytest.approx(-feature * error)
    replica.update(0.1, 4)
    assert replica.totals().updates_since_divergence == 0


@pytest.mark.parametrize("device", ["cpu", "cuda-emu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["sgd", "lars", "adamw", "rmsproptf"])
def test_every_reader_of_the_gradients_knows_their_scale(device, name):
    def trained(**keys):
        optimizer = {"name": name, "clip_norm": 0.1} | ({} if name == "sgd" else {"epsilon": 0.01})
        replica = linear_replica(7, 0.1, open_or_skip(device, "fp32"), optimizer=optimizer, **keys)
        for step in (1, 2):
            replica.accumulate(*random_batch(4, 1, seed=step), 4)
            replica.update(0.5, 1, step)
        return replica.weights()["1.weight"]

    assert relative_error(trained(gradient_bits=52), trained(reduce="fp32")) < 1e-5


def test_fusion_keeps_the_scale_of_gradients_and_of_statistics():
    replica = replica_of(EVERY_FUSION, gradient_bits=52, batch=2)
    ops = StepCosts(replica.network, replica.recipe, open_or_skip("cuda-emu", "bf16").target).plan.ops
    parts = [part for op in ops for part in (op, *op.parts().values()) if isinstance(part, AccumulatingOp)]
    assert {(isinstance(op, StatisticsOp), op.fixed_scale) for op in parts} == {(True, 2**24), (False, 2**52)}
