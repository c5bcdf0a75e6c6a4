"""The optimisers, mixup, binary cross-entropy, blurring and stochastic depth, against the CPU backend."""

from copy import deepcopy

import numpy as np
import pytest

from kilonet.backends.cpu.backend import CpuBackend
from kilonet.graph.ops import Mixup
from kilonet.graph.tensor import DType, Tensor
from kilonet.optim.update import AVERAGE
from tests.support.kernels import assert_matches_cpu
from tests.support.networks import RECIPE_LAYERS, cosine, random_batch, relative_error, replica_of

CASES = {
    "lars": {"optimizer": {"name": "lars", "trust": 0.5, "clip_norm": 0.5}, "augment": {"mixup": 0.5}},
    "adamw": {"optimizer": {"name": "adamw", "epsilon": 1e-3, "decay_all": True}, "loss": "bce", "reduce": "fp32"},
    "adam": {"optimizer": {"name": "adam", "epsilon": 1e-3, "weight_decay": 0.1}, "freeze_statistics": True},
    "rmsproptf": {
        "optimizer": {
            "name": "rmsproptf",
            "alpha": 0.2,
            "epsilon": 0.01,
            "weight_decay": 0.1,
            "clip_norm": 2,
            "layer_decay": 0.8,
        }
    },
    "lamb": {
        "optimizer": {"name": "lamb", "epsilon": 1e-3, "weight_decay": 0.1, "clip_norm": 0.05},
        "augment": {"cutmix": 1},
        "loss": "bce",
        "bce_threshold": 0.2,
    },
}


def train(backend, keys):
    replica = replica_of(RECIPE_LAYERS, backend, size=13, ema_decay=0.5, label_smoothing=0.1, **keys)
    start = replica.weights()
    for step in range(1, 4):
        images = np.random.default_rng(step).integers(0, 256, (6, 13, 13, 3), np.uint8)
        replica.accumulate(images, *random_batch(6, 1, seed=step)[1:], 6)
        replica.update(0.01, 1, step)
    weights, state = replica.snapshot()()
    with replica.averaged():
        assert all((values == state[AVERAGE][name]).all() for name, values in replica.weights().items())
        scores = replica.infer(images, np.zeros(6, int)).scores
    changes = [values[name] - start[name] for values in (weights, state[AVERAGE]) for name in start]
    return replica, changes, scores


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_three_updates_follow_the_cpu(backend, case):
    replica, changes, scores = train(backend, CASES[case])
    reference, expected, wanted = train(CpuBackend(np.float64), CASES[case])
    is_bf16 = backend.storage.operand.itemsize == 2
    for change, cpu_change in zip(changes, expected, strict=True):
        if reference.recipe.freeze_statistics and not cpu_change.any():
            assert not change.any()
        elif is_bf16:
            assert cosine(change, cpu_change) > 0.95
        else:  # some changes are not far above the rounding of a float32 weight
            np.testing.assert_allclose(change, cpu_change, 0, 1e-3 * abs(cpu_change).max() + 5e-7)
    assert replica.totals().loss == pytest.approx(reference.totals().loss, rel=2e-2 if is_bf16 else 1e-4)
    assert relative_error(scores, wanted) < (5e-2 if is_bf16 else 1e-4)


@pytest.mark.parametrize("case", ["lamb", "rmsproptf"])
def test_an_update_that_diverges_leaves_all_state_as_it_was(backend, case):
    for either in (backend, CpuBackend()):
        replica, _, _ = train(either, CASES[case])
        before = deepcopy(replica.snapshot()())
        images, labels, keys = random_batch(6, 13)
        replica.accumulate(images * np.inf, labels, keys, 6)
        replica.update(0.01, 1, 4)
        np.testing.assert_equal(replica.snapshot()(), before)


def test_mixup_and_cutmix(backend):
    x, y = (Tensor(name, (3, 5, 7, 3), DType.BYTE, channel_axes=()) for name in "xy")
    op = Mixup(x, Tensor("mixup_params", (3, 6), DType.FLOAT, channel_axes=()), y)
    assert_matches_cpu(
        op, backend, {op.mixup_params: [[0, 0.25, 0, 0, 0, 0], [0, 1, 1, 2, 4, 7], [0, 0.5, 0, 0, 1, 1]]}
    )
