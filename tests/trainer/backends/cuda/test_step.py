"""The rest of a training step: input prefetching, allreduce overlapped with backward, tuning, and memory use."""

import re
from collections import Counter
from functools import partial
from unittest.mock import Mock, patch

import numpy as np
import pytest

from kilonet import InputError
from kilonet.backends.cuda import tuner
from kilonet.backends.cuda.backend import CudaBackend
from kilonet.backends.cuda.emulator.device import EmulatedDevice
from kilonet.backends.cuda.emulator.errors import KernelError
from kilonet.backends.cuda.launchers import bitwise_identical_tiles, tiles
from kilonet.graph.passes import buckets
from kilonet.images.deferred import deferrable
from kilonet.models.lookup import load_blueprint
from kilonet.runtime.costs import StepCosts, check_memory
from tests.support.devices import open_or_skip
from tests.support.kernels import conv_ops, counting, on_tile
from tests.support.networks import EVERY_FUSION, random_batch, relative_error, replica_of


@pytest.fixture(autouse=True)
def many_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "LAST_BUCKET_ELEMENTS", 256)


@pytest.fixture
def emulated():
    return CudaBackend(EmulatedDevice(), "bf16")


def test_feeds_arrive_in_order_however_far_ahead_the_host_is(backend):
    def vector():
        return backend.view(backend.zeros(12), 0, (3,), np.dtype(np.int32))

    target, values = vector(), np.zeros(3)
    feed, seen = backend.feeder([target]), [vector() for _ in range(7)]
    for step, copy in enumerate(seen):
        values[:] = step
        feed([values])
        backend.device.copy(copy, target)
    assert [backend.read(copy).tolist() for copy in seen] == [[step] * 3 for step in range(7)]


def twin_rank(backend, on_bucket=lambda: None):
    """Returns an allreduce that acts as if a second rank had the same gradients."""

    def double(values, pause):
        on_bucket()
        values *= 2

    return partial(backend.host_callback, edit=double)


def trained(replica, copies):
    for step in range(3):
        # In the second step this rank has no micro-batch.
        for _ in range(0 if step == 1 else copies):
            replica.accumulate(*random_batch(4, 16, seed=step), 8)
        replica.update(0.05, 2)
    return np.concatenate([*map(np.ravel, replica.weights().values()), replica.totals()])


@pytest.mark.slow
@pytest.mark.parametrize(("reduce", "tolerance"), [("exact", 0), ("fp32", 0), ("bf16", 0.02)])
def test_buckets_add_up_to_the_whole_batch(backend, reduce, tolerance):
    make = partial(replica_of, EVERY_FUSION, backend, size=16, reduce=reduce, batch=8, micro_batch=4)
    assert relative_error(trained(make(bind_allreduce=twin_rank(backend)), 1), trained(make(), 2)) <= tolerance


def test_a_bucket_needs_only_the_kernels_before_it(emulated):
    kernels_run = []
    with counting(emulated) as counts:
        allreduce = twin_rank(emulated, lambda: kernels_run.append(len(counts)))
        replica = replica_of(EVERY_FUSION, emulated, size=16, bind_allreduce=allreduce)
        replica.accumulate(*random_batch(4, 16), 4)
        replica.update(0.05, 1)
    assert kernels_run == sorted(kernels_run) and len(set(kernels_run)) >= 3
    assert kernels_run[-1] == len(counts) - 2 and kernels_run[0] < 0.7 * len(counts)


def test_a_bucket_released_too_early_is_a_race(emulated):
    def all_at_the_end(ops, layout, cut):
        return [slice(0)] * (len(cut) - 1) + [slice(None)]

    replica = replica_of(EVERY_FUSION, emulated, size=16, bind_allreduce=twin_rank(emulated))
    with patch("kilonet.runtime.program.cut_stages", all_at_the_end), pytest.raises(KernelError, match="race"):
        trained(replica, 1)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("reduce", "data_type"), [("exact", "NCCL_INT64"), ("fp32", "NCCL_FLOAT32"), ("bf16", "NCCL_BFLOAT16")]
)
def test_the_whole_gradient_buffer_goes_through_nccl_in_every_format(reduce, data_type):
    """An allreduce on one rank changes nothing, so this counts the calls. test_bitwise_identical.py uses several."""
    backend = open_or_skip("cuda", "fp32")
    from cupy.cuda import nccl as cupy_nccl

    from kilonet.backends.cuda.gpu import nccl

    group = nccl.NcclGroup(backend.device, rank=0, size=1)
    group.join(group.new_id())
    group._communicator = spy = Mock(wraps=group._communicator)
    make = partial(replica_of, EVERY_FUSION, backend, size=16, reduce=reduce)
    replica = make(bind_allreduce=group.bind_allreduce)
    assert relative_error(trained(replica, 2), trained(make(), 2)) <= (0.02 if reduce == "bf16" else 0)
    group.destroy()
    counts = Counter()
    for _, _, count, kind, *_ in (call.args for call in spy.allReduce.call_args_list):
        counts[kind] += count
    assert counts[getattr(cupy_nccl, data_type)] >= 3 * replica.layout.size
    assert counts.total() >= 3 * (replica.layout.size + 3) and spy.allReduce.call_count > 9


