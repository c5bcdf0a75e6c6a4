"""Fused graphs against unfused ones, and the plan's count of bytes against what the kernels touch."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kilonet.backends.cuda.target import cuda_target
from kilonet.graph.ops import Loss
from kilonet.graph.ops.convolution import WeightedFunction
from kilonet.graph.passes.fusion import ALL_FUSIONS
from kilonet.graph.tensor import DType
from kilonet.models.lookup import load_blueprint
from kilonet.runtime.costs import StepCosts
from tests.support import networks
from tests.support.devices import has_real_gpu, open_or_skip
from tests.support.kernels import SmallHybrid, counting, is_emulator, small_resnet
from tests.support.networks import (
    EVERY_FUSION,
    EVERY_LAYER,
    branching_layers,
    network_of,
    random_batch,
    relative_error,
    replica_of,
)

# The other passes change an order of summation.
BITWISE_IDENTICAL = ("masks", "pooling", "prologues", "shortcuts")
# In bf16 those change some roundings, which may flip a ReLU. The emulator's errors are 0.1, 0.006, 0.0003 and 0.
BF16_TOLERANCES = {"activations": 0.15, "backward_sums": 0.02, "statistics": 0.01, "stem": 0.01}
# These find nothing to do in a ResNet.
HYBRID_PASSES = ("tokens", "residuals", "epilogues", "biases")
BF16_TOLERANCES |= dict.fromkeys(HYBRID_PASSES, 0.02)
# At 32 px, Darknet19's last batch norms would see four values, and magnify a rounding until it flips a ReLU.
MODELS = {"resnet18": 32, "resnet50": 32, "alexnet": 64, "darknet19": 64}


def without(*names):
    return dict.fromkeys(names, False)


def narrowed_network_of(*arguments):
    """Shrinks wide layers, which would take minutes without a GPU. Widths stay distinct, and the widest fill a tile."""
    network = network_of(*arguments)
    changes = {
        index: {"outputs": min(function.outputs, 64 + function.outputs // 16)}
        for index, function in enumerate(network.definition.functions())
        if isinstance(function, WeightedFunction)
    }
    return replace(network, definition=network.definition.with_fields(changes))


def after_a_pass(layers, backend, fusion, size, count=4, validate=True):
    """Returns the gradient buffer by tensor name, including the batch statistics, and the validation scores."""
    replica = replica_of(layers, backend, size=size, fusion=fusion)
    images, labels, keys = random_batch(count, size)
    replica.accumulate(images, labels, keys, count)
    gradients = replica.layout.unflatten(replica.buffers.read(replica.buffers.update.gradients).astype(np.float64))
    return gradients | {"scores": replica.infer(images, labels).scores} if validate else gradients


def assert_agree(found, expected, tolerance):
    # Some gradients, such as that of a bias before a batch norm, are nothing but rounding error.
    floor = 1e-2 * max(np.linalg.norm(values) for name, values in expected.items() if name.endswith(".weight"))
    for name, values in expected.items():
        scale = max(np.linalg.norm(values), floor if name.endswith(("weight", "bias")) else 0)
        assert np.linalg.norm(found[name] - values) <= tolerance * scale, name


@pytest.mark.slow
@settings(max_examples=60)
@given(branching_layers(width=9), st.sets(st.sampled_from(sorted(ALL_FUSIONS)), max_size=3))
@example(EVERY_FUSION, set())
def test_any_graph_with_any_passes_matches_the_unfused_cpu(float32_backend, layers, off):
    found = after_a_pass(layers, float32_backend, without(*off), 15, count=6)
    assert_agree(found, after_a_pass(layers, None, False, 15, count=6), 1e-3)


@pytest.mark.slow
@settings(max_examples=12)
@given(
    st.sampled_from(["relu", "silu", "gelu"]),
    st.sampled_from([0, 0.3]),
    st.sets(st.sampled_from(sorted(ALL_FUSIONS)), max_size=3),
)
@example("silu", 0, set())
@example("gelu", 0.3, set())
@example("relu", 0.3, set())
def test_smooth_activations_and_drop_path_match_the_unfused_cpu(float32_backend, activation, drop_path, off):
    found = after_a_pass(small_resnet(activation, drop_path), float32_backend, without(*off), 21, count=6)
    assert_agree(found, after_a_pass(small_resnet(activation, drop_path), None, False, 21, count=6), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("activation", "drop_path"), [("silu", 0), ("gelu", 0.3), ("relu", 0.3)])
def test_the_bitwise_identical_passes_are_so_with_smooth_activations_and_drop_path(bf16_backend, activation, drop_path):
    fusions = True, without(*BITWISE_IDENTICAL)
    assert_agree(*(after_a_pass(small_resnet(activation, drop_path), bf16_backend, on, 21) for on in fusions), 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(ALL_FUSIONS))
def test_each_pass_saves_bytes_and_can_be_left_out(backend, name):
    layers = SmallHybrid() if name in HYBRID_PASSES else EVERY_FUSION
    replicas = [replica_of(layers, size=64, fusion=fusion) for fusion in (True, without(name))]
    fused, less = (StepCosts(replica.network, replica.recipe, backend.target) for replica in replicas)
    assert fused.bytes_moved_per_image < less.bytes_moved_per_image
    found, expected = (after_a_pass(layers, backend, fusion, 21) for fusion in (True, without(name)))
    if backend.storage.operand.itemsize == 4:
        assert_agree(found, expected, 1e-4)
    else:
        assert_agree(found, expected, 0 if name in BITWISE_IDENTICAL else BF16_TOLERANCES[name])


@pytest.mark.slow
def test_convnext_and_transformer_blocks_match_the_unfused_cpu(backend):
    found, expected = after_a_pass(SmallHybrid(), backend, True, 21), after_a_pass(SmallHybrid(), None, False, 21)
    assert_agree(found, expected, 0.03 if backend.storage.operand.itemsize == 2 else 1e-4)


@pytest.mark.parametrize("fusion", ["true", "false"])
@pytest.mark.parametrize(("model", "sums"), [("deit_tiny_patch16_224", 24), ("convnext_atto", 12), ("resnet18", 0)])
def test_the_residual_stream_is_float32_where_branches_have_layer_norms(model, sums, fusion):
    ops = costs_of(model, f"fusion={fusion}").plan.ops
    forward = ops[: next(index for index, op in enumerate(ops) if isinstance(op, Loss))]
    wide = [y for op in forward for y in op.outputs() if y.dtype is DType.FLOAT and len(y.shape) == 4]
    # Where only a pooling reads the last sum, fusion stores just its rounded copy.
    assert sums - (fusion == "true") <= sum(y.shape[0] == 256 and y.channels > 1 for y in wide) <= sums


@pytest.mark.slow
def test_fusion_brings_bf16_no_further_from_float64(backend):
    exact = after_a_pass(EVERY_FUSION, None, False, 40, count=16)

    def error(fusion):
        found = after_a_pass(EVERY_FUSION, backend, fusion, 40, count=16)
        return np.mean([relative_error(found[name], exact[name]) for name in exact])

    if backend.storage.operand.itemsize == 2:
        assert error(True) < 1.2 * error(False) < 0.2
    else:
        assert error(True) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_published_models_agree_fused_and_unfused(backend, model, monkeypatch):
    if is_emulator(backend) or not has_real_gpu():
        monkeypatch.setattr(networks, "network_of", narrowed_network_of)
    is_bf16 = backend.storage.operand.itemsize == 2
    # A deep untrained network amplifies one changed bf16 rounding beyond any useful tolerance.
    fusions = True, without(*BITWISE_IDENTICAL) if is_bf16 else False
    fused, unfused = (after_a_pass(model, backend, fusion, MODELS[model], validate=False) for fusion in fusions)
    assert_agree(fused, unfused, 0 if is_bf16 else 1e-3)


def costs_of(model, *keys):
    blueprint = load_blueprint(model, ["micro_batch=256", "batch=256", *keys])
    return StepCosts(blueprint.network(1000), blueprint.recipe, cuda_target("bf16"))


@pytest.mark.parametrize("key", ["model_args.activation=silu", "model_args.activation=gelu", "stochastic_depth=0.1"])
def test_resnet_50_stays_fused_with_another_activation_or_drop_path(key):
    assert costs_of("resnet50", key).bytes_moved_per_image <= 300e6


@pytest.mark.parametrize("model", ["deit_small_patch16_224", "convnext_tiny"])
def test_fusion_saves_three_tenths_of_the_bytes(model):
    assert costs_of(model).bytes_moved_per_image <= 0.7 * costs_of(model, "fusion=false").bytes_moved_per_image


def test_resnet_50_meets_its_budget():
    step_costs = costs_of("resnet50")
    assert step_costs.bytes_moved_per_image <= 277e6 and step_costs.plan.arena_bytes <= 12e9
    assert sum(len(op.kernels) for op in step_costs.ops) <= 340
    # Three GEMMs for each of torchvision's 4.09 G multiply-adds, less the stem's input gradient.
    assert step_costs.flops_per_image == pytest.approx(2 * (3 * 4.089e9 - 0.118e9), rel=0.005)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "fusion"),
    [("resnet50", True), ("smooth", True), ("hybrid", True), *product(["every layer", "every fusion"], [True, False])],
)
def test_the_plan_counts_the_bytes_that_each_kernel_touches(model, fusion):
    named = {"every layer": EVERY_LAYER, "every fusion": EVERY_FUSION, "smooth": small_resnet("silu", 0.3)}
    layers = SmallHybrid() if model == "hybrid" else named.get(model, model)
    backend = open_or_skip("cuda-emu", "bf16")
    replica = replica_of(layers, backend, size=64, batch=2, fusion=fusion)
    images, labels, keys = random_batch(2, 64)
    with counting(backend) as counts:
        replica.accumulate((40 * images + 128).astype(np.uint8), labels, keys, 2)
        replica.update(0.1, 1)
    costs = [cost for op in StepCosts(replica.network, replica.recipe, backend.target).ops for cost in op.kernels]
    assert [cost.kernel for cost in costs] == [count.kernel for count in counts]
    # The plan counts both rows of a batch norm's moments where one is read.
    slack = 8 * max(parameter.tensor.shape[0] for parameter in replica.network.parameters.values()) + 128
    for cost, count in zip(costs, counts, strict=True):
        assert cost.bytes_moved == pytest.approx(count.bytes_moved, abs=slack), cost
    assert sum(cost.bytes_moved for cost in costs) == pytest.approx(sum(count.bytes_moved for count in counts), 0.005)


@pytest.mark.parametrize(("recipe", "on_one", "on_eight"), [("resnet50-v1", 324, 348), ("resnet50-a1", 277, 285)])
def test_each_ranks_update_is_charged_to_its_own_images(recipe, on_one, on_eight):
    blueprint = load_blueprint(recipe)
    all_step_costs = (
        StepCosts(blueprint.network(1000), blueprint.recipe, cuda_target("bf16"), ranks) for ranks in (1, None)
    )
    assert [round(step_costs.bytes_moved_per_image / 1e6) for step_costs in all_step_costs] == [on_one, on_eight]
