"""bf16 on the CPU: rounding against ml_dtypes, convolutions against their definition, and all ops against float64."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from kilonet import nn
from kilonet.backends.cpu import simd, winograd
from kilonet.backends.cpu.backend import CpuBackend
from kilonet.backends.cpu.expression_loop import copy
from kilonet.backends.cpu.winograd_transforms import Scheme
from kilonet.graph import ops
from kilonet.graph.passes.plan import make_plan
from kilonet.graph.tensor import DType, MemorySpace, bfloat16
from tests.support.fused import norm_of, values_for, with_bias_gradient, with_epilogue, with_statistics
from tests.support.kernels import REFERENCE, SmallHybrid, assert_close, conv_ops, random_values, run_op, small_resnet
from tests.support.networks import EVERY_FUSION, EVERY_LAYER, cosine, random_batch, relative_error, replica_of
from tests.trainer.backends.cpu.test_convolution import by_definition
from tests.trainer.backends.cpu.test_fused_models import MODELS, model_with_drop_path

BF16 = bfloat16()
BACKEND = CpuBackend(BF16, threads=2)


@pytest.mark.parametrize("length", [1, 7, 8, 21, 1 << 16])
def test_conversions_are_those_of_ml_dtypes(length):
    """Every bf16 value, with lower halves at and around a tie. So NaNs, infinities and subnormals are among them."""
    upper = np.random.default_rng(0).permutation(1 << 16)[:length, None] << 16
    floats = (upper | [0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF]).astype(np.uint32).T.copy().view(np.float32)
    narrow, wide = np.ones((6, length + 1), BF16), np.zeros_like(floats)
    copy(floats, narrow[:, :-1])()
    copy(narrow[:, :-1], wide)()
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(wide, floats.astype(BF16).astype(np.float32))
    assert (narrow[:, -1] == 1).all()


def check_convolution(backend, *shape):
    """Each output is the definition's, rounded once. The weight gradient is not rounded at all."""
    forward, backward, weights = conv_ops(*shape, extras=False)
    values = random_values(forward, backend.storage) | random_values(backward, backend.storage, 1)
    expected = by_definition(*(np.float64(values[x]) for x in (forward.x, forward.weight, forward.y)), forward.shape)
    for op, wanted in zip((forward, backward, weights), expected, strict=True):
        (output,) = op.outputs()
        inputs = {x: values[x] for x in op.inputs()} | {weights.dweight: 0}
        assert_close(run_op(op, backend, inputs), {output: wanted}, f"{type(op).__name__} of {shape}")


# Images, height, width, channels, filters, size, stride, pad and groups.
SHAPES = [
    (3, 31, 29, 70, 130, 1, 1, 0, 1),  # in place, in several chunks, with an odd number of pixels
    (3, 30, 31, 40, 18, 3, 2, 1, 1),  # gathered and scattered
    (1, 3, 3, 70, 600, 3, 1, 1, 1),  # few pixels
    (1, 1, 1, 1100, 2100, 1, 1, 0, 1),  # one pixel, and blocks both ways
    (3, 4, 4, 5, 6, 4, 2, 0, 1),  # a connected layer
    (2, 9, 9, 9, 7, 3, 1, 1, 1),  # no whole pairs
    (2, 41, 40, 3, 70, 7, 2, 3, 1),  # few channels
    (2, 50, 41, 24, 24, 3, 2, 1, 24),  # depthwise, in several bands
    (2, 9, 11, 24, 72, 3, 2, 1, 3),
]


@pytest.mark.parametrize("has_instruction", sorted({False, simd.HAS_BF16_PRODUCTS}))
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_each_method_of_convolution(shape, has_instruction):
    with patch.object(simd, "HAS_BF16_PRODUCTS", has_instruction):
        check_convolution(BACKEND, *shape)


@settings(max_examples=25)
@given(
    st.integers(1, 3), *[st.integers(1, 12)] * 2, *[st.integers(1, 40)] * 2, *[st.integers(1, 3)] * 2, st.integers(0, 2)
)
@example(1, 1, 1, 8, 2, 1, 1, 2)  # most patches lie wholly in the padding
def test_any_convolution(images, height, width, channels, filters, size, stride, pad):
    assume(min(height, width) + 2 * pad >= size)
    with patch.object(winograd, "choose_scheme", return_value=None):
        check_convolution(BACKEND, images, height, width, channels, filters, size, stride, pad, 1)


@pytest.mark.parametrize("shape", [(3, 30, 33, 16, 48), (1, 7, 7, 80, 144)], ids=["many tiles", "few"])
def test_winograd_rounds_only_its_output(shape):
    with patch.object(winograd, "choose_scheme", return_value=Scheme(6, 3)):
        check_convolution(BACKEND, *shape, 3, 1, 1, 1)


