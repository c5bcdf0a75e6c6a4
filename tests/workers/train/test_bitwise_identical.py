"""The promise: ranks, loader processes, threads and interruptions change no bit."""

import json

import numpy as np
import pytest
import yaml
from PIL import Image

from kilonet.formats.runs import list_checkpoints
from tests.support.commands import assert_same_run, kilonet, latest_tensors, records, success
from tests.support.datasets import write_folders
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

    def test_resize_and_augment_as_pillow_does_on_any_ranks(self, recipe, device, tmp_path, run):
        """With `resnet50-a1`'s pipeline, on files that are bad, or too large for the kernels."""
        open_or_skip(device, "auto")
        data = write_folders(tmp_path / "data", train=(4, 4, 4))
        for split, width in (("train", 200), ("val", 190)):
            (data / split / "red/00.JPEG").write_text(f"<html>{split}")
            Image.effect_mandelbrot((width, 150), (-2, -1, 1, 1), 50).save(data / split / "blue/large.png")
        model = f"model={json.dumps(yaml.safe_load(recipe.read_text())['model'])}"
        small = model, "stochastic_depth=0", "image_size=16", "val_resize=17", "batch=9", "micro_batch=3", "epochs=3"
        train = "train", "resnet50-a1", *small, "log_every=1", "--data", data, "--device", device, "--out"
        assert "images  transformed on the GPU\n" in success(*train, run)
        kilonet(*train, tmp_path / "ranks", "--workers", 1, mpirun=3)
        assert "images  transformed in Pillow\n" in success(*train, tmp_path / "pillow", "--no-gpu-transforms")
        for other in ("ranks", "pillow"):
            assert_same_files(tmp_path / other, run)
        assert (run / "insights/batch.json").read_bytes() == (tmp_path / "pillow/insights/batch.json").read_bytes()

    def test_follow_growing_images_and_flip_for_validation(self, train, tmp_path, run):
        keys = "start_size=12", "grow_step=4", "val_flip=true", "augment={erase: 0.5, erase_mode: pixel}", "epochs=2"
        success(*train, *keys)
        success(*train, *keys, "--out", tmp_path / "pillow", "--no-gpu-transforms")
        assert_same_files(tmp_path / "pillow", run)
        for flags in ([], ["--no-gpu-transforms"]):
            scored = json.loads(success("eval", run, *train[2:4], *train[-2:], "--json", *flags))
            assert scored["loss"] == records(run, "val")[-1]["loss"]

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
