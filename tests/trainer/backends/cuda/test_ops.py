"""Every kernel but the convolutions, against the CPU backend."""

from dataclasses import replace
from itertools import product

import ml_dtypes
import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from kilonet import InputError
from kilonet import layers as L
from kilonet.config.recipe import Recipe
from kilonet.graph import ops
from kilonet.graph.activations import LINEAR, Activation, X, silu
from kilonet.graph.graph import Objective
from kilonet.graph.ops import RecordTotals, Update
from kilonet.graph.parameters import CHUNK, Role
from kilonet.graph.passes.fusion import ACTIVATIONS
from kilonet.graph.passes.plan import make_plan
from kilonet.graph.tensor import DType, MemorySpace, Tensor, ceil_div
from kilonet.layers.activations import ACTIVATIONS as NAMED_ACTIVATIONS
from tests.support.kernels import REFERENCE, assert_matches_cpu, batch_norm_of, fixed_point, random_values, run_op
from tests.support.networks import network_of

CONVOLUTIONS = ops.Conv | ops.ConvBackwardInput | ops.ConvBackwardWeights
PREPROCESSING = Recipe(model="test").preprocessing

shapes = st.tuples(st.integers(2, 4), st.integers(1, 12), st.integers(1, 12), st.integers(1, 45))
activations = st.sampled_from(["linear", "relu", "leaky", "ramp", "logistic", "tanh"])
few = settings(max_examples=25)


def ops_of(backend, layers, shape, *, training=True, raw=True, classes=3, loss=None):
    """Returns the ops, except convolutions, of a network that gives these layers an input of that shape."""
    count, height, width, channels = shape
    body = (L.Convolution(filters=channels), *layers, L.Connected(outputs="classes"), loss or L.Softmax())
    network = network_of(body, classes, PREPROCESSING)
    try:
        graph = network.trace(count, training=training, raw=raw, size=(height, width), objective=Objective(0.1))
    except InputError:
        assume(False)
    plan = make_plan(graph, backend.storage, 2 * count, {ACTIVATIONS}, exact=channels % 3 > 0)
    return [op for op in plan.ops if not isinstance(op, CONVOLUTIONS)]


def check(backend, kind, layers, shape, **options):
    found = ops_of(backend, layers, shape, **options)
    assert any(isinstance(op, kind) for op in found)
    for op in found:
        assert_matches_cpu(op, backend)


@few
@given(shapes, activations, st.booleans(), st.booleans())
@example((3, 40, 41, 20), "relu", True, True)  # many blocks down
@example((2, 9, 9, 300), "relu", False, True)  # several blocks across
def test_batch_norm(backend, shape, activation, residual, training):
    added = [L.BatchNorm(), L.Shortcut(source=0, activation=activation)]
    check(backend, ops.BatchNorm, added if residual else [L.BatchNorm(activation=activation)], shape, training=training)


@few
@given(shapes, st.sampled_from([LINEAR, Activation(silu(X))]), st.booleans(), st.booleans())
def test_batch_norm_with_drop_path_and_without_parameters(backend, shape, activation, learns_scale, learns_bias):
    x, factors = Tensor("x", shape), Tensor("factors", (shape[0], 1, 1, 1), DType.FLOAT)
    z, dz = (None, None) if activation == LINEAR else (x.like("z"), x.like("dz"))
    norm = replace(batch_norm_of(x, activation), image_scale=factors, residual=x.like("residual"), pre_activation=z)
    gradient = ops.ActivationGradient(activation.slope, z) if z else ops.NO_ACTIVATION
    shared = x, x.like("dy"), gradient, norm.moments, norm.moments.like("means")
    dscale, dbias = norm.scale.gradient() if learns_scale else None, norm.bias.gradient() if learns_bias else None
    sums = fixed_point(ops.BatchNormBackwardSums(*shared, dscale, dbias, factors))
    for op in norm, sums, ops.BatchNormBackwardInput(*shared, norm.scale, x.like("dx"), dz, factors):
        assert_matches_cpu(op, backend)


def test_batch_norm_keeps_a_small_variance_beside_a_large_mean(backend):
    (op,) = (op for op in ops_of(backend, [L.BatchNorm()], (4, 30, 30, 8)) if isinstance(op, ops.BatchMoments))
    x = (200 + np.random.default_rng(0).standard_normal(op.x.shape)).astype(backend.storage.operand)
    moments = run_op(op, backend, random_values(op, backend.storage) | {op.x: x})[op.moments]
    np.testing.assert_allclose(moments[1], 1 / x.astype(np.float64).std(axis=(0, 1, 2)), rtol=1e-4)


@few
@given(shapes, activations, st.booleans())
def test_activations_additions_and_input(backend, shape, activation, raw):
    layers = [L.Activation(activation=activation), L.Shortcut(source=0, activation=activation)]
    check(backend, ops.Pointwise, layers, shape, raw=raw)


