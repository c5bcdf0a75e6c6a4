"""The models that use all of nn, on the CUDA kernels and in onnxruntime. tests/peers compares them with PyTorch."""

import numpy as np
import onnx
import onnxruntime
import pytest

from kilonet.backends.cpu.backend import CpuBackend
from kilonet.graph.tensor import unpadded
from tests.support.devices import on_emulator_and_gpu, open_or_skip
from tests.support.modules import MODELS, SIZE
from tests.support.networks import model_of, random_batch, relative_error, replica_of


def five_updates(kind, backend):
    """The logits before the updates, the last gradients and the change of all weights, each as one array."""
    replica = replica_of(MODELS[kind](7), backend, size=SIZE, optimizer={"weight_decay": 0.05})
    start, (images, labels, _) = replica.weights(), random_batch(4, SIZE, seed=9)
    logits = replica.infer(images, labels, replica.network.giving_logits).scores
    for step in range(5):
        replica.accumulate(*random_batch(4, SIZE, seed=step), 4)
        gradients = replica.gradients()
        replica.update(0.02, 1)
    changes = {name: values - start[name] for name, values in replica.weights().items()}
    return replica, logits, gradients, changes


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("device", on_emulator_and_gpu("fp32", "bf16"))
def test_the_kernels_follow_float64_to_rounding(kind, device):
    backend, is_bf16 = open_or_skip(*device), device[1] == "bf16"
    (replica, logits, *found), (_, expected_logits, *expected) = (
        five_updates(kind, each) for each in (backend, CpuBackend(np.float64))
    )
    errors = [relative_error(logits, expected_logits)]
    for ours, theirs in zip(found, expected, strict=True):
        # Against a floor, as the gradient of a bias before a batch norm is nothing but rounding.
        floor = 0.1 * np.median([np.linalg.norm(values) for values in theirs.values() if values.any()])
        errors.append(
            max(
                np.linalg.norm(ours[name] - values) / max(np.linalg.norm(values), floor)
                for name, values in theirs.items()
            )
        )
    print(f"logits {errors[0]:.1e}, gradients {errors[1]:.1e}, changes {errors[2]:.1e}")
    assert errors[0] < (0.05 if is_bf16 else 1e-5) and max(errors) < (0.3 if is_bf16 else 1e-3)
    weights, storage = replica.buffers.read(replica.buffers.update.weights), backend.storage
    for name, parameter in replica.layout.parameters.items():
        stored = weights[replica.layout.offsets[name] :][: storage.size(parameter.tensor)]
        real = unpadded(stored.reshape(storage.shape(parameter.tensor)), parameter.tensor)
        assert np.count_nonzero(stored) == np.count_nonzero(real), f"the padding of {name} is no longer zero"


@pytest.mark.parametrize("kind", MODELS)
def test_an_onnx_export_gives_the_same_probabilities_at_any_batch(tmp_path, kind):
    model, path = model_of(MODELS[kind](7), size=SIZE), tmp_path / "net.onnx"
    model.save(path)
    onnx.checker.check_model(path, full_check=True)
    for batch in (1, 2, 5):
        x = np.random.default_rng(batch).standard_normal((batch, 3, SIZE, SIZE), np.float32)
        (found,) = onnxruntime.InferenceSession(path).run(["probabilities"], {"images": x})
        np.testing.assert_allclose(found, model.forward(x), 1e-4, 1e-6)
