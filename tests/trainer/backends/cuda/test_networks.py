"""Whole updates through the CUDA backend."""

import numpy as np

from kilonet import nn
from kilonet.backends.base import chain_calls
from kilonet.backends.cpu.backend import CpuBackend
from kilonet.graph.tensor import unpadded
from tests.support.kernels import is_emulator, last_to_first
from tests.support.networks import DARKNET_LAYERS, EVERY_LAYER, cosine, random_batch, relative_error, replica_of


def train(backend):
    replica = replica_of(EVERY_LAYER, backend, size=13, optimizer={"nesterov": True, "weight_decay": 0.01})
    start = replica.weights()
    # Nothing is read back until the end, so the host runs as far ahead as the staging buffers let it.
    for step in range(3):
        for part in range(3):
            replica.accumulate(*random_batch(5, 13, seed=3 * step + part), 15)
        replica.update(0.02 * (step + 1), 3)
    return replica, {name: values - start[name] for name, values in replica.weights().items()}


def test_three_updates_follow_the_cpu(backend):
    (replica, changes), (reference, expected) = train(backend), train(CpuBackend(np.float64))
    is_bf16 = backend.storage.operand.itemsize == 2
    for name, change in changes.items():
        if is_bf16:
            assert cosine(change, expected[name]) > 0.95, name
        else:
            assert relative_error(change, expected[name]) < 1e-3, name
    tolerance = 1e-2 if is_bf16 else 1e-5
    assert abs(replica.totals().loss / reference.totals().loss - 1) < tolerance
    images, labels, _ = random_batch(4, 13, seed=99)
    assert relative_error(replica.infer(images, labels).scores, reference.infer(images, labels).scores) < 3 * tolerance


def test_an_update_of_darknets_layers_follows_the_cpu(backend):
    changes = []
    for either in (backend, CpuBackend(np.float64)):
        replica = replica_of(DARKNET_LAYERS, either, size=10, classes=14)
        start = replica.weights()
        replica.accumulate(*random_batch(6, 10, classes=14), 6)
        replica.update(0.5, 1)
        changes.append({name: values - start[name] for name, values in replica.weights().items()})
    for name, change in changes[0].items():
        assert relative_error(change, changes[1][name]) < (0.1 if backend.storage.operand.itemsize == 2 else 1e-3), name


class Broadcasts(nn.Module):
    """Pointwise ops and sums over many shapes, between dilated and rectangular windows."""

    def __init__(self):
        self.stem = nn.Sequential(nn.Conv2d(3, 11, (3, 2), (1, 2), (2, 1), dilation=2), nn.PReLU(11))
        self.spatial, self.squeeze = nn.Conv2d(11, 1, (1, 3), padding=(0, 1)), nn.Conv2d(11, 11, 1)
        self.norm, self.dropout = nn.BatchNorm2d(11, eps=0, affine=False), nn.Dropout(0.2)
        self.layer_scale, self.temperature = nn.Parameter(np.full(11, 0.5)), nn.Parameter(np.ones(1))
        pool = nn.AvgPool2d((3, 2), 2, (1, 0), ceil_mode=True, count_include_pad=False)
        self.head = nn.Sequential(pool, nn.Conv2d(11, 7, 1), nn.GlobalAvgPool())

    def forward(self, x):
        x = self.stem(x)
        branch = nn.gelu(self.norm(x))
        branch = branch * nn.sigmoid(self.spatial(x)) * nn.sigmoid(self.squeeze(nn.mean(x, (1, 2))))
        x = x + self.layer_scale * self.dropout(branch)
        return self.head(x / nn.sqrt(nn.mean(x * x) + 0.1)) * self.temperature


def test_the_gradients_of_a_model_that_broadcasts_follow_the_cpu(backend):
    replicas = [replica_of(Broadcasts(), either, size=11) for either in (backend, CpuBackend(np.float64))]
    for replica in replicas:
        replica.accumulate(*random_batch(6, 11), 6)
    found, expected = (replica.gradients() for replica in replicas)
    for name, gradient in expected.items():
        assert relative_error(found[name], gradient) < (0.1 if backend.storage.operand.itemsize == 2 else 1e-4), name


def test_repeating_the_updates_gives_bitwise_identical_weights(backend):
    _, first = train(backend)
    with last_to_first(backend):
        _, second = train(backend)
    assert all(first[name].tobytes() == second[name].tobytes() for name in first)


def test_no_gradient_reaches_the_padding(backend):
    replica, _ = train(backend)
    replica.accumulate(*random_batch(5, 13), 5)
    gradients, storage = replica.buffers.read(replica.buffers.update.gradients), backend.storage
    for name, parameter in replica.layout.parameters.items():
        stored = gradients[replica.layout.offsets[name] :][: storage.size(parameter.tensor)]
        real = unpadded(stored.reshape(storage.shape(parameter.tensor)), parameter.tensor)
        assert np.count_nonzero(stored) == np.count_nonzero(real) > 0, name


def test_a_step_is_two_graphs_with_no_allocation_and_no_wait_for_itself(backend, monkeypatch):
    device, launched, recorded, awaited_too_soon = backend.device, [], set(), []
    capture, event_class = device.capture, type(device.event())
    record, synchronize = event_class.record, event_class.synchronize
    monkeypatch.setattr(device, "capture", lambda calls: chain_calls([capture(calls), lambda: launched.append(calls)]))
    monkeypatch.setattr(event_class, "record", lambda event, stream: (recorded.add(event), record(event, stream)))
    monkeypatch.setattr(
        event_class, "synchronize", lambda event: (awaited_too_soon.append(event in recorded), synchronize(event))
    )
    replica, _ = train(backend)
    with monkeypatch.context() as forbidding:
        for method in ("allocate", "allocate_pinned", "bind", "event", "capture", "synchronize"):
            forbidding.setattr(device, method, None)
        for log in (launched, recorded, awaited_too_soon):
            log.clear()
        if is_emulator(backend):
            forbidding.setattr(device, "counts", [])
        replica.accumulate(*random_batch(5, 13), 15)
        replica.update(0.1, 1)
        if is_emulator(backend):
            assert not device.counts  # it runs a kernel only when the host waits for it
    # The feeders wait, but only for events of earlier steps.
    assert len(launched) == 2 and awaited_too_soon and not any(awaited_too_soon)
    for _ in range(2):
        replica.accumulate(*random_batch(5, 13), 15)
    assert any(awaited_too_soon), "a host that is two batches ahead does wait"
    assert np.isfinite(replica.totals().loss)
