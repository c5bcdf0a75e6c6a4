"""GPUs differ in shared memory, SM count and where their memory is. That may change the tiles, but no result."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kilonet import layers as L
from kilonet.backends.cuda.launchers import bitwise_identical_tiles, launches_for
from kilonet.backends.cuda.target import cuda_target
from kilonet.backends.selection import open_backend
from kilonet.graph import ops
from kilonet.graph.tensor import DType, MemorySpace, Tensor
from kilonet.host.resources import available_bytes
from tests.simulated_gpu.machine import CARDS
from tests.support.kernels import conv_ops, default_launches, properties_of
from tests.support.networks import random_batch, replica_of

BF16_CARDS = [name for name, card in CARDS.items() if card.capability >= 80]
STORAGE = cuda_target("bf16").storage


@pytest.mark.parametrize("card", ["H100", "A100", "L4"])
def test_two_blocks_of_each_resnet_50_gemm_share_a_multiprocessor(card):
    gemms = [
        launch for launch in default_launches("resnet50", properties_of(card)) if launch.kernel.startswith("conv_")
    ]
    largest = max(launch.shared_bytes for launch in gemms)
    assert len(gemms) == 161 and largest == {"H100": 96, "A100": 72, "L4": 48}[card] << 10
    assert 2 * (largest + 1024) <= CARDS[card].shared_kib << 10


def test_a_card_with_fewer_multiprocessors_takes_a_larger_tile():
    op = conv_ops(8, 28, 28, 128, 128, 3, 1, 1)[0]  # 49 tiles of 128 x 128, 98 of 128 x 64, and 196 of 64 x 64
    chosen = [
        bitwise_identical_tiles(op, STORAGE, replace(properties_of("H100"), multiprocessors=count))[0]
        for count in (48, 58, 132)
    ]
    assert [(tile.rows, tile.columns) for tile in chosen] == [(128, 128), (128, 64), (64, 64)]


@settings(max_examples=50)
@given(
    st.tuples(st.integers(1, 256), st.integers(3, 56)),
    st.tuples(*[st.sampled_from([8, 64, 136, 512, 2048])] * 2),
    st.tuples(st.sampled_from([1, 3]), st.integers(1, 2)),
    st.sampled_from(BF16_CARDS),
)
def test_the_order_of_every_reduction_depends_on_shape_alone(images, channels, window, card):
    forward, _, weights = conv_ops(*images, images[1], *channels, *window)
    running = (Tensor(name, (channels[1],), DType.FLOAT, MemorySpace.GRADIENTS) for name in ("mean", "variance"))
    statistics = ops.BatchMoments(forward.y, Tensor("moments", (2, channels[1]), DType.FLOAT), *running, 1e-5)
    for op in (replace(forward, statistics=statistics), weights):
        # All arguments but the last, which is the number of tiles along N.
        expected = [launch.resolved(STORAGE.shape).arguments[:-1] for launch in launches_for(op, STORAGE)]
        for tile in bitwise_identical_tiles(op, STORAGE, properties_of(card)):
            launches = launches_for(op, STORAGE, {op: tile})
            assert [launch.resolved(STORAGE.shape).arguments[:-1] for launch in launches] == expected


@pytest.mark.slow
def test_cards_with_different_tiles_give_bitwise_identical_gradients(simulate, simulated_runtime):
    wide = L.Convolution(filters=128, batch_norm=True, activation="relu")
    layers = [wide, wide, L.AvgPool(), L.Connected(outputs="classes"), L.Softmax()]
    results, tiles_used = set(), set()
    for card in ("H100", "A100", "L4"):
        machine = simulate(card=card)
        Path(machine.journal).write_text("")
        backend = open_backend("cuda", "bf16")
        backend.tunes = False
        replica = replica_of(layers, backend, size=48)
        replica.accumulate(*random_batch(8, 48), 8)
        results.add(b"".join(values.tobytes() for values in replica.gradients().values()))
        tiles_used.add(max(kernel["shared_bytes"] for kernel in machine.events("kernel") if kernel["tensor_cores"]))
    assert len(results) == 1 and len(tiles_used) == 3 and np.frombuffer(results.pop(), np.uint8).any()


def test_an_integrated_gpu_may_have_what_the_host_has_available(simulate, simulated_runtime, monkeypatch, tmp_path):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/meminfo").write_text("MemTotal: 67108864 kB\nMemFree: 1024 kB\nMemAvailable:   41943040 kB\n")
    simulate(card="Orin", used_gib=63.5)  # as CUDA sees a full page cache
    backend = open_backend("cuda")
    assert backend.free_bytes() > 1 << 30
    monkeypatch.setattr("kilonet.backends.cuda.gpu.device.available_bytes", lambda: available_bytes(tmp_path))
    assert backend.free_bytes() == 40 << 30
    simulate(card="A100", used_gib=39.5)
    assert 0 < open_backend("cuda").free_bytes() <= 1 << 29
