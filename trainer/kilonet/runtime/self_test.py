"""Checks a GPU's results against the CPU's on a small fixed network, before anything depends on them.

First each op runs by itself, and each convolution on every tile, so that a fault can be named. Then a whole update runs
as it would in training. The kernels that only other kinds of network use run by themselves too. The image
kernels have a test of their own, as a job can do without them.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kilonet import layers, nn
from kilonet.backends.base import Backend
from kilonet.backends.cuda.backend import CudaBackend
from kilonet.backends.cuda.gpu.discovery import cuda_versions
from kilonet.backends.cuda.kernel_cache import cached
from kilonet.backends.cuda.launchers import bitwise_identical_tiles, launches_for
from kilonet.backends.cuda.launchers.tiles import TensorCoreTile, usable_tiles
from kilonet.backends.isolated import run_op
from kilonet.backends.selection import open_backend
from kilonet.config.recipe import Recipe
from kilonet.errors import InputError
from kilonet.graph.ops import (
    Attention,
    AttentionBackward,
    Conv,
    ConvBackwardInput,
    ConvBackwardWeights,
    LayerNorm,
    LayerNormBackward,
    Op,
)
from kilonet.graph.passes.plan import make_plan
from kilonet.graph.tensor import DType, HostArray, MemorySpace, Tensor, unpadded
from kilonet.host.release import release
from kilonet.layers.layer_list import LayerList
from kilonet.network.network import Network
from kilonet.nn.tracing import trace
from kilonet.runtime.costs import training_graph
from kilonet.runtime.image_checks import image_errors
from kilonet.runtime.replica import Replica

VARIABLE = "KILONET_SELF_TEST"

# ResNet's stem and both its kinds of block. The widths leave partial tiles, and wrap around the pipeline stages.
_LAYERS = (
    layers.Convolution(filters=24, size=7, stride=2, padding=3, batch_norm=True, activation="relu", name="stem"),
    layers.MaxPool(size=3, stride=2, padding=1, name="pool"),
    layers.Convolution(filters=32, batch_norm=True, activation="relu", name="reduce"),
    layers.Convolution(filters=32, size=3, stride=2, padding=1, batch_norm=True, activation="relu", name="strided"),
    layers.Convolution(filters=264, batch_norm=True, name="expand"),
    layers.Convolution(filters=264, stride=2, batch_norm=True, input="pool", name="projection"),
    layers.Shortcut(source="expand", activation="relu", name="block"),
    layers.Convolution(filters=32, batch_norm=True, activation="relu", name="narrow"),
    layers.Convolution(filters=264, batch_norm=True, name="widen"),
    layers.Shortcut(source="block", activation="relu"),
    # Generated code with transcendental functions, both fused and in pointwise kernels.
    layers.BatchNorm(activation="swish", name="smooth"),
    layers.AvgPool(),
    layers.Activation(activation="tanh", name="pointwise"),
    layers.Connected(outputs="classes", name="classifier"),
    layers.Softmax(name="loss"),
)
_CLASSES, _IMAGES, _IMAGE_SIZE = 10, 10, 32
_SCORES = "the scores"
_WITHOUT_IMAGE_KERNELS = "--no-gpu-transforms does without those kernels"


def _other_modules() -> nn.Module:
    """A depthwise convolution, a layer norm and attention, over more tokens than one tile holds."""
    stem = nn.Conv2d(3, 64, 3, stride=3), nn.Conv2d(64, 64, 3, padding=1, groups=64), nn.LayerNorm(64)
    return nn.Sequential(*stem, nn.Attention(64, num_heads=1), nn.GlobalAvgPool(), nn.Linear(64, _CLASSES))


def _has_other_kernels(op: Op) -> bool:
    if isinstance(op, Conv | ConvBackwardInput | ConvBackwardWeights):
        return op.shape.groups > 1
    return isinstance(op, Attention | AttentionBackward | LayerNorm | LayerNormBackward)


class _Tolerance(NamedTuple):
    op: float  # relative to an output's largest value
    scores: float  # relative to their norm
    update: float  # likewise, and wide, as a rounding may flip a ReLU


# Each is at least three times what the simulated GPU gives.
_TOLERANCES = {"bf16": _Tolerance(0.015, 0.03, 0.55), "fp32": _Tolerance(1e-4, 1e-3, 0.05)}


class _Case(NamedTuple):
    op: Op
    layer: str
    given: dict[Tensor, HostArray]
    expected: dict[Tensor, HostArray]


def is_enabled() -> bool:
    """Whether the self-test should run, by its environment variable."""
    if (value := os.environ.get(VARIABLE) or "1") not in ("0", "1"):
        raise InputError(f"{VARIABLE}: should be 0 to skip the self-test, or 1, and not '{value}'")
    return value == "1"


def run_once(backend: Backend[Any]) -> None:
    """Tests a GPU, unless its model has already passed with this release and compiler.

    Raises InputError if it fails.
    """
    _once(backend, "self-test", lambda gpu: _SelfTest(gpu).run())


def run_once_on_images(backend: Backend[Any]) -> None:
    """Does the same for the kernels that resize and augment images."""
    _once(backend, "image-test", _test_images)


def run_now(backend: Backend[Any]) -> None:
    """Tests a GPU whatever the cache says. Raises InputError if it fails."""
    assert isinstance(backend, CudaBackend)
    _SelfTest(backend).run()
    cached("self-test", _cache_key(backend), Path.touch)
    _test_images(backend)
    cached("image-test", _cache_key(backend), Path.touch)


def _once(backend: Backend[Any], name: str, test: Callable[[CudaBackend], None]) -> None:
    if not isinstance(backend, CudaBackend) or backend.device.is_emulated or not is_enabled():
        return

    def run_and_record(record: Path) -> None:
        test(backend)
        record.touch()

    cached(name, _cache_key(backend), run_and_record)


def _cache_key(backend: CudaBackend) -> object:
    return release(), backend.environment(), cuda_versions()


def _test_images(gpu: CudaBackend) -> None:
    try:
        errors = dict(image_errors(gpu))
    except RuntimeError as error:  # CuPy's errors are these
        raise _failure(gpu, f"the image kernels ended with {error}", _WITHOUT_IMAGE_KERNELS) from None
    for name, levels in errors.items():
        if levels > 1:  # on ARM, Pillow is compiled with fused multiply-adds
            raise _failure(gpu, f"{name} differs from Pillow's by {levels} of 255", _WITHOUT_IMAGE_KERNELS)


def _failure(gpu: CudaBackend, symptom: str, remedy: str = "try another GPU or --device cpu") -> InputError:
    versions = ", ".join(f"{part} {number}" for part, number in cuda_versions().items())
    return InputError(
        f"{gpu.description} failed the self-test, so its results cannot be trusted: {symptom}. Please report this "
        f"message to kilonet's maintainers, with the output of `kilonet doctor` and `nvidia-smi` "
        f"(kilonet {release()}, {versions}). Meanwhile, {remedy}"
    )


class _SelfTest:
    def __init__(self, backend: CudaBackend) -> None:
        # A backend of its own, so that the run's backend inherits none of the test's memory or tile choices.
        self._gpu = CudaBackend(backend.device, backend.precision)
        self._gpu.tunes = False
        self._cpu, self._tolerance = open_backend("cpu", threads=1), _TOLERANCES[backend.precision]
        self._recipe = Recipe(model="self-test", image_size=_IMAGE_SIZE, batch=_IMAGES, micro_batch=_IMAGES)
        preprocessing = self._recipe.preprocessing
        definition = LayerList(_LAYERS).define("self-test", preprocessing.shape, _CLASSES)
        self._network = Network("self-test", definition, preprocessing)

    def run(self) -> None:
        gpu, preprocessing = self._gpu, self._recipe.preprocessing
        other = Network("self-test", trace(_other_modules(), "self-test", preprocessing.shape, _CLASSES), preprocessing)
        layer_of = self._planned(self._network)
        layer_of |= {op: layer for op, layer in self._planned(other).items() if _has_other_kernels(op)}
        launches = [
            launch
            for op in layer_of
            for tile in self._tiles(op)
            for launch in launches_for(op, gpu.storage, {op: tile} if tile else None)
        ]
        with gpu.device.compiling(launch.module for launch in launches):  # the CPU may have to compile too
            cases = list(self._cases(layer_of))
            for case in cases:
                for tile in self._tiles(case.op):
                    self._check_op(case, tile)
            expected = self._update(self._cpu)
        self._check_tiles_agree(next(case for case in cases if isinstance(case.op, ConvBackwardWeights)))
        self._check_update(expected)

    def _planned(self, network: Network) -> dict[Op, str]:
        """The ops of a training pass that both devices can run, each with its layer."""
        graph, fusions = training_graph(network, self._recipe), self._gpu.target.fusions & self._cpu.target.fusions
        plan = make_plan(graph, self._gpu.storage, _IMAGES, fusions, exact=True)
        return {op: graph.op_modules.get(origin, "input") for op, origin in zip(plan.ops, plan.origins, strict=True)}

    def _tiles(self, op: Op) -> list[TensorCoreTile] | list[None]:
        properties = self._gpu.device.properties
        return usable_tiles(properties) if bitwise_identical_tiles(op, self._gpu.storage, properties) else [None]

    def _cases(self, layer_of: dict[Op, str]) -> Iterator[_Case]:
        """Yields each op with random inputs and the CPU's outputs.

        Floats are multiples of 1/2, whose products both sides compute exactly, so they agree on every sign and maximum.
        """
        generator, integers = np.random.default_rng(0), dict[Tensor, HostArray]()
        for op, layer in layer_of.items():
            given: dict[Tensor, HostArray] = {
                gradient: np.zeros(gradient.shape)
                for gradient in op.outputs()
                if gradient.space is MemorySpace.GRADIENTS
            }
            for tensor in op.inputs():
                if tensor.dtype in (DType.OPERAND, DType.FLOAT):
                    given[tensor] = generator.integers(-3, 4, tensor.shape) / 2
                elif tensor in integers:
                    given[tensor] = integers[tensor]
                else:
                    given[tensor] = generator.integers(0, 256 if tensor.dtype is DType.BYTE else _CLASSES, tensor.shape)
            expected = run_op(op, self._cpu, given)
            integers |= expected
            yield _Case(op, layer, given, expected)

    def _check_op(self, case: _Case, tile: TensorCoreTile | None) -> None:
        subject = f"{type(case.op).__name__} of layer {case.layer}"
        if tile:
            self._gpu.tuned[case.op] = tile
            subject += f", on the {tile.rows} x {tile.columns} {'wgmma ' * tile.wgmma}tile with {tile.stages} stages,"
        with self._reporting_errors(subject):
            found = run_op(case.op, self._gpu, case.given)
        for tensor, expected in case.expected.items():
            actual, wanted = unpadded(found[tensor], tensor).astype(np.float64), expected.astype(np.float64)
            is_exact = tensor.dtype in (DType.BYTE, DType.INDEX)
            error = abs(actual - wanted).max() / (abs(wanted).max() or 1)
            self._require(subject, tensor.name, error, 0 if is_exact else self._tolerance.op)

    def _check_tiles_agree(self, case: _Case) -> None:
        """The tuner may pick any tile, so they must round alike on values whose sums are not exact."""
        generator, results = np.random.default_rng(0), set[bytes]()
        given = case.given | {
            x: generator.standard_normal(x.shape) * 2.0 ** generator.integers(-8, 4, x.shape)
            for x in case.op.inputs()
            if x.dtype is DType.OPERAND
        }
        for tile in filter(None, self._tiles(case.op)):
            self._gpu.tuned[case.op] = tile
            results.add(b"".join(values.tobytes() for values in run_op(case.op, self._gpu, given).values()))
        if len(results) > 1:
            raise _failure(self._gpu, "its tiles round differently, so a run would depend on which the tuner picks")

    def _update(self, backend: Backend[Any]) -> dict[str, HostArray]:
        """Returns the scores before an update, and the change that it makes to each layer's weights."""
        replica, generator = Replica(self._network, self._recipe, backend), np.random.default_rng(0)
        replica.load(before := self._network.initial_weights(0))
        images = generator.integers(0, 256, (_IMAGES, _IMAGE_SIZE, _IMAGE_SIZE, 3), np.uint8)
        labels = generator.integers(0, _CLASSES, _IMAGES)
        scores = replica.infer(images, labels).scores
        replica.accumulate(images, labels, np.zeros(_IMAGES, np.uint64), _IMAGES)
        replica.update(0.1, 1)
        changes = {name: values - before[name] for name, values in replica.weights().items() if values.ndim > 1}
        return {_SCORES: scores} | changes

    def _check_update(self, expected: dict[str, HostArray]) -> None:
        subject = "a whole update through CUDA graphs, whose ops passed one by one,"
        with self._reporting_errors(subject):
            found = self._update(self._gpu)
        for name, wanted in expected.items():
            error = np.linalg.norm(found[name] - wanted) / np.linalg.norm(wanted)
            tolerance = self._tolerance.scores if name == _SCORES else self._tolerance.update
            self._require(subject, name, float(error), tolerance)

    def _require(self, subject: str, what: str, error: float, tolerance: float) -> None:
        if not error <= tolerance:
            raise _failure(
                self._gpu, f"{subject} differs from the CPU in {what} by {error:.2g}, where {tolerance:g} is allowed"
            )

    @contextmanager
    def _reporting_errors(self, subject: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:  # CuPy's errors are these
            raise _failure(self._gpu, f"{subject} ended with {error}") from None
