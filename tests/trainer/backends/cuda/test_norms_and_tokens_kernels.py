"""The kernels of layer norm, group norm, softmax, reshape and resample, against the CPU backend."""

import re

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kilonet import nn
from kilonet.backends.cuda.launchers import launches_for
from kilonet.backends.cuda.target import cuda_target
from kilonet.backends.selection import open_backend
from kilonet.graph.ops.group_norm import GroupNorm, GroupNormBackward
from kilonet.graph.ops.layer_norm import LayerNorm, LayerNormBackward
from kilonet.graph.ops.resample import Resample
from kilonet.graph.ops.reshape import Reshape
from kilonet.graph.ops.softmax import Softmax, SoftmaxBackward
from kilonet.graph.passes.fixed_point import with_fixed_point
from kilonet.graph.tensor import DType, MemorySpace, Tensor, unpadded
from tests.support.compiling import compiler_log
from tests.support.kernels import REFERENCE, assert_matches_cpu, counting, random_values, run_op
from tests.support.networks import random_batch, relative_error, replica_of

EPSILON = 1e-3
PARAMETERS = frozenset({"scale", "bias", "dscale", "dbias"})

pixels = st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 9))
grids = st.tuples(st.integers(1, 9), st.integers(1, 9))
few = settings(max_examples=15)


def activations(shape):
    return (Tensor(name, shape) for name in ("x", "y", "dy", "dx"))


def parameters(channels, present):
    """Returns scale, bias, dscale and dbias, with None for each that is not `present`."""
    scale, bias = (Tensor(name, (channels,), DType.FLOAT, MemorySpace.WEIGHTS) for name in ("scale", "bias"))
    tensors = {"scale": scale, "bias": bias, "dscale": scale.gradient(), "dbias": bias.gradient()}
    return (tensor if name in present else None for name, tensor in tensors.items())


def layer_norm_ops(shape, present=PARAMETERS, has_dx=True, exact=True):
    (x, y, dy, dx), (scale, bias, dscale, dbias) = activations(shape), parameters(shape[3], present)
    backward = LayerNormBackward(x, dy, scale, dx if has_dx else None, dscale, dbias, EPSILON)
    ops = [LayerNorm(x, scale, bias, y, EPSILON), backward]
    return with_fixed_point(ops, 1) if exact else ops


def group_norm_ops(shape, groups, present=PARAMETERS, exact=True):
    (x, y, dy, dx), (scale, bias, dscale, dbias) = activations(shape), parameters(shape[3], present)
    moments, means = (Tensor(name, (shape[0], 2, shape[3]), DType.FLOAT) for name in ("statistics", "means"))
    backward = GroupNormBackward(x, dy, scale, moments, means, dx, dscale, dbias, groups)
    ops = [GroupNorm(x, scale, bias, y, moments, groups, EPSILON), backward]
    return with_fixed_point(ops, 1) if exact else ops


def softmax_ops(shape, log):
    x, y, dy, dx = activations(shape)
    return [Softmax(x, y, log), SoftmaxBackward(y, dy, dx, log)]


def reshape_ops(count, height, width, channels):
    return [Reshape(Tensor("x", (count, height, width, channels)), Tensor("y", (count, 1, height * width, channels)))]


def resample_ops(source, target, prefix, channels):
    x, y = (Tensor(str(grid), (1, 1, prefix + grid[0] * grid[1], channels), DType.FLOAT) for grid in (source, target))
    return [Resample(x, y, prefix, source, target), Resample(y, x, prefix, source, target, transposed=True)]


def one_of_each():
    shape = 2, 3, 5, 21
    norms = [*layer_norm_ops(shape), *layer_norm_ops((1, 1, 3, 780), {"dbias"}), *group_norm_ops(shape, 3)]
    return [*norms, *softmax_ops(shape, False), *reshape_ops(*shape), *resample_ops((3, 4), (5, 2), 1, 11)]


def check(backend, ops):
    for op in ops:
        assert_matches_cpu(op, backend)


@few
@given(pixels, st.integers(3, 200), st.frozensets(st.sampled_from(sorted(PARAMETERS))), st.booleans())
@example((2, 3, 3), 1, PARAMETERS, True)
@example((1, 3, 7), 768, PARAMETERS, True)  # a whole warp for each pixel
@example((1, 1, 7), 1027, PARAMETERS, True)  # two warps
@example((1, 1, 3), 3075, PARAMETERS, True)  # a larger block, all on one pixel
def test_layer_norm(backend, pixels, channels, present, has_dx):
    check(backend, layer_norm_ops((*pixels, channels), present, has_dx))


def test_layer_norm_with_several_pixels_for_each_team(backend, monkeypatch):
    monkeypatch.setattr("kilonet.backends.cuda.launchers.layer_norm.STAGE_ONE_BLOCKS", 2)
    check(backend, [*layer_norm_ops((2, 9, 9, 100)), *layer_norm_ops((1, 3, 7, 780))])