def test_the_tuner_times_a_shape_once_and_keeps_the_fastest(emulated, monkeypatch, tmp_path):
    timed, measure = [], emulated.device.seconds_for_each

    def second_is_fastest(calls):
        timed.append(len(calls))
        return [0.0 if index == 1 else 1 + seconds for index, seconds in enumerate(measure(calls))]

    monkeypatch.setattr(tuner, "MIN_FLOPS", 0)
    monkeypatch.setattr(emulated.device, "seconds_for_each", second_is_fastest)
    monkeypatch.setattr(emulated.device, "environment", lambda: {"GPU": str(tmp_path)})
    first, twin, other = (conv_ops(2, 8, 8, channels, 128, 1)[0] for channels in (8, 8, 16))
    for ops, timings in (([first, twin], 1), ([twin], 1), ([other], 2)):
        chosen = tuner.tune(emulated.device, emulated.storage, ops)
        assert chosen == {
            op: bitwise_identical_tiles(op, emulated.storage, emulated.device.properties)[1] for op in ops
        }
        assert len(timed) == timings


@pytest.mark.slow
def test_tuning_leaves_the_results_bitwise_identical(bf16_backend, monkeypatch):
    backend, (default, other) = bf16_backend, tiles.TENSOR_CORE_TILES[:2]
    monkeypatch.setattr(tuner, "MIN_FLOPS", 0)
    monkeypatch.setattr(tiles, "fits", lambda tile, rows, columns: tile in (default, other))
    fastest = tuner._fastest
    # The tiles are really timed, but the default is never chosen.
    monkeypatch.setattr(tuner, "_fastest", lambda *arguments: max(fastest(*arguments), 1))
    results = []
    for tunes in (False, True):
        monkeypatch.setattr(backend, "tunes", tunes)
        with on_tile(default):
            replica = replica_of(EVERY_FUSION, backend, size=16)
            results.append(trained(replica, 1).tobytes())
    assert results[0] == results[1] and set(backend.tuned.values()) == {other}


def test_the_memory_check_leaves_out_an_image_pipeline_that_is_switched_off(emulated):
    blueprint = load_blueprint("demo")
    network, recipe = blueprint.network(10), blueprint.recipe
    needed = StepCosts(network, recipe, emulated.target).memory_bytes + 2**29
    with patch.object(emulated, "free_bytes", return_value=needed - 1):
        check_memory(network, recipe, emulated, emulated.target.without_image_pipeline())
        with pytest.raises(InputError, match="micro_batch"):
            check_memory(network, recipe, emulated, emulated.target)


def test_the_budget_is_what_a_rank_allocates(emulated):
    free = emulated.free_bytes()
    replica = replica_of(EVERY_FUSION, emulated, size=96, reduce="bf16", bind_allreduce=twin_rank(emulated))
    replica.prepare(32, 256)
    replica.prepare(32, None)
    pipeline = emulated.image_pipeline(32, deferrable(replica.recipe.crops))
    planned = StepCosts(replica.network, replica.recipe, emulated.target).memory_bytes
    assert pipeline and free - emulated.free_bytes() == pytest.approx(planned, rel=0.002)


@pytest.mark.slow
def test_a_recipe_that_will_not_fit_is_told_the_largest_micro_batch_that_would(emulated):
    def check(micro_batch):
        blueprint = load_blueprint("resnet50", ["batch=1200", f"micro_batch={micro_batch}"])
        check_memory(blueprint.network(1000), blueprint.recipe, emulated, emulated.target)

    emulated.device.memory_bytes = 8 << 30
    with pytest.raises(InputError, match=r"micro_batch: 600 needs 2\d.\d GiB, and cuda-emu .* 8.0 GiB free") as refusal:
        check(600)
    assert re.search(r"micro_batch=(\d+) would fit", str(refusal.value))[1] == "150"
    check(150)
    with pytest.raises(InputError, match="micro_batch=150 would fit"):
        check(200)
    emulated.device.memory_bytes = 700 << 20
    with pytest.raises(InputError, match="no smaller one would fit either"):
        check(200)
