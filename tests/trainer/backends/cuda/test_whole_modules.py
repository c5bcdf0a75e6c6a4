"""The models that use all of nn, against the CPU in float64. tests/peers compares that with PyTorch."""

from functools import cache

import numpy as np
import pytest

from kilonet.backends.cpu.backend import CpuBackend
from kilonet.graph.tensor import unpadded
from tests.support.modules import MODELS, SIZE
from tests.support.networks import random_batch, relative_error, replica_of


def five_updates(kind, backend):
    """The replica, its logits before the updates, the gradients of all five, and the change of each tensor."""
    replica = replica_of(MODELS[kind](7), backend, size=SIZE, optimizer={"weight_decay": 0.05})
    start, (images, labels, _) = replica.weights(), random_batch(4, SIZE, seed=9)
    logits = replica.infer(images, labels, replica.network.giving_logits).scores
    steps = []
    for step in range(5):
        replica.accumulate(*random_batch(4, SIZE, seed=step), 4)
        steps.append(replica.gradients())
        replica.update(0.02, 1)
    gradients = {name: np.stack([each[name] for each in steps]) for name in steps[0]}
    changes = {name: values - start[name] for name, values in replica.weights().items()}
    return replica, logits, gradients, changes


@cache
def reference(kind):
    return five_updates(kind, CpuBackend(np.float64))[1:]


def largest_error(found, expected):
    """Relative to each tensor's norm, but at least the median one: a small gradient is a sum whose terms cancel."""
    norms = {name: np.linalg.norm(values) for name, values in expected.items()}
    typical = np.median(list(norms.values()))
    return max((np.linalg.norm(found[name] - expected[name]) / max(norms[name], typical), name) for name in norms)


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_logits_gradients_and_five_updates_follow_float64_to_rounding(kind, backend):
    (replica, logits, *found), (expected_logits, *expected) = five_updates(kind, backend), reference(kind)
    is_bf16, errors = backend.storage.operand.itemsize == 2, list(map(largest_error, found, expected))
    print(f"logits {relative_error(logits, expected_logits):.1e}, gradients {errors[0]}, changes {errors[1]}")
    assert relative_error(logits, expected_logits) < (0.05 if is_bf16 else 1e-5)
    # In bf16 a rounding can move a max pool's winner or flip a comparison, which changes that element's whole gradient.
    has_kinks = kind in ("windows", "formulas")
    assert max(errors)[0] < ((0.3 if has_kinks else 0.05) if is_bf16 else 1e-4)
    weights, storage = replica.buffers.read(replica.buffers.update.weights), backend.storage
    for name, parameter in replica.layout.parameters.items():
        stored = weights[replica.layout.offsets[name] :][: storage.size(parameter.tensor)]
        real = unpadded(stored.reshape(storage.shape(parameter.tensor)), parameter.tensor)
        assert np.count_nonzero(stored) == np.count_nonzero(real), f"the padding of {name} is no longer zero"
