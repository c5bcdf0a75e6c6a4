"""eval's metrics against scikit-learn and timm, and embed against timm's features."""

import json
import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from sklearn import metrics

import kilonet
from tests.support.commands import records, success
from tests.support.datasets import shared, write_tagged

NAME = "timm/resnet18.a1_in1k"
ON_CPU = "--device", "cpu", "--workers", 0


def scored(*arguments):
    return json.loads(success("eval", *arguments, "--json", *ON_CPU))


def calibration_error(confidences, outcomes):
    edges = np.linspace(0, 1, 16)
    bins = [(low < confidences) & (confidences <= high) for low, high in pairwise(edges)]
    return sum(rows.mean() * abs(confidences[rows].mean() - outcomes[rows].mean()) for rows in bins if rows.any())


def write_photographs(folder, labels):
    """Noisy patches of colour, as FOLDER/LABEL/NUMBER.png."""
    generator = np.random.default_rng(0)
    for number, label in enumerate(labels):
        (folder / label).mkdir(parents=True, exist_ok=True)
        pixels = generator.normal(generator.uniform(60, 160, 3), 30, (20, 20, 3)).clip(0, 255)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / label / f"{number:03}.png")
    return sorted(folder.glob("*/*"))


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize("counts", [(40, 15, 5), (0, 25, 9)])
def test_the_metrics_are_scikit_learns(finished_run, tmp_path, counts):
    model, labels = kilonet.load(finished_run, device="cpu"), np.repeat([0, 1, 2], counts)
    scores = model.predict(write_photographs(tmp_path / "val", [model.class_names[label] for label in labels]))
    predicted, found = scores.argmax(axis=1), scored(finished_run, "--data", tmp_path)
    expected = {
        "top1": metrics.accuracy_score(labels, predicted),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted),
        "macro_f1": metrics.f1_score(labels, predicted, average="macro"),
        "calibration_error": calibration_error(scores.max(axis=1), predicted == labels),
    }
    assert {key: found[key] / 100 for key in expected} == pytest.approx(expected, abs=1e-5)
    assert found["loss"] == pytest.approx(metrics.log_loss(labels, scores, labels=[0, 1, 2]), rel=1e-4)
    by_class = metrics.precision_recall_fscore_support(labels, predicted, zero_division=0)
    ours = [[entry[key] or 0 for entry in found["per_class"]] for key in ("precision", "recall", "f1", "images")]
    np.testing.assert_allclose(ours, np.multiply(by_class, [[100], [100], [100], [1]]))


@pytest.mark.parametrize("flip", ["false", "true"])
def test_a_multi_label_runs_metrics_are_scikit_learns(train, run, tmp_path, flip):
    targets = write_tagged(data := tmp_path / "data")
    files = sorted(data.glob("val/*"))
    for path in files[1:6]:  # so that scores tie
        shutil.copy(files[0], path)
    success(*train, *ON_CPU, "--data", data, f"val_flip={flip}")
    scores, found = kilonet.load(run, device="cpu").predict(files), scored(run, "--data", data)
    scores[1:6], answers = scores[0], list(zip(targets.T, scores.T > 0.5, strict=True))
    expected = {
        "map": metrics.average_precision_score(targets, scores),
        "macro_f1": metrics.f1_score(targets, scores > 0.5, average="macro", zero_division=0),
        "balanced_accuracy": np.mean([metrics.balanced_accuracy_score(*pair) for pair in answers]),
        "top1": targets[np.arange(len(files)), scores.argmax(axis=1)].sum() / targets.any(axis=1).sum(),
        "calibration_error": calibration_error(scores.ravel(), targets.ravel()),
    }
    assert {key: found[key] / 100 for key in expected} == pytest.approx(expected, abs=1e-5)
    precisions = [entry["average_precision"] / 100 for entry in found["per_class"]]
    assert precisions == pytest.approx(metrics.average_precision_score(targets, scores, average=None))
    if flip == "false":  # with it, the loss is the mean of the two views' losses
        assert found["loss"] == pytest.approx(metrics.log_loss(targets.ravel(), scores.ravel()), rel=1e-5)
    assert found["map"] == records(run, "val")[-1]["map"] < 99


@pytest.fixture(scope="module")
def photographs(tmp_path_factory):
    """32 of ImageNet's validation images in class folders, with their labels and timm's results at 128 pixels."""
    root, folder = shared("data/ilsvrc-val"), tmp_path_factory.mktemp("imagenet") / "val"
    wnids = timm.data.ImageNetInfo().label_names()
    for file, label in map(str.split, (root / "val.txt").read_text().splitlines()[72:104]):
        (folder / wnids[int(label)]).mkdir(parents=True, exist_ok=True)
        shutil.copy(root / file, folder / wnids[int(label)])
    files, peer = sorted(folder.glob("*/*")), timm.create_model(f"hf-hub:{NAME}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(peer) | {"input_size": (3, 128, 128)})
    with torch.no_grad():
        x = torch.stack([transform(Image.open(path).convert("RGB")) for path in files])
        features = peer.forward_head(peer.forward_features(x), pre_logits=True)
        logits = peer.get_classifier()(features)
    return folder, files, torch.tensor([wnids.index(path.parent.name) for path in files]), features, logits


def test_embed_gives_timms_features(photographs, tmp_path):
    folder, files, labels, features, _ = photographs
    success("embed", f"hf:{NAME}", "--data", folder, "--out", tmp_path / "out.npz", "val_size=128", *ON_CPU)
    found = np.load(tmp_path / "out.npz")
    assert list(found["files"]) == list(map(str, files)) and list(found["labels"]) == labels.tolist()
    np.testing.assert_allclose(found["features"], features, 0, 1e-4)


def test_only_present_classes_masks_timms_logits(photographs):
    folder, _, labels, _, logits = photographs
    present, targets = labels.unique(return_inverse=True)
    found = scored(f"hf:{NAME}", "--data", folder, "val_size=128", "--only-present-classes")
    top1, top5 = timm.utils.accuracy(logits[:, present], targets, (1, 5))
    loss = torch.nn.functional.cross_entropy(logits[:, present], targets)
    assert [found[key] for key in ("top1", "top5", "loss")] == pytest.approx(np.array([top1, top5, loss]), rel=1e-4)
    assert top1 > timm.utils.accuracy(logits, labels)[0]


def test_real_labels_give_timms_accuracy(photographs, tmp_path):
    _, files, _, _, logits = photographs
    names = [path.name for path in files]
    peer = timm.data.RealLabelsImagenet(names + [""] * (50_000 - len(names)))
    peer.add_result(logits)
    for path in files:  # without their classes' folders
        shutil.copy(path, tmp_path)
    real = Path(timm.data.__file__).with_name("_info") / "imagenet_real_labels.json"
    found = scored(f"hf:{NAME}", "--data", tmp_path, "val_size=128", "--real-labels", real)
    assert found["images"] == len(peer.is_correct[1]) < len(files)
    assert (found["top1"], found["top5"]) == pytest.approx((peer.get_accuracy(1), peer.get_accuracy(5)))
