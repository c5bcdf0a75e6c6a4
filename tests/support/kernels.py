"""Helpers that run one op on a CUDA backend and compare it with the CPU backend."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np

from kilonet import nn
from kilonet.backends import isolated
from kilonet.backends.cpu.backend import CpuBackend
from kilonet.backends.cuda.backend import CudaBackend
from kilonet.backends.cuda.emulator.device import EmulatedDevice
from kilonet.backends.cuda.launchers import tiles
from kilonet.graph import ops
from kilonet.graph.activations import Activation, X, leaky_relu
from kilonet.graph.ops import GRADIENT_SCALE
from kilonet.graph.ops.pooling import window_count
from kilonet.graph.passes.fixed_point import with_fixed_point
from kilonet.graph.tensor import DType, MemorySpace, Tensor, unpadded
from kilonet.models import convnext, vit
from kilonet.models.lookup import load_blueprint
from kilonet.models.resnet import Bottleneck, Variant
from kilonet.runtime.costs import StepCosts
from tests.simulated_gpu.machine import CARDS

REFERENCE = CpuBackend(np.float64)
RAMP = Activation(leaky_relu(X, 0.1, above=1.1))


@contextmanager
def on_tile(tile):
    """Forces every GEMM onto this tile. Small test shapes would otherwise always get the smallest."""
    with patch.object(tiles, "choose_tile", return_value=tile):
        yield


def properties_of(card_name):
    card = CARDS[card_name]
    return tiles.DeviceProperties(
        card.multiprocessors, card.shared_kib << 10, card.max_block_shared_bytes, card.capability == 90
    )


def default_launches(model, properties, *keys):
    """Returns the launches of a bf16 training step at micro-batch 256, before any tuning."""
    blueprint, device = load_blueprint(model, ["micro_batch=256", *keys]), EmulatedDevice()
    device.properties = properties
    backend = CudaBackend(device, "bf16")
    step_costs = StepCosts(blueprint.network(1000), blueprint.recipe, backend.target)
    return [launch for op in step_costs.ops for launch in backend.launches(op.op)]


def small_resnet(activation, drop_path=0.0):
    """A stem and three blocks, with the activation in each kind of prologue and epilogue. It has 7 classes."""
    stem = nn.Conv2d(3, 12, 5, 2, 2, bias=False), nn.BatchNorm2d(12), nn.make_activation(activation)
    plain = nn.MaxPool2d(3, 2, 1), nn.Conv2d(12, 12, 5, padding=2), nn.make_activation(activation), nn.Conv2d(12, 12, 1)
    blocks = [Bottleneck(*sizes, Variant(activation)) for sizes in [(12, 3, 1), (12, 5, 2), (20, 5, 1)]]
    for block in blocks:
        block.drop_path = nn.DropPath(drop_path)
    return nn.Sequential(*stem, *plain, *blocks, nn.GlobalAvgPool(), nn.Linear(20, 7))


class SmallHybrid(nn.Module):
    """Two ConvNeXt blocks and two transformer blocks, with layer scales and drop path. It has 7 classes."""

    def __init__(self):
        blocks = [convnext.Block(16, 3, 0.5, use_grn=False, conv_mlp=False, activation="gelu") for _ in range(2)]
        for block in blocks:
            block.drop_path = nn.DropPath(0.3)
        self.pixels = nn.Sequential(nn.Conv2d(3, 16, 4, stride=4), *blocks)
        self.tokens = nn.Sequential(*(vit.Block(nn.Attention(16, 1), 2, "gelu", 0.5, 0.3) for _ in range(2)))
        self.norm, self.head = nn.LayerNorm(16), nn.Linear(16, 7)

    def forward(self, x):
        return self.head(nn.take_token(self.norm(self.tokens(nn.to_tokens(self.pixels(x)))), 2))


def plant(file, right, wrong):
    """Plants a bug in a kernel source, by replacing the one occurrence of `right` with `wrong`."""
    text = file.read_text()
    assert text.count(right) == 1
    file.write_text(text.replace(right, wrong))


def tile_name(tile):
    return f"{tile.rows}x{tile.columns}x{tile.stages}{'-wgmma' * tile.wgmma}"


def is_emulator(backend):
    return isinstance(backend, CudaBackend) and backend.device.is_emulated


@contextmanager
def last_to_first(backend):
    """Makes the emulator run blocks, warps and lanes in reverse order. It has no effect on a GPU."""
    backend.synchronize()
    with patch.object(backend.device, "reverse", True, create=True):
        yield
        backend.synchronize()


@contextmanager
def counting(backend):
    """Yields a list that the emulator fills with each launch's `Counts`."""
    assert is_emulator(backend)
    backend.synchronize()
    backend.device.counts = counts = []
    try:
        yield counts
        backend.synchronize()
    finally:
        backend.device.counts = None


def fixed_point(op):
    return with_fixed_point([op], 1)[0]


