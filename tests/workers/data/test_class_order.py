"""Scoring a model whose classes have no names."""

import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

import kilonet as library
from tests.support.commands import kilonet, kilonet_json, refusal

NUMBERS = [str(number) for number in range(12)]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """Bare tensors, as PyTorch saves them, of a network that always answers with the third of its 12 outputs."""
    path = tmp_path_factory.mktemp("unnamed") / "net.safetensors"
    library.load("resnet18", classes=12, device="cpu").save(path)
    tensors = load_file(path)
    tensors["fc.weight"][:], tensors["fc.bias"][2] = 0, 9
    save_file(tensors, path)
    return path


def write_classes(folder, names, twice):
    """One image of each class, and a second of the class `twice`."""
    for number, name in enumerate([*names, twice]):
        (folder / name).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (32, 32), (number, 0, 0)).save(folder / name / f"{number}.png")
    return folder


@pytest.mark.parametrize("names", [NUMBERS, [f"class{number}" for number in NUMBERS], [*"abcdefghijk", "Z"]])
def test_an_ambiguous_order_is_refused_until_it_is_listed(weights, tmp_path, names):
    evaluate = "eval", weights, "--data", write_classes(tmp_path / "val", names, twice=names[2]), "--workers", 0
    message = refusal(*evaluate)
    assert "order is ambiguous" in message and "--labels" in message
    for order, hits in ((names, 2), (sorted(names), 1)):
        (tmp_path / "order.txt").write_text("\n".join(order))
        assert kilonet_json(*evaluate, "--labels", tmp_path / "order.txt")["top1"] == pytest.approx(100 * hits / 13)


def test_names_that_sort_one_way_are_taken_in_that_order(weights, tmp_path):
    folder = write_classes(tmp_path / "val", [f"class{number:02}" for number in range(12)], twice="class02")
    assert kilonet_json("eval", weights, "--data", folder, "--workers", 0)["top1"] == pytest.approx(200 / 13)


def test_indices_that_a_run_learnt_are_not_ambiguous(train, run, tmp_path):
    data = tmp_path / "data"
    write_classes(data / "val", NUMBERS, twice="2")
    images = sorted(write_classes(data / "images", NUMBERS, twice="2").glob("*/*"))
    (data / "train.txt").write_text("".join(f"{path} {path.parent.name}\n" for path in images))
    kilonet(*train, "--data", data, "--val", data / "val")
    kilonet("export", run, tmp_path / "net.safetensors")
    (tmp_path / "val.txt").write_text("".join(f"{path} {path.parent.name}\n" for path in data.glob("val/*/*")))
    by_index = kilonet_json("eval", run, "--data", tmp_path / "val.txt")
    per_class = by_index.pop("per_class")
    for model in (run, tmp_path / "net.safetensors"):
        found = kilonet_json("eval", model, "--data", data / "val")
        assert found.pop("per_class") == per_class and found == pytest.approx(by_index)