@few
@given(pixels, st.integers(1, 6), st.integers(2, 19), st.frozensets(st.sampled_from(sorted(PARAMETERS))))
@example((2, 3, 3), 5, 1, PARAMETERS)
@example((2, 25, 25), 3, 7, PARAMETERS)  # several parts in each image
@example((2, 6, 7), 2, 150, PARAMETERS)  # several blocks across
def test_group_norm(backend, pixels, groups, width, present):
    check(backend, group_norm_ops((*pixels, groups * width), groups, present))


def test_norms_accumulate_into_a_float_gradient_buffer(bf16_backend):
    check(bf16_backend, [*layer_norm_ops((2, 3, 5, 21), exact=False), *group_norm_ops((2, 3, 5, 21), 7, exact=False)])


@pytest.mark.parametrize(
    ("op", "axes"), [(layer_norm_ops((2, 3, 3, 300), ())[0], 3), (group_norm_ops((2, 25, 25, 20), 1, ())[0], (1, 2, 3))]
)
def test_norms_keep_a_small_variance_beside_a_large_mean(float32_backend, op, axes):
    x = np.float32(1000 + np.random.default_rng(0).standard_normal(op.x.shape))
    centred = x - x.mean(axes, np.float64, keepdims=True)
    expected = centred / np.sqrt(centred.var(axes, keepdims=True) + EPSILON)
    np.testing.assert_allclose(unpadded(run_op(op, float32_backend, {op.x: x})[op.y], op.y), expected, atol=5e-4)


@few
@given(pixels, st.integers(1, 100), st.booleans())
def test_softmax(backend, pixels, channels, log):
    check(backend, softmax_ops((*pixels, channels), log))


@pytest.mark.parametrize("log", [False, True])
def test_softmax_of_masked_and_far_values(backend, log):
    forward, backward = softmax_ops((1, 1, 4, 37), log)
    x = random_values(forward, backend.storage)[forward.x].astype(np.float64)
    x[..., ::3], x[0, 0, 1], x[0, 0, 2] = -np.inf, x[0, 0, 1] + 500, x[0, 0, 2] - 500
    x = x.astype(backend.storage.operand)
    found, expected = (run_op(forward, each, {forward.x: x})[forward.y] for each in (backend, REFERENCE))
    np.testing.assert_allclose(unpadded(found, forward.y).astype(np.float64), expected, 2**-8, 1e-6, equal_nan=False)
    assert not found[..., 37:].any()
    assert_matches_cpu(backward, backend, {backward.y: unpadded(found, forward.y)})


@few
@given(pixels, st.integers(1, 45))
def test_reshape(backend, pixels, channels):
    check(backend, reshape_ops(*pixels, channels))


@few
@given(grids, grids, st.integers(0, 2), st.integers(1, 20))
@example((2, 1), (1, 3), 1, 2060)  # more Vecs than threads
def test_resample(float32_backend, source, target, prefix, channels):
    check(float32_backend, resample_ops(source, target, prefix, channels))


class EveryOp(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 12, (3, 2)), nn.GroupNorm(4, 12))
        self.positions = nn.init.normal_(nn.Parameter(np.zeros((1, 12, 12))))
        self.norm, self.head = nn.LayerNorm(12), nn.Sequential(nn.Flatten(), nn.Linear(6 * 7 * 12, 7))

    def forward(self, x):
        x = self.stem(x)
        tokens = self.norm(nn.to_tokens(x) + nn.resample_positions(self.positions, (4, 3), x))
        return self.head(nn.to_pixels(self.norm(tokens + nn.softmax(tokens)), x))


@pytest.mark.slow
def test_a_whole_network_has_the_gradients_of_the_cpu(backend):
    replicas = replica_of(EveryOp(), backend), replica_of(EveryOp())
    for replica in replicas:
        replica.accumulate(*random_batch(3, 8), 3)
    found, expected = (replica.gradients() for replica in replicas)
    for name in expected:
        assert relative_error(found[name], expected[name]) < (0.05 if backend.storage.operand.itemsize == 2 else 1e-4)


def test_launches_report_the_bytes_that_they_move():
    backend = open_backend("cuda-emu", "bf16")
    shape = 2, 6, 7, 24
    norms = [*layer_norm_ops(shape), *layer_norm_ops(shape, {"dbias"}, has_dx=False), *group_norm_ops(shape, 4)]
    for op in *norms, *softmax_ops(shape, False), *reshape_ops(*shape), *resample_ops((3, 4), (5, 2), 1, 16):
        with counting(backend) as counts:
            run_op(op, backend, random_values(op, backend.storage))
        reported = {launch.kernel: launch.bytes_moved for launch in launches_for(op, backend.storage)}
        assert reported == {count.kernel: count.bytes_moved for count in counts}


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_no_kernel_spills_up_to_the_widest_layer_norm_that_fits_in_registers(precision):
    ops, storage = [*one_of_each(), *layer_norm_ops((1, 1, 1, 10240))], cuda_target(precision).storage
    for module in {launch.module for op in ops for launch in launches_for(op, storage)}:
        log = compiler_log(module, 90)
        assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"} and "warning" not in log, log