@pytest.mark.parametrize("name", [name for name, kind in NAMED_ACTIVATIONS.items() if not Activation(kind).slopes])
def test_curves_far_from_zero_too(backend, name):
    # The pool keeps the activation out of the convolution's epilogue.
    found = ops_of(backend, [L.MaxPool(size=1), L.Activation(activation=name)], (2, 3, 7, 11))
    forward, backward = (op for op in found if isinstance(op, ops.Pointwise))
    for op, reach in product((forward, backward), (8, 200)):
        x = np.linspace(-reach, reach, 462).reshape(forward.y.shape).astype(backend.storage.operand)
        assert_matches_cpu(op, backend, {forward.operands[0]: x})


@few
@given(shapes, st.integers(1, 20), st.integers(1, 4), st.booleans(), st.sampled_from([1, 0.5]))
@example((2, 12, 12, 19), 9, 3, True, 0.5)
def test_uneven_shortcut(backend, shape, filters, stride, enlarges, alpha):
    ends = {"source": 1, "input": 0} if enlarges else {"source": 0}
    layers = [L.Convolution(filters=filters, stride=stride), L.Shortcut(uneven=True, alpha=alpha, beta=0.7, **ends)]
    check(backend, ops.CopySlice | ops.Pointwise, layers, shape)  # pointwise where the shapes are equal


@pytest.mark.slow
@few
@given(shapes, st.integers(1, 12), st.integers(0, 1))
@example((2, 3, 3, 16), 4, 0)  # whole vectors
def test_route(backend, shape, half, group_id):
    layers = [L.Convolution(filters=2 * half), L.Route(layers=(1,), groups=2, group_id=group_id)]
    check(backend, ops.CopySlice, [*layers, L.Route(layers=(0, 2, 1))], shape)


@few
@given(shapes, st.integers(0, 5), st.integers(0, 5), st.booleans(), st.booleans())
def test_crop(backend, shape, down, across, flip, training):
    layer = L.Crop(height=max(shape[1] - down, 1), width=max(shape[2] - across, 1), flip=flip, adjust=True)
    check(backend, ops.Crop, [layer], shape, training=training)


@few
@given(shapes)
def test_scale_channels(backend, shape):
    check(backend, ops.PointwiseSum, [L.AvgPool(), L.ScaleChannels(source=0)], (shape[0], 7, *shape[2:]))


@few
@given(shapes, st.booleans())
def test_flatten(backend, shape, reverse):
    image, flat = Tensor("image", shape), Tensor("flat", (shape[0], 1, 1, int(np.prod(shape[1:]))))
    assert_matches_cpu(ops.Flatten(flat, image, True) if reverse else ops.Flatten(image, flat), backend)


@few
@given(shapes, st.floats(0.05, 0.95))
def test_dropout(backend, shape, probability):
    check(backend, ops.Pointwise, [L.Dropout(probability=probability)], shape)


