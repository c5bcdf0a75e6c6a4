"""A small model of each family: fused against unfused, and for any thread count."""

from functools import partial

import numpy as np
import pytest

from kilonet import nn
from kilonet.backends.cpu.backend import CpuBackend
from kilonet.graph.passes.plan import make_plan
from kilonet.models.convnext import convnext
from kilonet.models.efficientnet import efficientnet
from kilonet.models.regnet import regnet
from kilonet.models.vit import VisionTransformer
from tests.support.networks import random_batch, replica_of

BACKEND = CpuBackend(np.float64, threads=2)
SIZE, COUNT = 56, 5
MODELS = {
    "vit": partial(VisionTransformer, embed_dim=24, depth=2, num_heads=2, patch_size=4, img_size=48, init_values=0.5),
    "convnext": partial(convnext, depths=(2, 1), dims=(16, 24), patch_size=2, ls_init_value=0.5),
    "efficientnet": partial(efficientnet, [(1, 3, 1, 1, 16), (2, 3, 2, 3, 24)], True),
    "regnet": partial(regnet, depth=3, w0=16, wa=8.0, wm=2.0, group_size=8, se_ratio=0.25),
}
# The parts that fusion must have made in each, or the comparison would show nothing.
PARTS = {
    "vit": {"LayerNorm.residual", "LayerNormBackward.epilogue", "ConvBackwardWeights.dbias"},
    "convnext": {"Conv.epilogue", "grouped ConvBackwardInput.epilogue", "grouped ConvBackwardWeights.dbias"},
    "efficientnet": {"grouped Conv.prologue", "grouped Conv.statistics", "grouped ConvBackwardInput.sums"},
    "regnet": {"grouped Conv.statistics", "grouped ConvBackwardInput.sums", "ConvBackwardInput.epilogue"},
}


def model_with_drop_path(family):
    model = MODELS[family](7)
    for module in model.modules():
        if isinstance(module, nn.DropPath):
            module.drop_prob = 0.3
    return model


def parts_of(replica):
    graph = replica.network.trace(COUNT, training=True)
    for op in make_plan(graph, BACKEND.storage, COUNT, BACKEND.target.fusions).ops:
        prefix = "grouped " * (getattr(getattr(op, "shape", None), "groups", 1) > 1)
        yield from (f"{prefix}{type(op).__name__}.{role}" for role in (*op.parts(), *op.tensors()))


@pytest.mark.parametrize("family", MODELS)
def test_fusion_changes_nothing(family):
    fused, plain = (
        replica_of(model_with_drop_path(family), BACKEND, size=SIZE, fusion=on, reduce="fp32") for on in (True, False)
    )
    assert PARTS[family] <= set(parts_of(fused))
    batch = random_batch(COUNT, SIZE)
    for replica in (fused, plain):
        replica.accumulate(*batch, COUNT)
    found = fused.gradients()
    for name, gradient in plain.gradients().items():
        np.testing.assert_allclose(found[name], gradient, 1e-8, 1e-11, err_msg=name)
    np.testing.assert_allclose(fused.infer(*batch[:2]).scores, plain.infer(*batch[:2]).scores, atol=1e-12)


@pytest.mark.parametrize("family", MODELS)
def test_results_are_bitwise_identical_for_any_thread_count(family):
    results = set()
    for threads in (1, 3):
        replica = replica_of(model_with_drop_path(family), CpuBackend(threads=threads), size=2 * SIZE)
        replica.accumulate(*random_batch(COUNT, 2 * SIZE), COUNT)
        results.add(b"".join(values.tobytes() for values in replica.gradients().values()))
    assert len(results) == 1
