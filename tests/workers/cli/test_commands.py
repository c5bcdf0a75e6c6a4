"""eval, predict, export, summary, bench and doctor."""

import json
import math
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from kilonet.formats.runs import list_checkpoints
from tests.support.commands import kilonet, kilonet_json, latest_tensors, records, refusal
from tests.support.datasets import copy_as_shards

CPU = ("--device", "cpu")


@pytest.mark.slow
def test_eval_repeats_the_runs_last_validation(finished_run, data, tmp_path):
    expected = {key: records(finished_run, "val")[-1][key] for key in ("images", "loss", "top1", "top5")}
    found = kilonet_json("eval", finished_run, "--data", data, *CPU)
    assert found.items() > (expected | {"bad": 0}).items()
    assert (
        kilonet_json("eval", list_checkpoints(finished_run)[-1], "--data", copy_as_shards(data, tmp_path), *CPU)
        == found
    )


def test_eval_counts_what_predict_shows(finished_run, data, tmp_path):
    shutil.copytree(data / "val", tmp_path / "val")
    (tmp_path / "val/blue/00.JPEG").rename(tmp_path / "val/red/mislabelled.JPEG")
    files = sorted(tmp_path.glob("val/*/*"))
    predictions = kilonet_json("predict", finished_run, *files, *CPU)
    assert [prediction["image"] for prediction in predictions] == list(map(str, files))
    tops = [{entry["name"]: entry["probability"] for entry in prediction["top"]} for prediction in predictions]
    loss = np.mean([-math.log(top[file.parent.name]) for top, file in zip(tops, files, strict=True)])
    expected = {"images": 7, "top1": 100 * 6 / 7, "top5": 100, "loss": loss, "bad": 0}
    found = kilonet_json("eval", finished_run, "--data", tmp_path, *CPU)
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_predict_shows_labels_as_text(finished_run, data, tmp_path):
    (tmp_path / "names.txt").write_bytes("\ufeffBlau\r\nGrün\r\n\r\n[bold]Rot\x1b[2J\r\n".encode())
    arguments = "predict", finished_run, data / "val/red/00.JPEG", "--labels", tmp_path / "names.txt", "--top", 1
    assert kilonet(*arguments).stdout.splitlines()[1].endswith(r"%  [bold]Rot\x1b[2J")
    ((best,),) = (prediction["top"] for prediction in kilonet_json(*arguments))
    assert (best["index"], best["name"]) == (2, "[bold]Rot\x1b[2J")


def test_export_is_float32_in_pytorchs_layouts(finished_run, tmp_path):
    kilonet("export", finished_run, tmp_path / "net.safetensors")
    tensors, checkpoint = load_file(tmp_path / "net.safetensors"), latest_tensors(finished_run)
    assert (tensors["layers.3.weight"].shape, tensors["layers.5.weight"].shape) == ((16, 8, 3, 3), (3, 16))
    assert set(tensors) == {name for name in checkpoint if not name.startswith("optimizer.")}
    assert all(values.dtype == np.float32 and (values == checkpoint[name]).all() for name, values in tensors.items())


def test_bad_input_to_the_model_commands(finished_run, data, tmp_path):
    image, checkpoint = data / "val/red/00.JPEG", list_checkpoints(finished_run)[-1]
    (tmp_path / "cut.safetensors").write_bytes(checkpoint.read_bytes()[:-10])
    (tmp_path / "names.txt").write_text("one\ntwo\n")
    cases = {
        "nowhere: no such run directory": ("eval", "nowhere", "--data", data),
        "not a run directory": ("eval", tmp_path, "--data", data),
        "has no weights": ("eval", "resnet18", "--data", data),
        "cut.safetensors: not a readable safetensors file": ("predict", tmp_path / "cut.safetensors", image),
        "missing.jpg: No such file": ("predict", finished_run, "missing.jpg"),
        "has 2 names, but the model has 3": ("predict", finished_run, image, "--labels", tmp_path / "names.txt"),
        "should end in .safetensors": ("export", finished_run, tmp_path / "net.pt"),
        "cannot be written": ("export", finished_run, tmp_path / "no/folder.safetensors"),
        "belongs to a run": ("export", finished_run, checkpoint),
        "did you mean 'imagenette-64'": ("summary", "imagenette64"),
    }
    for message, arguments in cases.items():
        assert message in refusal(*arguments)


