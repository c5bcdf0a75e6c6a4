"""The promise: ranks, loader processes, threads and interruptions change no bit."""

import numpy as np
import pytest

from kilonet.formats.runs import list_checkpoints
from tests.support.commands import assert_same_run, kilonet, latest_tensors, records
from tests.support.devices import open_or_skip


def assert_same_files(run, expected):
    assert_same_run(run, expected)
    assert list_checkpoints(run)[-1].read_bytes() == list_checkpoints(expected)[-1].read_bytes()


def assert_same_to_rounding(run, expected, tolerance):
    found = latest_tensors(run)
    for name, values in latest_tensors(expected).items():
        np.testing.assert_allclose(found[name], values, atol=tolerance, err_msg=name)
    losses = [[record["loss"] for record in records(path, "train")] for path in (run, expected)]
    assert losses[0] == pytest.approx(losses[1], abs=5 * tolerance)


@pytest.mark.parametrize(
    ("mpi", "ranks", "workers", "threads"),
    [
        ("mpich", 2, 0, 3),
        pytest.param("mpich", 3, 2, 1, marks=pytest.mark.slow),
        pytest.param("openmpi", 3, 0, 1, marks=pytest.mark.slow),
        pytest.param("openmpi", 4, 1, 2, marks=pytest.mark.slow),
        pytest.param("mpich", 5, 0, 1, marks=pytest.mark.slow),
    ],
    indirect=["mpi"],
)
def test_any_number_of_ranks_gives_one_processs_bytes(mpi, train, run, finished_run, ranks, workers, threads):
    # Four micro-batches: dealt evenly, unevenly, and with a rank left idle.
    output = kilonet(*train, "--workers", workers, "--threads", threads, mpirun=ranks).stdout
    assert_same_files(run, finished_run)
    assert {record["ranks"] for record in records(run, "train")} == {ranks}
    assert output.count("finished") == 1 and ("warning" in output) == (ranks == 5)


@pytest.mark.slow
def test_a_run_moves_from_four_ranks_to_two_in_mid_epoch(train, run, finished_run):
    kilonet(*train, "-n", 4, "--stop-after", 5)
    kilonet(*train, "-n", 2)
    assert [record["ranks"] for record in records(run, "train")] == [4] * 5 + [2] * 7
    assert_same_files(run, finished_run)


def test_another_seed_gives_other_bytes(train, run, finished_run):
    kilonet(*train, "seed=1")
    found, expected = latest_tensors(run), latest_tensors(finished_run)
    assert all(found[name].tobytes() != expected[name].tobytes() for name in expected)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cuda-emu", pytest.param("cuda", marks=pytest.mark.gpu)])
class TestTheCudaKernels:
    @pytest.fixture
    def train(self, train, device):
        open_or_skip(device, "auto")
        return *train, "--device", device

    def test_give_the_same_bytes_on_any_ranks(self, train, tmp_path, run):
        kilonet(*train)
        for ranks, last_step in ((4, 3), (3, 7), (2, 12)):
            options = "--workers", int(ranks == 3), "--stop-after", last_step
            kilonet(*train, "--out", tmp_path / "moved", *options, mpirun=ranks)
        assert_same_files(tmp_path / "moved", run)

    @pytest.mark.parametrize(("reduce", "tolerance"), [("exact", 2e-5), ("fp32", 2e-5), ("bf16", 1e-2)])
    def test_give_the_cpus_run_to_rounding(self, train, run, finished_run, tmp_path, reduce, tolerance):
        kilonet(*train, "precision=fp32", f"reduce={reduce}", mpirun=2)
        if reduce == "bf16":  # its own rounding would hide the kernels', so the CPU's run gets it too
            finished_run = tmp_path / "cpu"
            kilonet(*train, "reduce=bf16", "--out", finished_run, "--device", "cpu", mpirun=2)
        assert_same_to_rounding(run, finished_run, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(("reduce", "tolerance"), [("fp32", 2e-5), ("bf16", 1e-2)])
def test_the_smaller_formats_agree_only_to_rounding(train, run, finished_run, reduce, tolerance):
    assert f"with {reduce} allreduce" in kilonet(*train, f"reduce={reduce}", mpirun=3).stdout
    assert_same_to_rounding(run, finished_run, tolerance)
    with pytest.raises(AssertionError):
        assert_same_to_rounding(run, finished_run, tolerance / 1000)
    assert records(run, "train")[0]["loss"] == pytest.approx(records(finished_run, "train")[0]["loss"], rel=1e-6)