@few
@given(shapes, st.integers(1, 5), st.integers(1, 4), st.integers(0, 2), st.booleans())
@example((2, 17, 18, 9), 16, 1, 0, False)  # the largest argmax that a byte holds
def test_max_pool(backend, shape, size, stride, padding, ceil):
    layer = L.MaxPool(size=size, stride=stride, padding=min(padding, size // 2), ceil=ceil)
    check(backend, ops.MaxPoolBackward, [layer], shape)


@few
@given(shapes, st.integers(1, 5), st.integers(1, 4), st.integers(0, 2))
def test_average_pool(backend, shape, size, stride, padding):
    layers = [L.AvgPool(size=size, stride=stride, padding=min(padding, size // 2)), L.AvgPool(output_size=size)]
    check(backend, ops.AvgPoolBackward, layers, shape)


@st.composite
def pool_axes(draw):
    """The input's and the output's extent along one axis, and a window, which may overhang the padding."""
    inputs, size, stride = draw(st.integers(1, 12)), draw(st.integers(1, 5)), draw(st.integers(1, 4))
    pad = draw(st.integers(0, size // 2))
    outputs = draw(st.integers(1, ceil_div(inputs + pad, stride)))
    return inputs, outputs, ops.Window.sliding(size, stride, pad, counts_pad=draw(st.booleans()))


@few
@given(pool_axes(), pool_axes(), st.integers(1, 20))
def test_each_axis_of_a_pool_has_its_own_window(backend, rows, columns, channels):
    x, y = (Tensor(name, (2, rows[index], columns[index], channels)) for index, name in enumerate("xy"))
    argmax, windows = Tensor("argmax", y.shape, DType.BYTE), (rows[2], columns[2])
    forward = ops.MaxPool(x, y, argmax, *windows)
    for op in forward, ops.AvgPool(x, y, *windows), ops.AvgPoolBackward(y, x, *windows):
        assert_matches_cpu(op, backend)
    chosen = run_op(forward, REFERENCE, random_values(forward, backend.storage))[argmax]
    assert_matches_cpu(ops.MaxPoolBackward(y, argmax, x, *windows), backend, {argmax: chosen})


@few
@given(shapes, st.integers(1, 7))
def test_local_response(backend, shape, size):
    check(backend, ops.LocalResponseBackward, [L.LocalResponseNorm(size=size, alpha=0.2, kappa=2)], shape)


@few
@given(st.integers(1, 70), st.integers(2, 100), st.sampled_from([L.Softmax(), L.SquaredError()]), st.booleans())
@example(9, 1000, L.Softmax(), True)
@example(9, 105, L.Softmax(groups=3, temperature=0.7), True)
def test_losses_and_top_k(backend, count, classes, loss, training):
    check(backend, ops.Loss, [], (count, 1, 1, 4), classes=classes, loss=loss, training=training)


def test_ties_huge_logits_and_nan(backend):
    loss, label_rank = ops_of(backend, [], (4, 1, 1, 4), training=False)[-2:]
    x = np.array([[1, 1, 1], [1, 1, 1], [-512, 512, 0], [np.nan, 0, 0]]).reshape(4, 1, 1, 3)
    for op in (loss, label_rank):
        assert_matches_cpu(op, backend, {op.x: x, op.labels: [0, 2, 0, 0]})


def test_max_pool_takes_the_first_of_equals_and_lets_nan_through(backend):
    (op,) = (op for op in ops_of(backend, [L.MaxPool(size=3, padding=1)], (2, 5, 5, 8)) if isinstance(op, ops.MaxPool))
    x = np.zeros(op.x.shape)
    x[0, 3, 3] = np.nan
    assert_matches_cpu(op, backend, {op.x: x})


def flat(name, size=37 * CHUNK, dtype=DType.FLOAT):
    """Returns a flat tensor outside the arena, so that it has values before the op that writes it runs."""
    space = MemorySpace.GRADIENTS if name in ("gradients", "totals", "overflow") else MemorySpace.WEIGHTS
    return Tensor(name, (size,), dtype, space, channel_axes=())


@pytest.mark.parametrize("dtype", [DType.FLOAT, DType.FIXED_POINT])
@pytest.mark.parametrize(("nesterov", "counts"), [(False, [4, 4]), (True, [4, 4]), (True, [4, 3])])
def test_update(backend, nesterov, counts, dtype):
    weights, operands = flat("weights"), flat("operands", dtype=DType.OPERAND)
    tensors = flat("velocity"), flat("gradients", dtype=dtype), flat("roles", 37, DType.BYTE), flat("settings", 2)
    op = Update(weights, None, *tensors, flat("counts", 2, DType.INDEX), 0.9, nesterov, 0.05, 0.1)
    roles = np.arange(37) % 3
    gradients = np.random.default_rng(1).standard_normal(37 * CHUNK)
    if dtype is DType.FIXED_POINT:
        gradients *= np.where(roles == Role.STATISTIC, 2**24, 2**40).repeat(CHUNK)
    given = {op.roles: roles, op.counts: counts, op.gradients: gradients.astype(backend.storage.dtype(op.gradients))}
    assert_matches_cpu(op, backend, given)
    assert_matches_cpu(replace(op, lr_scales=flat("lr_scales", 37)), backend, given)
    op = replace(op, operands=operands)
    before = random_values(op, backend.storage) | given
    found = run_op(op, backend, before)
    assert not found[op.gradients].any()
    if counts == [4, 4]:
        np.testing.assert_array_equal(found[operands], found[weights].astype(backend.storage.operand))
    else:
        assert all((found[tensor] == before[tensor]).all() for tensor in (weights, operands, op.velocity))


@pytest.mark.parametrize(("loss", "counts"), [(1.5, [4, 4]), (1.5, [4, 2]), (np.nan, [4, 4])])
def test_record_totals(backend, loss, counts):
    op = RecordTotals(flat("totals", 3), None, flat("latest", 3), flat("counts", 2, DType.INDEX))
    assert_matches_cpu(op, backend, {op.totals: [loss, 0.25, 0.5], op.counts: counts})
    op = replace(op, totals=flat("totals", 3, DType.FIXED_POINT), overflow=flat("overflow", 1, DType.FIXED_POINT))
    overflow = 2 if np.isnan(loss) else 0
    given = {op.totals: [3 << 23, 1 << 22, 1 << 23], op.overflow: [overflow], op.counts: counts}
    assert_matches_cpu(op, backend, given)
    np.testing.assert_array_equal(run_op(op, backend, given)[op.latest], [loss, 0.25, 0.5])


def test_conversion_rounds_as_ml_dtypes_does(backend):
    wide, narrow = flat("wide"), flat("narrow", dtype=DType.BF16)
    values = np.random.default_rng(0).standard_normal(wide.shape).astype(np.float32)
    values[:6] = 1 + 2**-8, 1 + 3 * 2**-8, np.nan, -np.inf, 3.4e38, -0.0
    rounded = run_op(ops.Convert(wide, narrow), backend, {wide: values})[narrow]
    widened = run_op(ops.Convert(narrow, wide), backend, {narrow: rounded})[wide]
    np.testing.assert_array_equal(widened, values.astype(ml_dtypes.bfloat16).astype(np.float32))
