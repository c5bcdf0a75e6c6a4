"""Layer norm, group norm, softmax, reshape and resample: against float64 formulas, differences and onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from kilonet import InputError, nn
from kilonet.backends.cpu.backend import CpuBackend
from kilonet.backends.isolated import run_op
from kilonet.graph.graph import Graph, ParameterSpec
from kilonet.graph.ops.group_norm import GroupNormFunction
from kilonet.graph.ops.layer_norm import LayerNormFunction
from kilonet.graph.ops.resample import ResampleFunction
from kilonet.graph.ops.reshape import ToPixelsFunction, ToTokensFunction
from kilonet.graph.ops.softmax import SoftmaxFunction
from kilonet.graph.tensor import DType, Tensor
from tests.support.networks import model_of, random_batch, relative_error, replica_of

WIDTH, EPSILON = 12, 1e-3
TOLERANCES = {np.float32: 2e-5, np.float64: 1e-11}

pixels = st.tuples(st.integers(1, 3), st.integers(1, 6), st.integers(1, 6))
grids = st.tuples(st.integers(1, 12), st.integers(1, 12))
specs = st.tuples(*(st.sampled_from([ParameterSpec(name=name), None]) for name in ("scale", "bias")))
dtypes = st.sampled_from(list(TOLERANCES))
few = settings(max_examples=30)


def emitted(function, *inputs):
    """Returns the function's output, and the graph that has its ops."""
    graph = Graph(Tensor("images", (2, 4, 4, 3)), classes=3, training=True)
    return function.emit(graph, *inputs), graph


def output_of(function, x, *others, kind=DType.OPERAND, **parameters):
    """Runs a function's one op on the array x, in its dtype."""
    tensor = Tensor("x", x.shape, kind)
    y, graph = emitted(function, tensor, *others)
    values = {parameter.tensor: parameters[name] for name, parameter in graph.parameters.items()}
    return run_op(*graph.ops, CpuBackend(x.dtype), {tensor: x, **values})[y] if graph.ops else x


def normal(*shape, dtype=np.float64):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def standardized(x, axes):
    x = np.float64(x)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + EPSILON)


def check_norm(function, x, xhat):
    scale, bias = normal(2, x.shape[3])
    expected = xhat * (scale if function.scale else 1) + (bias if function.bias else 0)
    found = output_of(function, x, scale=scale, bias=bias)
    np.testing.assert_allclose(found, expected, 0, TOLERANCES[x.dtype.type])


@few
@given(pixels, st.integers(1, 150), specs, dtypes)
def test_layer_norm(pixels, channels, specs, dtype):
    x = normal(*pixels, channels, dtype=dtype)
    check_norm(LayerNormFunction(scale=specs[0], bias=specs[1], epsilon=EPSILON), x, standardized(x, 3))


@few
@given(pixels, st.integers(1, 5), st.integers(1, 11), specs, dtypes)
def test_group_norm(pixels, groups, width, specs, dtype):
    x = normal(*pixels, groups * width, dtype=dtype)
    xhat = standardized(x.reshape(*pixels, groups, width), (1, 2, 4)).reshape(x.shape)
    check_norm(GroupNormFunction(groups=groups, scale=specs[0], bias=specs[1], epsilon=EPSILON), x, xhat)


@pytest.mark.parametrize(("dtype", "mean", "tolerance"), [(np.float32, 1e3, 5e-4), (np.float64, 1e9, 1e-6)])
def test_norms_keep_a_small_variance_beside_a_large_mean(dtype, mean, tolerance):
    x, plain = mean + normal(2, 9, 9, 300, dtype=dtype), {"scale": None, "bias": None, "epsilon": EPSILON}
    np.testing.assert_allclose(output_of(LayerNormFunction(**plain), x), standardized(x, 3), 0, tolerance)
    found = output_of(GroupNormFunction(groups=1, **plain), x)
    np.testing.assert_allclose(found, standardized(x, (1, 2, 3)), 0, tolerance)


