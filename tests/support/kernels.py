"""Helpers that run one op on a CUDA backend and compare it with the CPU backend."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np

from kilonet.backends import isolated
from kilonet.backends.cpu.backend import CpuBackend
from kilonet.backends.cuda.backend import CudaBackend
from kilonet.backends.cuda.emulator.device import EmulatedDevice
from kilonet.backends.cuda.launchers import tiles
from kilonet.graph import ops
from kilonet.graph.ops import GRADIENT_SCALE
from kilonet.graph.tensor import DType, MemorySpace, Tensor, unpadded
from kilonet.models.lookup import load_blueprint
from kilonet.runtime.costs import StepCosts
from tests.simulated_gpu.machine import CARDS

REFERENCE = CpuBackend(np.float64)


@contextmanager
def on_tile(tile):
    """Forces every GEMM onto this tile. Small test shapes would otherwise always get the smallest."""
    with patch.object(tiles, "choose_tile", return_value=tile):
        yield


def properties_of(card_name):
    card = CARDS[card_name]
    return tiles.DeviceProperties(card.multiprocessors, card.shared_kib << 10, card.max_block_shared_bytes)


def default_launches(model, properties):
    """Returns the launches of a bf16 training step at micro-batch 256, before any tuning."""
    blueprint, device = load_blueprint(model, ["micro_batch=256"]), EmulatedDevice()
    device.properties = properties
    backend = CudaBackend(device, "bf16")
    step_costs = StepCosts(blueprint.network(1000), blueprint.recipe, backend.target)
    return [launch for op in step_costs.ops for launch in backend.launches(op.op)]


def plant(file, right, wrong):
    """Plants a bug in a kernel source, by replacing the one occurrence of `right` with `wrong`."""
    text = file.read_text()
    assert text.count(right) == 1
    file.write_text(text.replace(right, wrong))


def tile_name(tile):
    return f"{tile.rows}x{tile.columns}x{tile.stages}"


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


def conv_ops(images, height, width, channels, filters, size, stride=1, pad=0, groups=1, extras=True):
    """Returns a convolution's forward, input-gradient and weight-gradient ops.

    `extras` adds a bias and an activation to the first, and an addend to the second.
    """
    rows, columns = ((extent + 2 * pad - size) // stride + 1 for extent in (height, width))
    x, y = Tensor("x", (images, height, width, channels)), Tensor("y", (images, rows, columns, filters))
    padded_axes = (0, 3) if groups == 1 else ()
    weight = Tensor(
        "weight", (filters, size, size, channels // groups), space=MemorySpace.WEIGHTS, channel_axes=padded_axes
    )
    shape = ops.ConvShape(stride, pad, groups)
    forward, backward = ops.Conv(x, weight, None, y, shape), ops.ConvBackwardInput(y, weight, None, x, shape)
    if extras:
        forward = replace(forward, bias=Tensor("bias", (filters,), DType.FLOAT), slopes=ops.Slopes(1.1, 0.1))
        backward = replace(backward, addend=x.like("addend"))
    return forward, backward, ops.ConvBackwardWeights(x, y, weight.gradient(), shape)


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
            limits = {"labels": lambda: op.x.channels, "argmax": lambda: op.window.span**2, "label_ranks": lambda: 9}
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
        # The padding's inverse std is not zero, but only ever multiplies zeros.
        if tensor.name.endswith("moments"):
            assert np.isfinite(stored).all(), f"{label}: padding"
        else:
            assert not stored.any(), f"{label}: padding"