@pytest.mark.slow
def test_summary_plans_for_cuda_with_no_gpu():
    cuda, cpu = (kilonet_json("summary", "resnet50", "--device", device) for device in ("cuda", "cpu"))
    assert cuda["parameters"] == 25_557_032
    assert (cuda["layers"][0]["type"], cuda["layers"][0]["shape"]) == ("Conv2d", [64, 112, 112])
    assert cuda["layers"][-1]["shape"] == [1000, 1, 1]
    assert cuda["arena_bytes"] == pytest.approx(cpu["arena_bytes"] / 2, rel=0.05), "bf16 takes half of float32"
    *passing, _, update = cuda["ops"]
    assert (update["op"], passing[2]["layer"], passing[2]["kernels"][0]) == ("Update", "conv1", "conv_forward")
    assert sum(op["flops"] for op in passing) == 32 * cuda["flops_per_image"]
    for ranks, found in ((8, cuda), (2, kilonet_json("summary", "resnet50", "--device", "cuda", "-n", 2))):
        moved = sum(op["bytes_moved"] for op in passing) / 32 + update["bytes_moved"] / (256 / ranks)
        assert (found["ranks"], found["bytes_moved_per_image"]) == (ranks, pytest.approx(moved))
    assert 0.98 * cuda["arena_bytes"] < max(op["arena_bytes"] for op in passing) <= cuda["arena_bytes"]
    assert "11,181,642 parameters" in kilonet("summary", "imagenette-64", "--classes", 10).stdout


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "cuda-emu"])
def test_bench_step(recipe, device):
    arguments = "bench", "step", recipe, "--batch", 4, "--image-size", 12, "--steps", 2, "--device", device, "--profile"
    result = kilonet_json(*arguments)
    assert result["images_per_s"] == pytest.approx(4000 / result["step_ms"]) and result["device"].startswith(device)
    gemms = [kernel for kernel in result["kernels"] if kernel["flops"]]
    assert gemms and result["kernels"][-1]["layer"] == "update"
    for kernel in gemms:
        assert kernel["compute_ms"] == pytest.approx(1e3 * kernel["flops"] / result["limits"]["flops_per_s"])
        assert kernel["ms"] > 0 and kernel["memory_ms"] > 0
    assert "of the limit" in kilonet(*arguments).stdout


@pytest.mark.slow
def test_a_recipe_too_large_for_the_device_is_refused_at_once(train, run):
    # A thousand activations of 2 GB each.
    layers = [{"type": "convolutional", "filters": 64, "activation": "relu"}] * 1000
    layers += [{"type": "avgpool"}, {"type": "connected", "outputs": "classes"}]
    message = refusal(*train, "--device", "cuda-emu", f"model={json.dumps(layers)}", "image_size=2048", "micro_batch=4")
    assert "micro_batch: 4 needs" in message and "GiB free" in message and not run.exists()


@pytest.mark.slow
def test_doctor_names_what_it_finds_and_how_to_get_the_rest():
    output = kilonet("doctor", env={"PATH": "/nonexistent", "CUDA_VISIBLE_DEVICES": ""}).stdout
    rows = {line.split()[0]: line for line in output.splitlines() if not line.startswith(" ")}
    assert "MPICH" in rows["MPI"] and "NVRTC 1" in rows["CUDA"] and " 2." in rows["NCCL"]
    assert "not found" in rows["GPU"] and "not found" in rows["g++"] and "apt install g++" in output


@pytest.mark.parametrize("name", [("summary",), ("bench", "step")])
def test_a_run_in_place_of_a_recipe_is_pointed_to_its_own(finished_run, tmp_path, name):
    assert refusal(*name, tmp_path).endswith("is a folder, where a recipe is needed; name a file")
    assert refusal(*name, finished_run).endswith(f"; give {finished_run / 'config.yaml'}")