@few
@given(pixels, st.integers(1, 70), st.booleans(), st.sampled_from([0, -1000, 1000]), st.booleans(), dtypes)
@example((2, 30, 30), 300, True, 0, False, np.float32)  # several tasks, of several chunks
def test_softmax(pixels, channels, log, offset, is_masked, dtype):
    x = offset + 5 * normal(*pixels, channels, dtype=dtype)
    if is_masked:
        x[..., : channels - 1 : 2] = -np.inf
    logs = x - np.logaddexp.reduce(np.float64(x), axis=3, keepdims=True)
    found, tolerance = output_of(SoftmaxFunction(log=log), x), TOLERANCES[dtype]
    np.testing.assert_allclose(found, logs if log else np.exp(logs), tolerance, log * tolerance, equal_nan=False)


def test_tokens_are_the_pixels_row_by_row():
    x = normal(2, 3, 4, 5)
    tokens = output_of(ToTokensFunction(), x)
    np.testing.assert_array_equal(tokens, x.reshape(2, 1, 12, 5))
    np.testing.assert_array_equal(output_of(ToPixelsFunction(), tokens, Tensor("like", (2, 3, 4, 9))), x)


@few
@given(grids, grids, st.integers(0, 2), dtypes)
def test_resampling_is_pillows_bicubic_resize(source, target, prefix, dtype):
    x, like = normal(1, 1, prefix + source[0] * source[1], 3, dtype=dtype), Tensor("like", (2, *target, 5))
    found = output_of(ResampleFunction(grid=source, prefix=prefix), x, like, kind=DType.FLOAT)[0, 0]
    planes = (Image.fromarray(np.float32(plane).reshape(source)) for plane in x[0, 0, prefix:].T)
    expected = [np.ravel(plane.resize(target[::-1], Image.Resampling.BICUBIC)) for plane in planes]
    np.testing.assert_array_equal(found[:prefix], x[0, 0, :prefix])
    np.testing.assert_allclose(found[prefix:].T, expected, 0, 1e-5)


def test_nothing_is_emitted_where_nothing_changes():
    tokens, embedding = Tensor("tokens", (2, 1, 6, 5)), Tensor("embedding", (1, 7, 5), DType.FLOAT)
    for function, inputs in (
        (ToTokensFunction(), [tokens]),
        (ToPixelsFunction(), [tokens, tokens]),
        (ResampleFunction(grid=(2, 3), prefix=1), [embedding, Tensor("like", (2, 2, 3, 4))]),
    ):
        y, graph = emitted(function, *inputs)
        assert y is inputs[0] and not graph.ops