def conv_ops(images, height, width, channels, filters, size, stride=1, pad=0, groups=1, extras=True, dilation=1):
    """Returns a convolution's forward, input-gradient and weight-gradient ops.

    The size, stride, pad and dilation are each a number, or a pair for the rows and the columns. `extras` adds a bias
    and an activation to the first op, and an addend to the second.
    """
    size, stride, pad, dilation = (
        pair if isinstance(pair, tuple) else (pair, pair) for pair in (size, stride, pad, dilation)
    )
    rows, columns = map(window_count, (height, width), (np.subtract(size, 1) * dilation + 1).tolist(), stride, pad)
    x, y = Tensor("x", (images, height, width, channels)), Tensor("y", (images, rows, columns, filters))
    padded_axes = (0, 3) if groups == 1 else ()
    weight = Tensor("weight", (filters, *size, channels // groups), space=MemorySpace.WEIGHTS, channel_axes=padded_axes)
    shape = ops.ConvShape(stride, pad, dilation, groups)
    forward, backward = ops.Conv(x, weight, None, y, shape), ops.ConvBackwardInput(y, weight, None, x, shape)
    if extras:
        forward = replace(forward, bias=Tensor("bias", (filters,), DType.FLOAT), activation=RAMP)
        backward = replace(backward, addend=x.like("addend"))
    return forward, backward, ops.ConvBackwardWeights(x, y, weight.gradient(), shape)


def attention_ops(images, tokens, heads, head_width):
    qkv, y = (Tensor(name, (images, 1, tokens, parts * heads * head_width)) for name, parts in (("qkv", 3), ("y", 1)))
    shared = qkv, y, Tensor("log_sum_exp", (images, heads, tokens), DType.FLOAT, channel_axes=()), heads
    return ops.Attention(*shared), ops.AttentionBackward(*shared, y.like("dy"), qkv.like("dqkv"))


def batch_norm_of(x, activation, name="norm"):
    moments = Tensor(f"{name}.moments", (2, x.channels), DType.FLOAT)
    vectors = (Tensor(f"{name}.{role}", (x.channels,), DType.FLOAT, MemorySpace.WEIGHTS) for role in ("scale", "bias"))
    return ops.BatchNorm(x, moments, *vectors, x.like(f"{name}.y"), activation=activation)


def random_values(op, storage, seed=0):
    """Returns random values for the op's inputs and gradient buffer, rounded to the device's dtypes."""
    generator, values = np.random.default_rng(seed), {}
    for role, tensor in op.tensors().items():
        if tensor in op.outputs() and tensor.space is MemorySpace.ARENA:
            continue
        role = role.rpartition(".")[2]
        if role == "overflow":
            drawn = np.zeros(1)
        elif tensor.dtype is DType.FIXED_POINT:
            drawn = generator.standard_normal(tensor.shape) * getattr(op, "fixed_scale", GRADIENT_SCALE)
        elif tensor.dtype in (DType.OPERAND, DType.FLOAT, DType.BF16):
            drawn = generator.standard_normal(tensor.shape)
            drawn = abs(drawn) if role == "variance" else drawn
        else:
            limits = {
                "labels": lambda: op.x.channels,
                "argmax": lambda: op.rows.span * op.columns.span,
                "label_ranks": lambda: 9,
            }
            drawn = generator.integers(0, limits[role]() if role in limits else 256, tensor.shape)
        values[tensor] = drawn.astype(storage.dtype(tensor))
    return values


def run_op(op, backend, values):
    """Runs one op. The emulator runs it in both thread orders, which must give bitwise identical results."""
    found = isolated.run_op(op, backend, values)
    if is_emulator(backend):
        with last_to_first(backend):
            again = isolated.run_op(op, backend, values)
        assert all(found[tensor].tobytes() == again[tensor].tobytes() for tensor in found), "depends on the order"
    return found


def assert_matches_cpu(op, backend, values=None):
    values = random_values(op, backend.storage) | (values or {})
    assert_close(run_op(op, backend, values), run_op(op, REFERENCE, values), type(op).__name__)


def assert_close(found, expected, what):
    """Compares each tensor in `expected`, which is unpadded, with `found`, and checks the padding there."""
    for tensor, wanted in expected.items():
        label, stored = f"{what}: {tensor.name}", found[tensor]
        if tensor.dtype in (DType.BYTE, DType.INDEX):
            np.testing.assert_array_equal(unpadded(stored, tensor), wanted, label)
            continue
        # One rounding to bf16, on top of float32 sums.
        rounding = 2**-8 if stored.dtype.itemsize == 2 else 0
        stored, wanted = stored.astype(np.float64), wanted.astype(np.float64)
        tolerance = 2e-5 * np.nanmax(abs(wanted), initial=0.1)
        np.testing.assert_allclose(unpadded(stored, tensor), wanted, rounding, tolerance, err_msg=label)
        unpadded(stored, tensor)[...] = 0
        assert not stored.any(), f"{label}: padding"