def check_fused_convolution(backend, *shape):
    """The sums of an epilogue are those of the values as they are stored, and a prologue rounds as a store would."""
    forward, backward, weights = conv_ops(*shape)
    prologue = norm_of(forward.x, "prologue")
    norm = ops.BatchNorm(forward.x, prologue.moments, prologue.scale, prologue.bias, forward.x.like("stored"))
    norm = replace(norm, activation=prologue.activation)
    for op in with_statistics(forward), with_bias_gradient(weights):
        values = values_for(replace(op, prologue=prologue), backend)
        fused = run_op(replace(op, prologue=prologue), backend, values)
        plain = run_op(replace(op, x=norm.y), backend, values | run_op(norm, backend, values))
        assert all(fused[tensor].tobytes() == plain[tensor].tobytes() for tensor in plain)
    for op, role in (with_statistics(forward), "statistics"), (with_epilogue(backward, "saved", 2), "sums"):
        values, stored, part = values_for(op, backend), op.outputs()[0], op.parts()[role]
        found = run_op(op, backend, values)
        assert_close(found, {stored: run_op(op, REFERENCE, values)[stored]}, role)
        assert_close(found, run_op(part, REFERENCE, values | {stored: found[stored]}), role)


@pytest.mark.parametrize("shape", [*SHAPES[:2], SHAPES[7]], ids=str)
def test_prologues_and_epilogues(shape):
    check_fused_convolution(BACKEND, *shape)


class Rarities(nn.Module):
    """The ops that no family below has."""

    def __init__(self):
        self.stem, self.norm, self.head = nn.Conv2d(3, 12, 3, 2), nn.GroupNorm(3, 12), nn.Linear(12, 7)

    def forward(self, x):
        x = self.norm(self.stem(x))
        return self.head((nn.softmax(x) + nn.log_softmax(x)).mean((1, 2)))


NETWORKS = {
    "layers": lambda: EVERY_LAYER,
    "fusions": lambda: EVERY_FUSION,
    "resnet": lambda: small_resnet("relu", 0.4),
    "hybrid": SmallHybrid,
    "rarities": Rarities,
    **{family: lambda family=family: model_with_drop_path(family) for family in MODELS},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
def test_each_op_of_a_pass_is_close_to_float64_on_the_same_inputs(name):
    replica, (images, labels, keys) = replica_of(NETWORKS[name](), BACKEND, size=24), random_batch(4, 24)
    graph = replica.network.trace(4, training=True, raw=False)
    inputs = {"images": images, "labels": labels}
    values = {tensor: inputs.get(tensor.name, keys).astype(BACKEND.storage.dtype(tensor)) for tensor in graph.inputs}
    for op in make_plan(graph, BACKEND.storage, 4, BACKEND.target.fusions).ops:
        values |= {x: replica.buffers.read(x) for x in op.inputs() if x.space is MemorySpace.WEIGHTS}
        values |= {y: 0 for y in op.outputs() if y.space is MemorySpace.GRADIENTS}
        found, expected = run_op(op, BACKEND, values), run_op(op, REFERENCE, values)
        for y in found:
            label = f"{type(op).__name__}: {y.name}"
            if y.dtype in (DType.OPERAND, DType.FLOAT):
                # A sum of rounded values may cancel, which leaves its error large beside it.
                is_sum = y.space is MemorySpace.GRADIENTS or len(y.shape) < 4
                error, size = (np.linalg.norm(x) for x in (np.float64(found[y]) - expected[y], expected[y]))
                assert error <= (0.05 * size + 1e-3 if is_sum else 0.006 * size), label
            else:  # rounding makes ties
                assert (found[y] == expected[y]).mean() > 0.97, label
        values |= found


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fusions", *MODELS])
def test_updates_follow_float32_and_are_bitwise_identical_for_any_thread_count(name):
    def changes(backend):
        replica = replica_of(NETWORKS[name](), backend, size=72)
        before = replica.weights()
        for seed in range(2):
            replica.accumulate(*random_batch(5, 72, seed=seed), 5)
            replica.update(0.01, 1)
        return np.concatenate([(values - before[key]).ravel() for key, values in replica.weights().items()])

    one, three, expected = changes(CpuBackend(BF16)), changes(CpuBackend(BF16, 3)), changes(CpuBackend())
    assert one.tobytes() == three.tobytes()
    assert cosine(one, expected) > 0.99 and relative_error(one, expected) > 1e-4


def test_the_bf16_weights_follow_the_update_and_the_ema():
    replica = replica_of(EVERY_FUSION, BACKEND, size=9, ema_decay=0.5)
    update, seen = replica.buffers.update, set()

    def check():
        weights, operands = map(replica.buffers.read, (update.weights, update.operands))
        assert weights.dtype == np.float32 and operands.tobytes() == weights.astype(BF16).tobytes()
        seen.add(operands.tobytes())

    for step in (1, 2):
        replica.accumulate(*random_batch(2, 9), 2)
        replica.update(0.1, 1, step)
        check()
    with replica.averaged():
        check()
    check()
    assert len(seen) == 3