@pytest.mark.parametrize(
    ("function", "inputs", "message"),
    [
        (GroupNormFunction(groups=4, scale=None, bias=None, epsilon=0), [], r"6 channels of \(N, 3, 3, 6\) into 4"),
        (ToPixelsFunction(), [Tensor("x", (2, 1, 10, 6))], r"\(N, 1, 10, 6\) has 10 tokens, but .* has 9 pixels"),
        (ResampleFunction(grid=(2, 2)), [Tensor("x", (1, 5, 6), DType.FLOAT)], r"\(1, 4, C\), but gets \(1, 5, 6\)"),
        (ResampleFunction(grid=(2, 2)), [Tensor("x", (2, 1, 4, 6))], r"but gets \(N, 1, 4, 6\)"),
        (ResampleFunction(grid=(2, 2)), [Tensor("x", (1, 1, 4, 6))], r"\(1, 1, 4, 6\) must be a parameter"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(function, inputs, message):
    with pytest.raises(InputError, match=message):
        emitted(function, *inputs, Tensor("image", (2, 3, 3, 6)))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Twice(nn.Module):
    """Gives the norm's parameters two writers, and its input a second reader."""

    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x):
        return self.norm(x + nn.tanh(self.norm(x)))


class Positions(nn.Module):
    def __init__(self, grid, prefix=0, edit=None, width=WIDTH):
        super().__init__()
        self.grid, self.prefix, self.edit = grid, prefix, edit or (lambda embedding: embedding)
        self.embedding = nn.Parameter(normal(1, prefix + grid[0] * grid[1], width))
        self.token = nn.Parameter(normal(1, 1, width)) if prefix else None

    def forward(self, x):
        positions = nn.resample_positions(self.edit(self.embedding), self.grid, x, self.prefix)
        if self.prefix:
            return nn.prepend_token(nn.to_tokens(x), self.token) + positions
        return nn.to_pixels(nn.to_tokens(x) + positions, x)


def frozen(module, *names):
    for name in names:
        getattr(module, name).requires_grad_(False)
    return module


def classifier_around(*middle, stem=None, width=WIDTH):
    """The last convolution makes the result depend on where each value is."""
    head = nn.Conv2d(width, 5, (1, 2), stride=(1, 2)), nn.Tanh(), nn.GlobalAvgPool(), nn.Linear(5, 7)
    return nn.Sequential(stem or nn.Conv2d(3, width, (3, 2)), *middle, *head)


def frozen_stem():
    return frozen(nn.Conv2d(3, WIDTH, (3, 2)), "weight", "bias")


NETWORKS = {
    "layer norm": classifier_around(Twice(nn.LayerNorm(WIDTH))),
    "layer norm without parameters": classifier_around(nn.LayerNorm(WIDTH, elementwise_affine=False)),
    "layer norm with a frozen scale": classifier_around(frozen(nn.LayerNorm(WIDTH), "weight")),
    "layer norm that alone learns": classifier_around(nn.LayerNorm(WIDTH, bias=False), stem=frozen_stem()),
    "group norm": classifier_around(Twice(nn.GroupNorm(4, WIDTH))),
    "group norm without parameters": classifier_around(nn.GroupNorm(1, WIDTH, affine=False)),
    "group norm that alone learns": classifier_around(frozen(nn.GroupNorm(WIDTH, WIDTH), "bias"), stem=frozen_stem()),
    "softmax": classifier_around(Apply(nn.softmax)),
    "log softmax": classifier_around(Apply(nn.log_softmax)),
    "positions enlarged": classifier_around(Positions((3, 4), prefix=1)),
    "positions shrunk": classifier_around(Positions((13, 9))),
    "positions of the same size": classifier_around(Positions((6, 7))),
    "positions from an expression": classifier_around(Positions((2, 9), edit=nn.tanh)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_gradients_match_central_differences(name):
    # Fixed point would round the loss too coarsely.
    replica, batch = replica_of(NETWORKS[name], reduce="fp32"), random_batch(3, 8)

    def loss_at(weights):
        replica.load(weights)
        replica.accumulate(*batch, 3)
        replica.update(0, 1)
        return replica.totals().loss

    weights, learning, step = replica.weights(), replica.network.parameters, 1e-6
    replica.accumulate(*batch, 3)
    gradients = replica.gradients()
    replica.update(0, 1)
    for name, gradient in gradients.items():
        if not learning[name].lr_scale:
            assert not gradient.any(), name
            continue
        direction = normal(*gradient.shape)
        above, below = (loss_at(weights | {name: weights[name] + sign * step * direction}) for sign in (1, -1))
        assert np.vdot(gradient, direction) == pytest.approx((above - below) / (2 * step), rel=1e-5, abs=1e-9), name


def test_threads_change_no_bit_of_the_gradients():
    """The tensors are large enough for several tasks, and the reference has float64."""
    width = 160
    norms = nn.LayerNorm(width), nn.Tanh(), nn.GroupNorm(5, width), Apply(nn.log_softmax), nn.LayerNorm(width)
    network = classifier_around(Positions((5, 5), width=width), *norms, Apply(nn.softmax), width=width)

    def gradients_on(backend):
        replica = replica_of(network, backend, size=44)
        replica.accumulate(*random_batch(4, 44), 4)
        return replica.gradients()

    one, three = (gradients_on(CpuBackend(np.float32, threads)) for threads in (1, 3))
    for name, expected in gradients_on(CpuBackend(np.float64)).items():
        assert one[name].tobytes() == three[name].tobytes(), name
        assert relative_error(one[name], expected) < 1e-3, name


@pytest.mark.parametrize("name", NETWORKS)
def test_onnxruntime_gives_the_same_scores(tmp_path, name):
    model, path = model_of(NETWORKS[name], size=8), tmp_path / "net.onnx"
    model.save(path)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    for count in (1, 3):
        x = normal(count, 3, 8, 8, dtype=np.float32)
        np.testing.assert_allclose(session.run(["probabilities"], {"images": x})[0], model.forward(x), 1e-5, 1e-7)
