"""On every device, an arena is freed as soon as it is dropped, without the garbage collector."""

import gc
import weakref

import numpy as np
import pytest

from kilonet.backends.cuda import tuner
from tests.support.devices import open_or_skip
from tests.support.networks import DARKNET_LAYERS, EVERY_FUSION, EVERY_LAYER, random_batch, replica_of


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


def watching_allocations(backend):
    """Wraps the backend's allocator, and returns a dict whose values are the sizes of the live blocks."""
    owner, name = (backend.device, "allocate") if backend.queues_work else (backend, "zeros")
    allocate, alive = getattr(owner, name), {}

    def watched(nbytes):
        block, key = allocate(nbytes), object()
        alive[key] = nbytes
        if isinstance(block, np.ndarray):
            weakref.finalize(block.base, alive.pop, key)
            return block
        held = type("Held", (), {})()
        held.owner = block.owner
        weakref.finalize(held, alive.pop, key)
        return type(block)(block.address, block.shape, block.dtype, held)

    setattr(owner, name, watched)
    return alive


@pytest.mark.parametrize("device", ["cpu", "cuda-emu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("layers", "classes"),
    [
        (EVERY_FUSION, 7),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(EVERY_LAYER, 7), (DARKNET_LAYERS, 14)]),
    ],
    ids=["every fusion", "every layer", "darknet's"],
)
def test_outgrown_arenas_and_a_dropped_replica_are_freed_at_once(device, layers, classes, monkeypatch, tmp_path):
    monkeypatch.setattr(tuner, "MIN_FLOPS", 0)
    backend = open_or_skip(device, "auto")
    if device == "cuda":
        monkeypatch.setattr(backend.device, "environment", lambda: {"GPU": str(tmp_path)})  # a cold tuner
    alive, arenas = watching_allocations(backend), []
    replica = replica_of(layers, backend, size=16, classes=classes)
    for count in (4, 6, 8):
        images, labels, keys = random_batch(count, 16, classes=classes)
        replica.accumulate((40 * images + 128).astype(np.uint8), labels, keys, 8)
        replica.update(0.01, 1)
        arenas += [program.plan.arena_bytes for program in replica._programs.values()]
    backend.synchronize()
    assert [arena in alive.values() for arena in arenas] == [False, False, True]
    del replica
    scratch = [block.nbytes for block in backend._scratch.values()] if backend.queues_work else []
    assert sorted(alive.values()) == sorted(scratch), "only the backend's scratch may be left"
